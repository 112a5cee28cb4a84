"""Works out from a table's first lines how it is laid out."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

from tensordiff._base.errors import FormatError, NoNumbersError

SPACES = " "  # as a delimiter, any run of blanks
COMMENT = "#"
ELLIPSES = ("...", "…")
NO_NUMBERS = "it holds no table of numbers, and no printed tensor"
_DELIMITERS = ("\t", ";", ",", "|", SPACES)  # of two that fit as well, the first is taken
# libtorch, MATLAB and old torch print a common factor, such as `1e-05 *`, above the rows.
_FACTOR = r"([0-9][0-9.]*+(?:e[-+]?[0-9]{1,2})?) \*\s*$"
# Markdown's fence and libtorch's last line are comments too. A spreadsheet's `#DIV/0!` is none.
_COMMENT = re.compile(
    rf"\s*+(?:```|#(?!N/A|[A-Z/0]+[!?])|\[ \w+Type\{{[0-9,]*\}} \]\s*$|{_FACTOR})"
)
# What stands where a number is missing. A row or a column of these is no title and no label.
_NO_VALUE = re.compile(r"#?N/?A|<NA>|None|null|NULL|#[A-Z/0]+[!?]")
_FLOAT_OF_C = re.compile(r"[-+]?[0-9]*\.[0-9]+(e[-+]?[0-9]+)?f")
_MOST_TITLE_ROWS = 10
_CELLS_SAMPLED = 200  # of a row, to choose the delimiter
_DIGITS = r"[-+]?(?:[0-9]+(?:[.,][0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]+)?"
_NUMBER = re.compile(rf"{_DIGITS}|[-+]?(?:nan|inf|infinity)", re.IGNORECASE)
# The first or last of a row, as in `out: 0.5, 1.5` or `{0.5, 1.5}`.
_NUMBER_IN_A_WORD = re.compile(rf"(?:[^:]*+: ++|[({{]++ *+){_DIGITS}f?|{_DIGITS}f? *+[)}}]++[,;]?")
_NAN_OF_C = re.compile(r"[-+]?(nan\(\w*\)|1\.#(QNAN|SNAN|IND)0*)", re.IGNORECASE)
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}(,[0-9]{3})+")
_THOUSANDS_BY_POINTS = re.compile(r"[-+]?[1-9][0-9]{0,2}(\.[0-9]{3})+")
_AS_DISPLAYED = re.compile(r"[-+(]?[0-9]{1,3}([.,\s'][0-9]{3})*([.,][0-9]+)?\s?[-)%]?")
_SPLIT_NUMBER = re.compile(r"[-+]?[0-9]+,[0-9]+(e[-+]?[0-9]+)?", re.IGNORECASE)
_NO_TWO_INTEGERS = re.compile(r"^-0,|,0[0-9]|e", re.IGNORECASE)


class Layout(NamedTuple):
    delimiter: str
    has_decimal_commas: bool
    skipped: int  # lines before the first row of numbers
    width: int  # cells in a row
    numeric: list[int]  # the columns of numbers
    textual: list[int]  # those of words; any other is empty, or is the index that pandas adds
    has_index: bool
    header: list[str] | None
    notes: list[str]
    titles: list[str]  # the lines above the rows, less the header
    power: int  # of the ten that all numbers are to be multiplied by


def cells_of(line: str, delimiter: str) -> list[str]:
    if delimiter == SPACES:
        return re.findall(r"\S+", line, re.ASCII)  # a no-break space marks thousands
    if '"' not in line:
        return [cell.strip() for cell in line.split(delimiter)]
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise FormatError(f"it is not a valid table: {error}") from None
    return [cell.strip() for cell in cells]


def as_number(cell: str) -> str | None:
    """The cell as NumPy reads it, but for a decimal comma. None if it is no number."""
    cell = cell.replace("\N{MINUS SIGN}", "-")
    if _NUMBER.fullmatch(cell) and cell.isascii():
        return cell
    if _FLOAT_OF_C.fullmatch(cell):
        return cell[:-1]
    if _NAN_OF_C.fullmatch(cell):
        return "nan"
    return cell.partition("1")[0] + "inf" if re.fullmatch(r"[-+]?1\.#INF0*", cell) else None


def is_comment(line: str) -> bool:
    return _COMMENT.match(line) is not None


def factor_in(line: str) -> str | None:
    return comment[1] if (comment := _COMMENT.match(line)) else None


def _power_in(lines: Sequence[str]) -> int:
    match list(filter(None, map(factor_in, lines))):
        case []:
            return 0
        case [factor] if as_number(factor) and Decimal(factor).normalize().as_tuple()[1] == (1,):
            return Decimal(factor).adjusted()
        case factors:
            raise FormatError(f"it has the factor {factors[-1]}; print the numbers without one")


def layout_of(lines: Sequence[str]) -> Layout:
    numbered = [
        (at, line) for at, line in enumerate(lines) if line.strip() and not is_comment(line)
    ]
    delimiter, notes = _delimiter_of([line for _, line in numbered])
    rows = [(at, cells) for at, line in numbered if any(cells := cells_of(line, delimiter))]
    rows = _with_the_index_named(rows) if delimiter == SPACES else rows
    with_numbers = [cells for _, cells in rows if any(map(as_number, cells))]
    if not with_numbers:
        raise NoNumbersError(NO_NUMBERS)
    width = _commonest([len(cells) for cells in with_numbers])
    body = [cells for cells in with_numbers if len(cells) == width]
    body = body[len(body) > 2 :]  # the first may be a header of numbers
    numeric = [column for column in range(width) if _is_numeric(body, column)]
    first = next((n for n, (_, cells) in enumerate(rows) if _is_data(cells, numeric, width)), None)
    if first is None or first > _MOST_TITLE_ROWS:
        raise NoNumbersError(NO_NUMBERS)
    _check_titles(rows[:first], width)
    above = lines[: rows[first][0]]
    header = rows[first - 1][1] if first else _commented_header(above, delimiter, width)
    if _is_header_of_pandas([cells for _, cells in rows[first : first + 2]]):
        header, first = rows[first][1], first + 1
        if header[0]:
            notes.append(f"its first row, 0 to {width - 1}, was taken for a header")
    data = [cells for _, cells in rows[first:] if len(cells) == width]
    if not data:
        raise NoNumbersError(NO_NUMBERS)
    if header is not None and (len(header) > width + 1 or len(header) < numeric[-1] + 1):
        header = None  # a title
    others = set(range(width)).difference(numeric)
    textual = [column for column in sorted(others) if any(cells[column] for cells in data)]
    if header:  # a named column that is empty so far may have numbers further down
        named = {column for column, name in enumerate(header[:width]) if name}
        numeric = sorted(named.difference(textual).union(numeric))
    counts_rows = all(cells[0] == str(at) for at, cells in enumerate(data))
    has_index = bool(header and not header[0] and counts_rows and numeric[1:])
    numeric = numeric[has_index:]
    commas = _has_decimal_commas([cells[column] for cells in data for column in numeric], delimiter)
    _check_words([cells[column] for cells in data for column in textual])
    titles = [line for line in above if cells_of(line, delimiter) != header and not factor_in(line)]
    columns = width, numeric, textual, has_index, header
    return Layout(delimiter, commas, rows[first][0], *columns, notes, titles, _power_in(above))


def _with_the_index_named(rows: list[tuple[int, list[str]]]) -> list[tuple[int, list[str]]]:
    """pandas prints a frame with its rows counted, and with nothing above that column."""
    if len(rows) < 3 or any(re.search(r"^-|\.[0-9]", name) for name in rows[0][1]):
        return rows
    (at, names), *below = rows
    if any(as_number(name) and name != str(n) for n, name in enumerate(names)):
        return rows
    if all(row[0] == str(n) and len(row) == len(names) + 1 for n, (_, row) in enumerate(below)):
        return [(at, ["", *names]), *below]
    return rows


def _commonest(widths: list[int]) -> int:
    counts = Counter(widths)
    return max(counts, key=lambda width: (counts[width], width))


def _delimiter_of(lines: list[str]) -> tuple[str, list[str]]:
    """The one under which most cells are numbers, and a note if that is a guess."""
    lines = [line[: 40 * _CELLS_SAMPLED] for line in lines[-20:]]
    if not lines:
        return SPACES, []
    with_digits = [line.strip() for line in lines if re.match(r"\s*[-+]?[0-9]", line)]
    if with_digits and all(re.fullmatch(_DIGITS, line, re.IGNORECASE) for line in with_digits):
        split = list(filter(_SPLIT_NUMBER.fullmatch, with_digits))
        if split and (len(split) < len(with_digits) or any(map(_NO_TWO_INTEGERS.search, split))):
            return ";", []  # one column, with decimal commas
        if split and not any("," in line for line in lines if line.strip() not in split):
            return ",", [
                f"{split[0]} was read as two whole numbers; if the comma is a decimal one, end"
                " each line with a semicolon"
            ]
    present = [each for each in _DELIMITERS if each == SPACES or any(each in ln for ln in lines)]
    return max(present, key=lambda delimiter: _fit_of(lines, delimiter)), []


def _fit_of(lines: list[str], delimiter: str) -> float:
    """The share of numbers among the cells, in the median row. Titles then have no say."""
    rows = [[c for c in cells_of(line, delimiter)[:_CELLS_SAMPLED] if c] for line in lines]
    shares = sorted(sum(map(bool, map(as_number, row))) / len(row) for row in rows if row)
    has_it = sum(delimiter in line for line in lines) * 2 >= len(lines) or delimiter == SPACES
    if not (shares and has_it):
        return 0.0
    return shares[len(shares) // 2] + shares[-1] / 100


def _is_numeric(body: list[list[str]], column: int) -> bool:
    cells = [row[column] for row in body if row[column]]
    numbers = sum(as_number(cell) is not None for cell in cells)
    missing = sum(_NO_VALUE.fullmatch(cell) is not None for cell in cells)
    return bool(cells) and (2 * numbers >= len(cells) or numbers + missing == len(cells))


def _is_data(cells: list[str], numeric: list[int], width: int) -> bool:
    if len(cells) != width:
        return False
    filled = [cells[column] for column in numeric if cells[column]]
    numbers = [cell for cell in filled if as_number(cell) or _NO_VALUE.fullmatch(cell)]
    # A row with a fraction in it is data, however damaged: to skip it would lose numbers.
    return 2 * len(numbers) > len(filled) or any("." in cell or "," in cell for cell in numbers)


def _check_titles(rows: list[tuple[int, list[str]]], width: int) -> None:
    for at, cells in rows:
        filled = [cell for cell in cells if cell]
        if 3 * sum(as_number(cell) is not None for cell in filled) > 2 * len(filled):
            raise FormatError(
                f"line {at + 1} has {len(cells)} cells, and the rows below it have {width}; if it"
                f" is not a row of the table, begin it with {COMMENT}"
            )


def _check_words(cells: list[str]) -> None:
    """Numbers that were saved as a spreadsheet displays them must not be taken for words."""
    for cell in cells:
        has_dots = cell.endswith(ELLIPSES) and (cell in ELLIPSES or as_number(cell.rstrip(".…")))
        if has_dots or _NUMBER_IN_A_WORD.fullmatch(cell):
            raise FormatError(
                f"it has {cell!r} in a row; put its numbers in brackets, as NumPy does"
            )
        if _AS_DISPLAYED.fullmatch(cell) and not as_number(cell):
            raise FormatError(
                f"it has {cell!r}; save plain numbers, with no mark between thousands and no unit"
            )


def _commented_header(lines: Sequence[str], delimiter: str, width: int) -> list[str] | None:
    """numpy.savetxt writes it as a comment. Between blanks, only its length tells it from prose."""
    comments = [line.strip().lstrip(COMMENT) for line in lines if COMMENT in line]
    cells = cells_of(comments[-1], delimiter) if comments else []
    if delimiter == SPACES and (len(cells) != width or any(map(as_number, cells))):
        return None
    return cells if cells[1:] else None


def _is_header_of_pandas(rows: list[list[str]]) -> bool:
    """A frame without names has the columns 0, 1, 2."""
    if len(rows) < 2:
        return False
    has_index = not rows[0][0] and rows[1][0] == "0"
    names, below = rows[0][has_index:], rows[1][has_index:]
    if names != list(map(str, range(len(names)))):
        return False
    return has_index or (len(names) > 2 and all(re.search("[.,]", cell) for cell in below))


def _has_decimal_commas(cells: list[str], delimiter: str) -> bool:
    with_commas = [cell for cell in cells if "," in cell and as_number(cell)]
    if with_commas and delimiter != ";" and all(map(_THOUSANDS.fullmatch, with_commas)):
        raise FormatError(
            f"the comma in {with_commas[0]} could mark thousands or decimals; save the numbers"
            " with a decimal point, and with no mark between thousands"
        )
    with_points = [cell for cell in cells if "." in cell]
    if delimiter == ";" and 0 < len(with_points) < sum(map(bool, cells)) and not with_commas:
        if all(map(_THOUSANDS_BY_POINTS.fullmatch, with_points)):
            raise FormatError(
                f"the point in {with_points[0]} could mark thousands or decimals; save the numbers"
                " with no mark between thousands, or with commas between the cells"
            )
    return bool(with_commas)

"""Tables of numbers. NumPy parses them, a block of lines at a time."""

from __future__ import annotations

import io
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tensordiff._base import limits
from tensordiff._base.errors import FormatError, LimitError
from tensordiff._formats.interface import Contents
from tensordiff._model.dump import Annotated, Remarks
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.printed import Digits, PrintedTensor
from tensordiff._tensor.source import Source

from .decoding import opened
from .digits import DigitCount
from .layout import SPACES, Layout, as_number, cells_of, factor_in, is_comment, layout_of
from .parsed import Table
from .special import offered

_BLOCK = 1 << 18  # characters; the arrays made from so many stay in the processor's cache
# Rows that show the layout: the fewest where they are longer together than so many characters.
_MOST_SAMPLED, _FEWEST_SAMPLED, _SAMPLED_TEXT = 60, 14, 1 << 14
_NOT_WHOLE = ".eEnN"  # a point, an exponent, nan or inf
_ROUNDED_TO_WHOLE = Digits(0, is_shortest=True)


def read_table(source: Source, is_alone: bool) -> Contents:
    if source.size > limits.TABLE_BYTES:
        raise LimitError(
            f"a table of {source.size:,} bytes, past the limit of {limits.TABLE_BYTES:,}"
        )
    with opened(source) as file:
        blocks = _blocks_of(file)
        head, sampled = _head_of(blocks)
        rows = _Rows(layout_of(head[:sampled]))
        for lines in itertools.chain([head[rows.layout.skipped :]], blocks):
            rows.add(lines)
    layout, tensor = rows.layout, rows.tensor()
    notices = [Notice(Code.NOTE, text) for text in layout.notes]
    if layout.header and is_alone and (special := offered(_with_columns(source, rows, tensor))):
        remarks = Remarks("\n".join(rows.comments), is_of_a_table=True)
        return replace(special, _notices=[*special._notices, *notices], _remarks=remarks)
    # Words describe the rows, so they count only against a table that has words too.
    words = {rows.names[column]: cells for column, cells in rows.words.items()}
    root = Annotated(tensor, words, "table") if words else tensor
    is_named = not all(name.isdigit() for name in tensor.header)  # pandas counts unnamed columns
    header = (*tensor.header, *(name for name in words if name in (layout.header or ())))
    remarks = Remarks("\n".join(rows.comments), True, header if is_named else ())
    return Contents(root, _notices=notices, _remarks=remarks)


def _blocks_of(file: io.TextIOWrapper) -> Iterator[list[str]]:
    while text := file.read(_BLOCK):
        rest = "" if text.endswith("\n") else file.readline(limits.TEXT_BYTES)
        if len(rest) == limits.TEXT_BYTES:
            raise LimitError(f"a line is longer than the limit of {limits.TEXT_BYTES:,} characters")
        yield (text + rest).removesuffix("\n").split("\n")


def _head_of(blocks: Iterator[list[str]]) -> tuple[list[str], int]:
    """The lines of the first blocks, and how many of them are enough to show the layout."""
    head, rows, size = list[str](), 0, 0
    for block in blocks:
        head += block
        for at in range(len(head) - len(block), len(head)):
            if head[at].strip() and not is_comment(head[at]):
                rows, size = rows + 1, size + len(head[at])
                if rows >= _MOST_SAMPLED or (rows >= _FEWEST_SAMPLED and size > _SAMPLED_TEXT):
                    return head, at + 1
        if len(head) > _BLOCK:  # of comments and empty lines
            break
    return head, len(head)


class _Rows:
    """Gathers the numbers in one buffer that grows in place."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.names = layout, _names_of(layout)
        self.words: dict[int, list[str]] = {column: [] for column in layout.textual}
        self.comments = list(layout.titles)
        self._columns = len(layout.numeric)
        self._data, self._are_whole = bytearray(), True
        self._digits, self._blanks = DigitCount(self._columns), list[Array]()
        self._line, self._rows = layout.skipped, 0
        self._has_negative_zero = False
        self._is_plain = layout.numeric == list(range(self._columns)) and not layout.textual

    def add(self, lines: list[str]) -> None:
        """Plain lines go to NumPy as they are. Any others are taken apart cell by cell."""
        if not (self._is_plain and self._added_as_they_are(lines)):
            rows = list(self._cleaned(lines))
            try:
                self._add_numbers(rows, None)
            except ValueError as error:
                span = f"lines {self._line + 1:,} to {self._line + len(lines):,}"
                raise FormatError(f"{span} cannot be read: {error}") from None
        self._line += len(lines)

    def _added_as_they_are(self, lines: list[str]) -> bool:
        delimiter = self.layout.delimiter
        if self.layout.width > self._columns:  # each line ends in a delimiter
            lines = [line.rstrip(delimiter + SPACES) for line in lines]
        if self.layout.has_decimal_commas:
            if delimiter == "," or any("." in line for line in lines):
                return False
            lines = [line.replace(",", ".") for line in lines]
        try:
            self._add_numbers(lines, None if delimiter == SPACES else delimiter)
        except ValueError:
            return False
        return True

    def _add_numbers(self, lines: list[str], delimiter: str | None) -> None:
        """It raises ValueError before it has kept any of them."""
        text = "\n".join(lines)
        if not text or text.isspace():
            return
        if not text.isascii():
            raise ValueError("they hold something that is not a number")
        are_whole = self._are_whole and not any(char in text for char in _NOT_WHOLE)
        dtype = np.int64 if are_whole else np.float64
        values = np.loadtxt(lines, dtype, comments=None, delimiter=delimiter, ndmin=2)
        if values.shape[1] != self._columns:
            raise ValueError("they have a different number of cells")
        if are_whole:
            self._has_negative_zero = self._has_negative_zero or bool(re.search(r"-0+\b", text))
        else:
            self._digits.add(text, values)
            self._turn_to_floats()
        self._data += values.data
        self._rows += len(values)

    def _turn_to_floats(self) -> None:
        if self._are_whole and self._data:
            whole, floats = np.frombuffer(self._data, np.int64), np.frombuffer(self._data)
            for start in range(0, len(whole), _BLOCK):
                floats[start : start + _BLOCK] = whole[start : start + _BLOCK].astype(np.float64)
        self._are_whole = False

    def _cleaned(self, lines: list[str]) -> Iterator[str]:
        """The numbers of each row, between blanks. It notes the words and the empty cells."""
        layout, row, blanks = self.layout, self._rows, []
        unused = set(range(layout.has_index, layout.width)) - {*layout.numeric, *layout.textual}
        needed = max(layout.numeric + layout.textual) + 1
        for number, line in enumerate(lines, self._line + 1):
            if is_comment(line):
                if factor := factor_in(line):
                    raise FormatError(f"line {number:,} has the factor {factor} among the rows")
                self.comments.append(line)
                continue
            if not any(cells := cells_of(line, layout.delimiter)):
                continue
            strays = [*cells[layout.width :], *(cells[at] for at in unused if at < len(cells))]
            if len(cells) < needed or any(strays):
                raise FormatError(
                    f"line {number:,} has {sum(map(bool, cells)):,} filled cells, and the rows"
                    f" above it have {layout.width - len(unused):,}"
                )
            if layout.has_index and cells[0] != str(row):
                raise FormatError(f"line {number:,} has the index {cells[0]!r}, and is row {row:,}")
            for column, words in self.words.items():
                words.append(cells[column])
            numbers = [cells[column] for column in layout.numeric]
            blanks += [row * self._columns + at for at, cell in enumerate(numbers) if not cell]
            yield " ".join(self._number(cell, number) if cell else "nan" for cell in numbers)
            row += 1
        self._blanks.append(np.array(blanks, np.int64))

    def _number(self, cell: str, line: int) -> str:
        if (number := as_number(cell)) is None:
            raise FormatError(f"line {line:,} has {cell[:40]!r} in a column of numbers")
        if ("." if self.layout.has_decimal_commas else ",") in number:
            raise FormatError(
                f"line {line:,} has {cell[:40]}, so the table mixes commas and points in its"
                " numbers; save them with a decimal point, and with no mark between thousands"
            )
        return number.replace(",", ".")

    def tensor(self) -> PrintedTensor:
        values: Array = np.frombuffer(self._data, np.int64 if self._are_whole else np.float64)
        digits: Digits | Sequence[Digits] = self._digits.by_column()
        if self._are_whole:
            digits = Digits(0) if self._has_negative_zero else _ROUNDED_TO_WHOLE
        if power := self.layout.power:
            values, digits = values * 10.0**power, _times_ten(digits, power)
        # As in numpy.loadtxt, one row or one column has one axis.
        shape = (
            (self._rows, self._columns) if min(self._rows, self._columns) > 1 else (len(values),)
        )
        blank = None
        if any(map(len, self._blanks)):
            blank = np.zeros(shape, bool)
            blank.reshape(-1)[np.concatenate(self._blanks)] = True
        tensor = PrintedTensor(values.reshape(shape), digits, blank=blank, is_table=True)
        if self.layout.header:
            tensor.header = tuple(self.names[column] for column in self.layout.numeric)
        return tensor


def _times_ten(digits: Digits | Sequence[Digits], power: int) -> Digits | Sequence[Digits]:
    def scaled(each: Digits) -> Digits:
        return each if each.decimals is None else each._replace(decimals=each.decimals - power)

    return scaled(digits) if isinstance(digits, Digits) else list(map(scaled, digits))


def _names_of(layout: Layout) -> list[str]:
    """One for each column, and no two alike."""
    given, names = layout.header or [], dict[str, None]()
    for column in range(layout.width):
        name = (given[column] if column < len(given) else "") or f"column {column + 1}"
        while name in names:
            name += f"#{column + 1}"
        names[name] = None
    return list(names)


def _with_columns(source: Source, rows: _Rows, tensor: PrintedTensor) -> Table:
    count = len(rows.layout.numeric)
    values = tensor.printed.reshape(-1, count)
    blanks = None if tensor.blank is None else tensor.blank.reshape(-1, count)
    columns: dict[int, PrintedTensor | list[str]] = dict(rows.words)
    for at, column in enumerate(rows.layout.numeric):
        digits = tensor.digits if isinstance(tensor.digits, Digits) else tensor.digits[at]
        blank = blanks[:, at] if blanks is not None and blanks[:, at].any() else None
        columns[column] = PrintedTensor(values[:, at], digits, blank=blank)
    return Table(source, {rows.names[column]: columns[column] for column in sorted(columns)})

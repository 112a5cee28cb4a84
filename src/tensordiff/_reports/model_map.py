"""The whole model at a glance: its layers across, its kinds of tensor down."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from .text import number

_LAYER = re.compile(r"(?<![^./_])\d{1,6}(?![^./_])")
_STEP = re.compile(r"^(rank\d+/)?\d+/")
_OUTSIDE = -1  # the column of what is in no layer
_MOST_ROWS = 40
_MOST_COLUMNS = 128  # past this, neighbours share a column
_MOST_CELLS = 2600  # keeps a map under about 1 MB
_BAND = 36  # the columns that fit across the page; further ones go below
_LEVEL_CHARACTERS = 100  # of a band's labels; if there are more, they are turned on end
_SHADES = 4  # of each colour in the style sheet
_ALIKE = 1.8  # errors within this factor of the least among them share a shade

# `earlier` is a step of a tensor that has failed before.
State = Literal["pass", "earlier", "undecided", "fail"]
_GRAVITY: dict[State, int] = {"pass": 0, "earlier": 1, "undecided": 2, "fail": 3}


class Mark(NamedTuple):
    key: str
    error: float  # infinite where it cannot be measured
    state: State = "pass"
    words: str = ""  # in place of the error

    @property
    def text(self) -> str:
        return self.words or number(self.error)


class Cell(NamedTuple):
    worst: Mark
    shade: str  # a class of the style sheet


class Band(NamedTuple):
    """As many columns as fit across the page."""

    columns: Sequence[str]
    rows: Sequence[tuple[str, Sequence[Cell | None]]]

    @property
    def is_crowded(self) -> bool:
        return sum(map(len, self.columns)) > _LEVEL_CHARACTERS


class Grid(NamedTuple):
    bands: Sequence[Band]
    legend: Sequence[tuple[str, str]]  # each shade that is used, and what it stands for
    hidden_rows: int
    hidden_failing_rows: int

    @property
    def marks(self) -> list[Mark]:
        """Those that are shown, the worst first."""
        rows = (cells for band in self.bands for _, cells in band.rows)
        shown = (cell.worst for cells in rows for cell in cells if cell)
        return sorted(shown, key=_severity, reverse=True)


def _severity(mark: Mark) -> tuple[int, float]:
    return _GRAVITY[mark.state], mark.error


def grid(marks: Iterable[tuple[str, int, Mark]], labels: dict[int, str]) -> Grid:
    """Each mark has its row's name and its column's number. A cell shows its worst."""
    columns = _columns(labels)
    places = {each: at for at, numbers in enumerate(columns) for each in numbers}
    rows: dict[str, dict[int, Mark]] = {}
    for name, column, mark in marks:
        row = rows.setdefault(name, {})
        row[places[column]] = max(row.get(places[column], mark), mark, key=_severity)

    worst = {name: max(row.values(), key=_severity) for name, row in rows.items()}
    ranked = sorted(rows, key=lambda name: _severity(worst[name]), reverse=True)
    hidden = set(ranked[min(_MOST_ROWS, _MOST_CELLS // len(columns)) :])
    rows = {name: row for name, row in rows.items() if name not in hidden}

    shown = [mark for row in rows.values() for mark in row.values()]
    shades = _shades(shown)
    cells = {
        name: [Cell(row[at], shades[row[at]]) if at in row else None for at in range(len(columns))]
        for name, row in rows.items()
    }
    titles = ["-".join(dict.fromkeys((labels[c[0]], labels[c[-1]]))) for c in columns]
    failing = sum(worst[name].state == "fail" for name in hidden)
    return Grid(list(_bands(titles, cells)), _legend(shades), len(hidden), failing)


def _columns(labels: dict[int, str]) -> list[list[int]]:
    """The numbers in each column. What is in no layer shares its column with none."""
    numbers = sorted(labels.keys() - {_OUTSIDE})
    stride = math.ceil(len(numbers) / _MOST_COLUMNS)
    columns = [numbers[at : at + stride] for at in range(0, len(numbers), stride)]
    return [[_OUTSIDE], *columns] if _OUTSIDE in labels else columns


def _bands(titles: Sequence[str], cells: dict[str, list[Cell | None]]) -> Iterator[Band]:
    width = math.ceil(len(titles) / math.ceil(len(titles) / _BAND))
    for start in range(0, len(titles), width):
        rows = [(name, row[start : start + width]) for name, row in cells.items()]
        yield Band(titles[start : start + width], [each for each in rows if any(each[1])])


def _shades(marks: Sequence[Mark]) -> dict[Mark, str]:
    """Passes and failures each have their own colour and scale.

    The shades are spread over the sizes that occur, and not over the range between them, so an
    outlier takes one shade and leaves the others to the rest.
    """
    shades: dict[Mark, str] = {}
    graded: dict[State, list[Mark]] = {"pass": [], "fail": []}
    for mark in marks:
        if mark.state == "pass" and mark.error == 0:
            shades[mark] = "zero"
        elif mark.state == "fail" and mark.error == math.inf:
            shades[mark] = "unmeasured"
        elif mark.state in graded:
            graded[mark.state].append(mark)
        else:
            shades[mark] = mark.state
    for state, members in graded.items():
        groups = _of_like_size(members)
        # A few failures take the darkest shades, and a few passes the palest.
        unused = max(_SHADES - len(groups), 0) if state == "fail" else 0
        for rank, group in enumerate(groups):
            shade = 1 + unused + rank * _SHADES // max(len(groups), _SHADES)
            shades |= dict.fromkeys(group, f"{state}-{shade}")
    return shades


def _of_like_size(marks: Sequence[Mark]) -> list[list[Mark]]:
    groups: list[list[Mark]] = []
    for mark in sorted(marks, key=_severity):
        if not groups or mark.error > _ALIKE * groups[-1][0].error:
            groups.append([])
        groups[-1].append(mark)
    return groups


def _legend(shades: dict[Mark, str]) -> list[tuple[str, str]]:
    meanings = {
        "zero": "0",
        "earlier": "failed before",
        "undecided": "? undecided",
        "unmeasured": "× NaN, infinite or not comparable",  # noqa: RUF001
    }
    legend = {}
    for mark in sorted(shades, key=_severity):  # so the largest of each shade is the last
        verb = "× fails," if mark.state == "fail" else "passes,"  # noqa: RUF001
        legend[shades[mark]] = meanings.get(shades[mark], f"{verb} to {number(mark.error, 2)}")
    return list(legend.items())


def by_layer(marks: Iterable[Mark]) -> Grid | None:
    """None unless the keys number two layers or more. A row's name is a glob for its keys."""
    placed = []
    for mark in marks:
        key = _STEP.sub("*/", mark.key)
        layer = _LAYER.search(key)
        placed.append((_LAYER.sub("*", key), int(layer[0]) if layer else _OUTSIDE, mark))
    labels = {layer: "" if layer == _OUTSIDE else str(layer) for _, layer, _ in placed}
    return grid(placed, labels) if len(labels.keys() - {_OUTSIDE}) > 1 else None

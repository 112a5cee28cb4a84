"""The whole model at a glance: its layers across, its kinds of tensor down."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_LAYER = re.compile(r"(?<![^./_])\d{1,6}(?![^./_])")
_STEP = re.compile(r"^(rank\d+/)?\d+/")
_MOST_ROWS, _MOST_COLUMNS, _LEVELS = 40, 64, 6
_OUTSIDE = -1  # the column of what is in no layer


class Mark(NamedTuple):
    key: str
    error: float  # infinite where it cannot be measured
    failed: bool = False


class Cell(NamedTuple):
    worst: Mark
    level: str  # 0 for no error, up to _LEVELS, or `x`


class Grid(NamedTuple):
    columns: Sequence[str]
    rows: Sequence[tuple[str, Sequence[Cell | None]]]
    legend: Sequence[tuple[int, float]]  # each level, and the largest error that it stands for
    hidden_rows: int


def _severity(mark: Mark) -> tuple[bool, float]:
    return mark.failed, mark.error


def grid(marks: Iterable[tuple[str, int, Mark]], labels: dict[int, str]) -> Grid:
    """Each mark has its row's name and its column's number. A cell shows its worst."""
    numbers = sorted(labels)
    stride = -(-len(numbers) // _MOST_COLUMNS)
    places = {number: at // stride for at, number in enumerate(numbers)}
    rows: dict[str, dict[int, Mark]] = {}
    for name, number, mark in marks:
        row = rows.setdefault(name, {})
        row[places[number]] = max(row.get(places[number], mark), mark, key=_severity)
    kept = set(
        sorted(rows, key=lambda name: max(map(_severity, rows[name].values())), reverse=True)[
            :_MOST_ROWS
        ]
    )
    errors = [m.error for name in kept for m in rows[name].values() if 0 < m.error < math.inf]
    top = math.log10(max(errors, default=1.0))
    step = min(max((top - math.log10(min(errors, default=1.0))) / _LEVELS, 0.05), 1.0)

    def cell(mark: Mark | None) -> Cell | None:
        if mark is None or mark.error in (0, math.inf):
            return mark and Cell(mark, "x" if mark.error else "0")
        return Cell(mark, str(max(_LEVELS - int((top - math.log10(mark.error)) / step), 1)))

    columns = [labels[number] for number in numbers[::stride]]
    return Grid(
        columns=columns,
        rows=[
            (name, [cell(row.get(at)) for at in range(len(columns))])
            for name, row in rows.items()
            if name in kept
        ],
        legend=[
            (level, 10 ** (top - (_LEVELS - level) * step))
            for level in range(1, _LEVELS + 1)
            if errors
        ],
        hidden_rows=len(rows) - len(kept),
    )


def by_layer(marks: Iterable[Mark]) -> Grid | None:
    """None unless the keys number two layers or more."""
    placed = []
    for mark in marks:
        key = _STEP.sub("", mark.key)
        layer = _LAYER.search(key)
        kind = _LAYER.sub("*", key)
        placed.append((kind, int(layer[0]) if layer else _OUTSIDE, mark))
    labels = {number: "" if number == _OUTSIDE else str(number) for _, number, _ in placed}
    return grid(placed, labels) if len(labels.keys() - {_OUTSIDE}) > 1 else None

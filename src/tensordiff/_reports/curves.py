"""Two training curves in one picture: for the terminal, and as data for the HTML page."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from tensordiff._base.records import NamedTuple
from tensordiff._conventions.metrics import LOSS
from tensordiff._model.comparison import Comparison
from tensordiff._model.partings import Curve
from tensordiff._model.results import Entry

from .charts import Chart
from .fitting import cut_at
from .partings import parting_texts
from .text import Cut, Line, distinct, number

_ROWS, _ROWS_IN_A_LONG_REPORT = 9, 5
_MARGIN = 12  # columns, for the values and the axis
_LOGARITHMIC = 50.0  # ratio of the largest value to the least, from which the scale is
_MOST_IN_HTML = 12
_EXPECTED, _ACTUAL, _BOTH = "o", "x", "·"

Spot = tuple[float, float]  # from the left and from the top, each from 0 to 1


class _Plot(NamedTuple):
    curve: Curve
    low: float
    high: float
    is_logarithmic: bool

    @classmethod
    def of(cls, curve: Curve) -> _Plot:
        values = [value for _, *both in curve._points for value in both if math.isfinite(value)]
        low, high = min(values, default=0.0), max(values, default=0.0)
        return cls(curve, low, high, low > 0 and high > _LOGARITHMIC * low)

    def across(self, step: float) -> float:
        first, last = self.curve._points[0][0], self.curve._points[-1][0]
        return _share(step, first, last)

    def _scaled(self, value: float) -> float:
        return math.log(value) if self.is_logarithmic else value

    def down(self, value: float) -> float:
        return 1 - _share(*map(self._scaled, (value, self.low, self.high)))

    def value_at(self, down: float) -> float:
        level = self._scaled(self.high) * (1 - down) + self._scaled(self.low) * down
        return math.exp(level) if self.is_logarithmic else level

    def labels(self, downs: Sequence[float]) -> list[str]:
        is_narrow = number(self.low) == number(self.high) and self.low != self.high
        digits = min(len(distinct(self.low, self.high)[0]), 7) if is_narrow else 3
        return [number(self.value_at(down), digits) for down in downs]

    def strokes(self, side: int) -> Iterator[list[Spot]]:
        """The line of expected (1) or actual (2). It breaks where a value is not finite."""
        runs = itertools.groupby(self.curve._points, lambda point: math.isfinite(point[side]))
        for is_finite, points in runs:
            if is_finite:
                yield [(self.across(point[0]), self.down(point[side])) for point in points]


def _share(value: float, low: float, high: float) -> float:
    span = high / 2 - low / 2  # halves cannot overflow
    return (value / 2 - low / 2) / span if span else 0.5


def by_importance(entries: Sequence[Entry]) -> list[Entry]:
    """Curves that part come first. Among them the loss leads, and then what parts the earliest."""

    def rank(entry: Entry) -> tuple[bool, bool, float, int]:
        curve = entry.curve
        assert curve
        is_the_loss = LOSS.fullmatch(entry.key) is not None
        return curve.parts_at is None, not is_the_loss, curve.parts_at or 0, -curve.steps

    return sorted((entry for entry in entries if entry.curve), key=rank)


def _drawable(report: Comparison) -> list[tuple[Entry, Curve]]:
    return [(e, e.curve) for e in by_importance(report.entries) if e.curve and e.curve.steps > 1]


def terminal_charts(report: Comparison, width: int, everything: bool) -> Iterator[list[Line]]:
    for entry, curve in _drawable(report)[: None if everything else 1]:
        plot = _Plot.of(curve)
        scale = ", on a log scale" if plot.is_logarithmic else ""
        legend = f"{_EXPECTED} expected, {_ACTUAL} actual, {_BOTH} both"
        title = Line(f"{entry.key} by {curve._unit}{scale} ({legend})", "bold")
        columns = max(min(width, 100) - _MARGIN, 20)
        tall, low = (_terminal_chart(plot, n, columns) for n in (_ROWS, _ROWS_IN_A_LONG_REPORT))
        yield [title, *cut_at(Cut.CHARTS, tall, instead=low)]


def _cells(plot: _Plot, side: int, rows: int, columns: int) -> set[tuple[int, int]]:
    """Row and column. Between two points, the line is filled in."""
    cells = set()
    for stroke in plot.strokes(side):
        spots = [(round(x * (columns - 1)), y * (rows - 1)) for x, y in stroke]
        cells |= {(round(row), column) for column, row in spots}
        for (left, start), (right, end) in itertools.pairwise(spots):
            for column in range(left + 1, right):
                cells.add((round(start + (end - start) * (column - left) / (right - left)), column))
    return cells


def _terminal_chart(plot: _Plot, rows: int, columns: int) -> Iterator[Line]:
    curve = plot.curve
    expected, actual = (_cells(plot, side, rows, columns) for side in (1, 2))
    marks = dict.fromkeys(expected, _EXPECTED) | dict.fromkeys(actual, _ACTUAL)
    marks |= dict.fromkeys(expected & actual, _BOTH)
    labelled = (0, rows // 2, rows - 1)
    labels = dict(zip(labelled, plot.labels([row / (rows - 1) for row in labelled]), strict=True))
    for row in range(rows):
        drawn = "".join(marks.get((row, column), " ") for column in range(columns))
        yield Line(f"{labels.get(row, ''):>9} |{drawn}")
    yield Line(f"{'':>9} +{'-' * columns}")
    first, last = (str(curve._points[at][0]) for at in (0, -1))
    yield Line(f"{'':>11}{first}{last:>{max(columns - len(first), 1)}}")
    if curve.parts_at is not None:
        at, words = (
            round(plot.across(curve.parts_at) * (columns - 1)),
            f"they diverge at {curve.parts_at}",
        )
        label = f"^ {words}" if at < columns / 2 else f"{words} ^"
        yield Line(" " * (11 + at - label.index("^")) + label, "red")


def html_charts(report: Comparison) -> list[tuple[str, list[str], Chart]]:
    return [
        (entry.key, parting_texts(entry) or ["they are equal"], _chart(_Plot.of(curve)))
        for entry, curve in _drawable(report)[:_MOST_IN_HTML]
    ]


def _chart(plot: _Plot) -> Chart:
    curve, levels = plot.curve, [0.0, 0.25, 0.5, 0.75, 1.0] if plot.low != plot.high else [0.5]
    paths = [("grid", f"M0 {100 * level}h100") for level in levels]
    for side, name in enumerate(("expected", "actual"), 1):
        strokes = (
            "L".join(f"{100 * x:.2f} {100 * y:.2f}" for x, y in s) for s in plot.strokes(side)
        )
        paths.append((f"curve {name}", "".join(f"M{stroke}h0" for stroke in strokes)))
    if curve.parts_at is not None:
        paths.append(("first", f"M{100 * plot.across(curve.parts_at):.2f} 0v100"))
    steps = {curve._points[(len(curve._points) - 1) * at // 4][0] for at in range(5)}
    across = [(round(100 * plot.across(step), 1), str(step)) for step in sorted(steps)]
    return Chart(
        across, list(zip([100 * each for each in levels], plot.labels(levels), strict=True)), paths
    )

"""The pictures of the HTML report, as data. Places are percentages, so that text keeps its size."""

from __future__ import annotations

import base64
import math
import struct
import zlib
from collections import Counter
from collections.abc import Callable, Sequence

from tensordiff._base.records import NamedTuple
from tensordiff._model.comparison import Comparison
from tensordiff._model.results import Entry, Histogram

from .cards import error_of, has_new_nan, undecided_keys
from .describe import drift_text
from .text import number

HEAT_DECADES = 3
_MOST_POINTS, _MOST_COLUMNS = 1000, 500
_DEPTH_DECADES = 12
_HIGHEST_DECADE = 2  # a relative error past 100 says no more, and would flatten all the others
_OVER_THE_MILDEST = 10  # times the mildest failure's error, from which a token is fully red
_UNKNOWN = -1.0  # in place of an error; it is drawn grey
Ticks = Sequence[tuple[float, str]]


class Point(NamedTuple):
    x: float
    y: float
    kind: str
    key: str
    text: str


class Chart(NamedTuple):
    across: Ticks
    down: Ticks = ()
    paths: Sequence[tuple[str, str]] = ()  # a class of the style sheet, and the outline
    points: Sequence[Point] = ()
    image: str = ""
    darkest: float = 0.0  # the error from which the image is fully red


def histogram(found: Histogram, classes: Sequence[str], tick: Callable[[float], str]) -> Chart:
    """Heights are logarithmic, so that a few outliers show."""
    peak, paths = math.log1p(max(map(max, found.counts))) or 1.0, []
    for counts, name in zip(found.counts, classes, strict=True):
        steps = (f"V{100 - 98 * math.log1p(n) / peak:.1f}h{100 / len(counts):.2f}" for n in counts)
        paths.append((name, f"M0 100{''.join(steps)}V100"))
    values = found.low, found.low / 2 + found.high / 2, found.high
    return Chart([(50.0 * at, tick(value)) for at, value in enumerate(values)], paths=paths)


def _index_ticks(count: int, most: int = 3, label: Callable[[int], str] = "{:,}".format) -> Ticks:
    indices = sorted({(count - 1) * at // (most - 1) for at in range(most)})
    return [(round(100 * (index + 0.5) / count, 1), label(index)) for index in indices]


def heat_map(heat: Sequence[Sequence[float]], shape: Sequence[int]) -> Chart:
    columns = next((extent for extent in reversed(shape) if extent > 1), 1)
    image = _image(heat, _peak(heat))
    return Chart(_index_ticks(columns), _index_ticks(math.prod(shape) // columns), image=image)


def _peak(heat: Sequence[Sequence[float]]) -> float:
    return max((cell for row in heat for cell in row if cell < math.inf), default=0.0)


def _image(heat: Sequence[Sequence[float]], peak: float) -> str:
    """A PNG whose opacity is the error, so that it works on a light and a dark page."""

    def pixel(error: float) -> bytes:
        if not error < math.inf:
            return bytes((170, 70, 255, 255))
        if error == _UNKNOWN:
            return bytes((128, 128, 128, 70))
        strength = 1 + min(math.log10(error) - math.log10(peak), 0) / HEAT_DECADES if error else 0
        return bytes((229, 72, 60, round(20 + 235 * max(strength, 0) ** 2) if error else 0))

    def chunk(kind: bytes, data: bytes) -> bytes:
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    rows = b"".join(b"\0" + b"".join(map(pixel, row)) for row in heat)
    header = struct.pack(">IIBBBBB", len(heat[0]), len(heat), 8, 6, 0, 0, 0)
    chunks = chunk(b"IHDR", header), chunk(b"IDAT", zlib.compress(rows)), chunk(b"IEND", b"")
    return (
        "data:image/png;base64,"
        + base64.b64encode(b"\x89PNG\r\n\x1a\n" + b"".join(chunks)).decode()
    )


def _runs(entries: Sequence[Entry], most: int) -> list[Sequence[Entry]]:
    stride = -(-len(entries) // most)
    return [entries[at : at + stride] for at in range(0, len(entries), stride)]


def _first_mark(report: Comparison, runs: Sequence[Sequence[Entry]]) -> list[tuple[str, str]]:
    keys = {found.key for found in report.divergences}
    places = (at for at, run in enumerate(runs) if any(entry.key in keys for entry in run))
    return [("first", f"M{100 * (at + 0.5) / len(runs):.2f} 0v100") for at in places]


def _numbers(report: Comparison) -> dict[str, int]:
    """Each entry has one number, that of its row in the table, whichever entries a chart draws."""
    return {entry.key: place + 1 for place, entry in enumerate(report.entries)}


def _entry_ticks(entries: Sequence[Entry], numbers: dict[str, int]) -> Ticks:
    return _index_ticks(len(entries), 5, lambda index: f"#{numbers[entries[index].key]}")


def _point(row_number: int, entry: Entry, x: float, y: float, kind: str) -> Point:
    if has_new_nan(entry):
        text = "new NaN or infinity"
    else:
        text = drift_text(entry.trace) if entry.trace else entry.status
    return Point(x, y, kind, entry.key, f"#{row_number}, {text}")


def _worst(run: Sequence[Entry], report: Comparison) -> Entry:
    """The one that stands for entries that share a place."""
    diverged = {found.key for found in report.divergences}
    return max(run, key=lambda entry: (entry.key in diverged, entry.failed, error_of(entry)))


def depth_chart(report: Comparison) -> Chart | None:
    traced = [entry for entry in report.entries if entry.trace]
    sizes = [
        v for e in traced if e.trace for v in (e.trace.error, e.trace.limit) if 0 < v < math.inf
    ]
    if not sizes:
        return None
    highest, lowest = math.ceil(math.log10(max(sizes))), math.floor(math.log10(min(sizes)))
    top = min(highest, _HIGHEST_DECADE)
    bottom = min(max(lowest, top - _DEPTH_DECADES), top - 1)

    def y(error: float) -> float:
        level = min(max(math.log10(error), bottom), top) if error > 0 else bottom
        return round(100 * (top - level) / (top - bottom), 1)

    runs, points, limits = _runs(traced, _MOST_POINTS), [], []
    numbers, in_doubt = _numbers(report), undecided_keys(report)
    for at, run in enumerate(runs):
        entry, x = _worst(run, report), round(100 * (at + 0.5) / len(runs), 2)
        assert entry.trace
        if entry.failed:
            kind = "nan" if has_new_nan(entry) else "bad"
        else:
            kind = "doubt" if entry.key in in_doubt else "good"
        points.append(_point(numbers[entry.key], entry, x, y(error_of(entry)), kind))
        limits.append(f"{x} {y(entry.trace.limit)}")
    # A point beyond the scale lies on its edge.
    is_below = any(entry.trace and entry.trace.error < 10.0**bottom for entry in traced)
    signs = {top: "≥" if top < highest else "", bottom: "≤" if is_below else ""}
    down = [
        (y(10.0**level), signs.get(level, "") + number(10.0**level))
        for level in (*range(top, bottom, -1 - (top - bottom) // 7), bottom)
    ]
    paths = [*(("grid", f"M0 {at}h100") for at, _ in down), ("limit", "M" + "L".join(limits))]
    return Chart(_entry_ticks(traced, numbers), down, paths + _first_mark(report, runs), points)


def _token_errors(entry: Entry, starts: tuple[int, ...]) -> list[float]:
    """For each of the positions `starts`."""
    if tuple(dict(entry._by_token)) == starts:
        return [error or (math.inf if has_new_nan(entry) else 0.0) for _, error in entry._by_token]
    if has_new_nan(entry):
        return [math.inf] * len(starts)
    return [0.0 if entry.status == "equal" else _UNKNOWN] * len(starts)


def token_chart(report: Comparison) -> Chart | None:
    """Entries across and tokens down, each cell as dark as that token's error."""
    layouts = Counter(tuple(dict(entry._by_token)) for entry in report.entries if entry._by_token)
    if not layouts:
        return None
    starts = layouts.most_common(1)[0][0]
    entries = [entry for entry in report.entries if entry.trace]  # as in the depth chart
    runs = _runs(entries, _MOST_COLUMNS)
    columns = [
        [max(errors) for errors in zip(*(_token_errors(e, starts) for e in run), strict=True)]
        for run in runs
    ]
    heat = list(zip(*columns, strict=True))
    numbers, points = _numbers(report), []
    for at, run in enumerate(runs):
        entry, x = _worst(run, report), round(100 * (at + 0.5) / len(runs), 2)
        points.append(_point(numbers[entry.key], entry, x, 0, "column"))
    # An outlier must not pale the other failures.
    failures = (max(error for _, error in e._by_token) for e in entries if e.failed and e._by_token)
    darkest = min([_peak(heat), *(_OVER_THE_MILDEST * error for error in failures if error > 0)])
    return Chart(
        across=_entry_ticks(entries, numbers),
        down=_index_ticks(len(starts), 5, lambda row: f"{starts[row]:,}"),
        paths=_first_mark(report, runs),
        points=points,
        image=_image(heat, darkest),
        darkest=darkest,
    )

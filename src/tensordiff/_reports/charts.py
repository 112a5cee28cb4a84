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

from .cards import error_of, has_new_nan
from .text import number

HEAT_DECADES = 3
_MOST_POINTS, _MOST_COLUMNS = 1000, 500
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
    return Chart(
        _index_ticks(columns), _index_ticks(math.prod(shape) // columns), image=_image(heat)
    )


def _image(heat: Sequence[Sequence[float]]) -> str:
    """A PNG whose opacity is the error, so that it works on a light and a dark page."""
    peak = max((cell for row in heat for cell in row if cell < math.inf), default=0.0)

    def pixel(error: float) -> bytes:
        if not error < math.inf:
            return bytes((170, 70, 255, 255))
        strength = 1 + (math.log10(error) - math.log10(peak)) / HEAT_DECADES if error else 0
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


def depth_chart(report: Comparison) -> Chart | None:
    traced = [entry for entry in report.entries if entry.trace]
    sizes = [
        v for e in traced if e.trace for v in (e.trace.error, e.trace.limit) if 0 < v < math.inf
    ]
    if not sizes:
        return None
    top = math.ceil(math.log10(max(sizes)))
    bottom = min(max(math.floor(math.log10(min(sizes))), top - 12), top - 1)

    def y(error: float) -> float:
        level = min(max(math.log10(error), bottom), top) if error > 0 else bottom
        return round(100 * (top - level) / (top - bottom), 1)

    runs, points, limits = _runs(traced, _MOST_POINTS), [], []
    for at, run in enumerate(runs):
        entry, x = (
            max(run, key=lambda e: (e.failed, error_of(e))),
            round(100 * (at + 0.5) / len(runs), 2),
        )
        assert entry.trace
        text = f"median row error {number(entry.trace.error)}, limit {number(entry.trace.limit, 2)}"
        kind = "nan" if has_new_nan(entry) else "bad" if entry.failed else "good"
        points.append(
            Point(
                x,
                y(error_of(entry)),
                kind,
                entry.key,
                "new NaN or infinity" if kind == "nan" else text,
            )
        )
        limits.append(f"{x} {y(entry.trace.limit)}")
    down = [
        (y(10.0**level), number(10.0**level))
        for level in range(bottom, top + 1, 1 + (top - bottom) // 7)
    ]
    paths = [*(("grid", f"M0 {at}h100") for at, _ in down), ("limit", "M" + "L".join(limits))]
    across = _index_ticks(len(traced), 5, lambda index: f"{index + 1:,}")
    return Chart(across, down, paths + _first_mark(report, runs), points)


def token_chart(report: Comparison) -> Chart | None:
    """Entries across and tokens down, each cell as dark as that token's error."""
    layouts = Counter(tuple(dict(entry._by_token)) for entry in report.entries if entry._by_token)
    if not layouts:
        return None
    starts = layouts.most_common(1)[0][0]
    entries = [entry for entry in report.entries if tuple(dict(entry._by_token)) == starts]
    runs = _runs(entries, _MOST_COLUMNS)
    heat = [
        [
            max(
                math.inf if has_new_nan(e) and not e._by_token[row][1] else e._by_token[row][1]
                for e in run
            )
            for run in runs
        ]
        for row in range(len(starts))
    ]
    points = [
        Point(round(100 * (at + 0.5) / len(runs), 2), 0, "column", run[0].key, "")
        for at, run in enumerate(runs)
    ]
    return Chart(
        across=_index_ticks(len(entries), 5, lambda index: f"{index + 1:,}"),
        down=_index_ticks(len(starts), 5, lambda row: f"{starts[row]:,}"),
        paths=_first_mark(report, runs),
        points=points,
        image=_image(heat),
    )

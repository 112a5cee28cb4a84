"""The pictures of the HTML report. Their colours come from its style sheet."""

from __future__ import annotations

import base64
import math
import struct
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from html import escape

from .._core.results import Entry, Histogram, Report
from .text import number, safe

_WIDTH, _HEIGHT = 300, 110
_MOST_POINTS, _MOST_COLUMNS = 1000, 470
HEAT_DECADES = 3


def _svg(label: str, width: int, height: int, shapes: list[str]) -> str:
    drawing = "".join(shapes)
    return f'<svg role="img" aria-label="{label}" viewBox="0 0 {width} {height}">{drawing}</svg>'


def _label(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(safe(text))}</text>'


def histogram(found: Histogram, classes: Sequence[str], tick: Callable[[float], str]) -> str:
    """Heights are logarithmic, so that a few outliers show."""
    peak = math.log1p(max(map(max, found.counts))) or 1.0
    shapes = []
    for counts, name in zip(found.counts, classes, strict=True):
        step = _WIDTH / len(counts)
        outline = "".join(
            f"V{_HEIGHT * (1 - math.log1p(n) / peak) + 1:.1f}h{step:.2f}" for n in counts
        )
        shapes.append(f'<path class="{name}" d="M0 {_HEIGHT + 1}{outline}V{_HEIGHT + 1}"/>')
    ticks = (
        (0, found.low, "start"),
        (0.5, found.low / 2 + found.high / 2, "middle"),
        (1, found.high, "end"),
    )
    shapes += [
        _label(at * _WIDTH, _HEIGHT + 15, tick(value), anchor) for at, value, anchor in ticks
    ]
    return _svg("histogram", _WIDTH, _HEIGHT + 20, shapes)


def heat_map(heat: Sequence[Sequence[float]]) -> str:
    return f'<img class="heat" alt="heat map of errors" src="{_heat_image(heat)}">'


def _heat_image(heat: Sequence[Sequence[float]]) -> str:
    """A PNG whose opacity is the error, so that it works on a light and a dark page."""
    peak = max((cell for row in heat for cell in row if cell < math.inf), default=0.0)

    def pixel(error: float) -> bytes:
        if error == math.inf:
            return bytes((170, 70, 255, 255))
        strength = 1 + (math.log10(error) - math.log10(peak)) / HEAT_DECADES if error else 0
        return bytes((229, 72, 60, round(20 + 235 * max(strength, 0) ** 2) if error else 0))

    def chunk(kind: bytes, data: bytes) -> bytes:
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    rows = b"".join(b"\0" + b"".join(map(pixel, row)) for row in heat)
    header = struct.pack(">IIBBBBB", len(heat[0]), len(heat), 8, 6, 0, 0, 0)
    png = (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", header)
        + chunk(b"IDAT", zlib.compress(rows))
        + chunk(b"IEND", b"")
    )
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def token_chart(report: Report) -> str:
    """Entries across and tokens down, each cell as dark as that token's error."""
    lengths = Counter(entry._by_token[-1][0] for entry in report.entries if entry._by_token)
    if not lengths:
        return ""
    last = lengths.most_common(1)[0][0]
    entries = [e for e in report.entries if e._by_token and e._by_token[-1][0] == last]
    stride = -(-len(entries) // _MOST_COLUMNS)
    columns = [
        [
            max(errors)
            for errors in zip(
                *(dict(e._by_token).values() for e in entries[at : at + stride]), strict=False
            )
        ]
        for at in range(0, len(entries), stride)
    ]
    left, width, height = 46, 940, 220
    source = _heat_image(list(zip(*columns, strict=False)))
    shapes = [
        f'<image class="pixels" x="{left}" y="24" width="{width}" height="{height}"'
        f' preserveAspectRatio="none" href="{source}"/>'
    ]
    starts = [start for start, _ in entries[0]._by_token]
    for row in range(0, len(starts), -(-len(starts) // 8)):
        y = 28 + height * (row + 0.5) / len(starts)
        shapes.append(_label(left - 6, y, str(starts[row]), "end"))
    return _over_entries("error by layer and token", entries, report, shapes)


def _over_entries(label: str, entries: Sequence[Entry], report: Report, shapes: list[str]) -> str:
    """Finishes a chart whose horizontal axis is these entries."""
    left, width, height = 46, 940, 220
    for at, entry in enumerate(entries):
        if report.first_divergence and entry.key == report.first_divergence.key:
            x = left + 6 + (width - 12) * at / max(len(entries) - 1, 1)
            shapes.append(f'<path class="first" d="M{x:.1f} 18v{height + 6}"/>')
            shapes.append(
                _label(x, 12, entry.key[:70], "start" if 2 * at < len(entries) else "end")
            )
    shapes += [
        _label(left, height + 44, "first entry"),
        _label(left + width, height + 44, "last entry", "end"),
    ]
    return _svg(label, left + width, height + 50, shapes)


def depth_chart(report: Report) -> str:
    traced = [(entry, entry.trace) for entry in report.entries if entry.trace]
    sizes = [v for _, drift in traced for v in (drift.error, drift.limit) if 0 < v < math.inf]
    if not sizes:
        return ""
    top = math.ceil(math.log10(max(sizes)))
    bottom = min(max(math.floor(math.log10(min(sizes))), top - 12), top - 1)
    left, width, height = 46, 940, 220

    def x(at: int) -> float:
        return left + 6 + (width - 12) * at / max(len(traced) - 1, 1)

    def y(error: float) -> float:
        level = min(max(math.log10(error), bottom), top) if error > 0 else bottom
        return 24 + height * (top - level) / (top - bottom)

    shapes = []
    for level in range(bottom, top + 1):
        shapes.append(f'<path class="grid" d="M{left} {y(10.0**level):.1f}h{width}"/>')
        shapes.append(_label(left - 6, y(10.0**level) + 4, number(10.0**level), "end"))
    stride = -(-len(traced) // _MOST_POINTS)
    runs = (
        range(start, min(start + stride, len(traced))) for start in range(0, len(traced), stride)
    )
    shown = [max(run, key=lambda at: (traced[at][0].failed, traced[at][1].error)) for run in runs]
    limits = "L".join(f"{x(at):.1f} {y(traced[at][1].limit):.1f}" for at in shown)
    shapes.append(f'<path class="limit" d="M{limits}"/>')
    for at in shown:
        entry, drift = traced[at]
        shapes.append(
            f'<circle class="{"bad" if entry.failed else "good"}"'
            f' cx="{x(at):.1f}" cy="{y(drift.error):.1f}" r="2.5">'
            f"<title>{escape(safe(entry.key[:100]))}: {number(drift.error)}</title></circle>"
        )
    return _over_entries("error against depth", [entry for entry, _ in traced], report, shapes)

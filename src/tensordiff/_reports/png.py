"""A histogram as a PNG, drawn by matplotlib."""

from __future__ import annotations

import hashlib
import io
import warnings
import zlib
from collections.abc import Sequence

import numpy as np

from tensordiff._base.errors import require
from tensordiff._model.results import Histogram

from .text import safe

_END_BYTES = 12  # the IEND chunk


def render(title: str, histogram: Histogram, labels: Sequence[str]) -> bytes:
    # Not pyplot, which keeps global state and may open a window.
    figure = require("matplotlib.figure", "hist").Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    scale = 1e100 if max(-histogram.low, histogram.high) > 1e200 else 1.0  # or its ticks overflow
    edges = np.linspace(histogram.low / scale, histogram.high / scale, len(histogram.counts[0]) + 1)
    for counts, label in zip(histogram.counts, labels, strict=True):
        axes.stairs(counts, edges, fill=True, alpha=0.55, label=safe(label))
    if any(map(any, histogram.counts)):
        axes.set_yscale("log")
        axes.set_ylim(bottom=0.7)
    axes.set(xlabel="value" if scale == 1 else "value / 1e100", ylabel="elements")
    axes.set_title(safe(title)[-100:], parse_math=False, fontsize=10)
    for text in figure.legend(loc="outside lower center", fontsize=8, frameon=False).get_texts():
        text.set_parse_math(False)
    picture = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # a glyph that the font lacks
        figure.savefig(picture, format="png", dpi=110)
    drawn = picture.getvalue()
    return drawn[:-_END_BYTES] + _seal(drawn[:-_END_BYTES]) + drawn[-_END_BYTES:]


def is_ours(picture: bytes) -> bool:
    """Whether `render` made it, and nobody has edited it since."""
    start = len(picture) - _END_BYTES - len(_seal(b""))
    return picture[start:-_END_BYTES] == _seal(picture[:start])


def _seal(body: bytes) -> bytes:
    """A text chunk with the digest of all that comes before it."""
    text = b"tensordiff\0" + hashlib.sha256(body).hexdigest().encode()
    chunk = b"tEXt" + text
    return len(text).to_bytes(4, "big") + chunk + zlib.crc32(chunk).to_bytes(4, "big")

"""The distribution of a tensor's values, and where a pair's errors lie."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from .._core.dtypes import Array
from .._core.results import Histogram, Picture, Profile
from .._core.tensor import CHUNK, Tensor, value_chunks
from .._core.views import reshape
from .._readers.raw import RawTensor
from .regions import tiles
from .twin import widened

_SPARKLINE_BINS = 12
_PICTURE_BINS = 48
_HEAT_ROWS, _HEAT_COLUMNS = 48, 96


def _reals(tensor: Tensor) -> Iterator[Array]:
    """Float64 chunks; complex numbers count by their modulus."""
    for chunk in value_chunks(tensor):
        with np.errstate(all="ignore"):
            reals = (np.abs(chunk) if chunk.dtype.kind == "c" else chunk).astype(np.float64)
        yield reals


def _finite(values: Array) -> Array:
    finite = np.isfinite(values)
    return values if finite.all() else values[finite]


def spread(tensor: Tensor) -> Profile:
    count = nan = zeros = 0
    low, high, mean, std = math.inf, -math.inf, 0.0, 0.0
    for chunk in _reals(tensor):
        values = _finite(chunk)
        nan += int(np.isnan(chunk).sum()) if len(values) < len(chunk) else 0
        if not len(values):
            continue
        zeros += len(values) - int(np.count_nonzero(values))
        least, most = float(values.min()), float(values.max())
        # Dividing by a power of two is exact, and keeps the squares of huge values finite.
        scale = math.ldexp(1.0, math.frexp(max(-least, most))[1] - 1)
        values /= scale
        its_mean, its_std = float(values.mean()) * scale, float(values.std()) * scale
        count += len(values)
        new = len(values) / count
        old = 1 - new
        between = mean * math.sqrt(old * new) - its_mean * math.sqrt(old * new)
        std = math.hypot(std * math.sqrt(old), its_std * math.sqrt(new), between)
        low, high, mean = min(low, least), max(high, most), mean * old + its_mean * new
    counts = nan, tensor.size - count - nan, zeros
    return (
        Profile(low, high, mean, std, *counts)
        if count
        else Profile(None, None, None, None, *counts)
    )


def profile(tensor: Tensor) -> Profile:
    found = spread(tensor)
    counts = histogram([tensor], [found], _SPARKLINE_BINS).counts[0] if found.std else ()
    crc32 = f"{tensor.crc32():08x}" if isinstance(tensor, RawTensor) else None
    return replace(found, histogram=counts, crc32=crc32)


def _binned(values: Array, low: float, high: float, bins: int) -> Array:
    # Halves, since the width of the whole range can overflow.
    places = (values / 2 - low / 2) / ((high / 2 - low / 2) or 1.0) * bins
    return np.bincount(places.clip(0, bins - 1).astype(np.intp), minlength=bins)


def histogram(tensors: Sequence[Tensor], spreads: Sequence[Profile], bins: int) -> Histogram:
    """The finite values of each tensor, over their common range."""
    ends = [end for found in spreads for end in (found.min, found.max) if end is not None] or [0.0]
    low, high = min(ends), max(ends)
    if low == high:
        margin = max(abs(low) / 1024, 0.5)
        low, high = max(low - margin, -1.79e308), min(high + margin, 1.79e308)
    series = []
    for tensor in tensors:
        counts = np.zeros(bins, np.int64)
        for chunk in _reals(tensor):
            counts += _binned(_finite(chunk), low, high, bins)
        series.append(tuple(counts.tolist()))
    return Histogram(low, high, tuple(series))


def picture(expected: Tensor, actual: Tensor, max_abs: float) -> Picture:
    pair = expected, actual
    values = histogram(pair, [spread(tensor) for tensor in pair], _PICTURE_BINS)
    columns = next((extent for extent in reversed(expected.shape) if extent > 1), 1)
    shape = expected.size // columns, columns
    heat = np.zeros((min(shape[0], _HEAT_ROWS), min(shape[1], _HEAT_COLUMNS)))
    top = float(math.ceil(math.log10(max_abs))) if 0 < max_abs < math.inf else 0.0
    counts = np.zeros(_PICTURE_BINS, np.int64)
    for tile in tiles(shape, CHUNK, (0, 1)):
        with np.errstate(all="ignore"):
            e, a = (widened(tile.values(reshape(tensor, shape))) for tensor in pair)
            same = (e == a) | (np.isnan(e) & np.isnan(a))
            error = np.where(same, 0, np.abs(a - e)).astype(np.float64)
        error[np.isnan(error)] = np.inf
        counts += _binned(np.log10(_finite(error[error > 0])), top - 8, top, _PICTURE_BINS)
        corner = []
        for axis, part in enumerate(tile.slices):
            cells = np.arange(part.start, part.stop) * heat.shape[axis] // shape[axis]
            error = np.maximum.reduceat(error, np.flatnonzero(np.diff(cells, prepend=-1)), axis)
            corner.append(slice(cells[0], cells[-1] + 1))
        heat[tuple(corner)] = np.maximum(heat[tuple(corner)], error)
    errors = Histogram(top - 8, top, (tuple(counts.tolist()),))
    return Picture(values, errors, tuple(map(tuple, heat.tolist())))

"""Relative L2 error row by row, since one token can hold nearly all of a tensor's energy."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from .._core.dtypes import Array
from .._core.tensor import Shape, Tensor, value_chunks
from .masks import kept_rows
from .twin import widened

_MOST_ROWS = 1 << 18
_SHORT_ROW, _FEW_VALUES, _PLANES_VALUES = 64, 16, 256
# Attention masks fill with the most negative number of their dtype, or with -10000.
_FILL_IN_WIDE_TYPES, _FILL_IN_FLOAT16, _ANY_FILL = -1e30, -6e4, -9e3


class RowErrors(NamedTuple):
    median: float = 0.0
    worst: float = 0.0
    gain: float = 1.0  # the median factor that fits an expected row to the actual one
    nonfinite: int = 0  # rows with a NaN or infinity that the other side lacks
    fills: int = 0  # elements that differ only in how they spell "masked"
    masked: bool = False


def _row_length(shape: Shape) -> int:
    size, length = math.prod(shape), shape[-1] if shape else 1
    if len(shape) >= 4 and length < _SHORT_ROW:
        # An image's line is too few values, mostly zeros after a ReLU; take whole planes.
        length *= shape[-2]
        length *= -(-_PLANES_VALUES // length)
    return length * -(-size // length // _MOST_ROWS)


def row_errors(expected: Tensor, actual: Tensor, mask: Array | None, equal_nan: bool) -> RowErrors:
    kept = kept_rows(mask, expected.shape)
    length = _row_length(expected.shape) if kept is None else expected.shape[-1]
    sums = np.zeros((4, -(-expected.size // length)))
    start = fills = 0
    fill_levels = [
        _FILL_IN_FLOAT16 if tensor.dtype == "float16" else _FILL_IN_WIDE_TYPES
        for tensor in (expected, actual)
    ]
    for e, a in zip(value_chunks(expected, 1 << 14), value_chunks(actual, 1 << 14), strict=True):
        edges = np.arange(-(start % length), len(e), length).clip(0)
        rows = slice(start // length, start // length + len(edges))
        start += len(e)
        with np.errstate(all="ignore"):
            e, a = widened(e), widened(a)
            if not np.abs(e).max() + np.abs(a).max() < -_ANY_FILL:
                filled = (e.real < fill_levels[0]) | (a.real < fill_levels[1])
                filled &= np.maximum(e.real, a.real) < _ANY_FILL
                # float16 that overflows from an ordinary value is a new infinity, not a mask.
                filled &= ~(np.isinf(a) & (e.real > fill_levels[0]))
                fills += int((filled & (e != a)).sum())
                odd = ~(np.isfinite(e) & np.isfinite(a))
                same = filled | (e == a) | (np.isnan(e) & np.isnan(a) & equal_nan)
                sums[3, rows] += np.add.reduceat(odd & ~same, edges, dtype=np.float64)
                e, a = np.where(odd | filled, 0, e), np.where(odd | filled, 0, a)
            for row, (x, y) in enumerate(((e, e), (a - e, a - e), (e, a))):
                sums[row, rows] += np.add.reduceat((x.conj() * y).real, edges)
    errors = _summary(sums if kept is None else sums[:, kept], length)
    return errors._replace(fills=fills, masked=kept is not None)


def _summary(sums: Array, length: int) -> RowErrors:
    energy, error, product, odd = sums
    live = energy > 0
    if not live.any():
        worst = math.inf if error.any() else 0.0
        return RowErrors(worst, worst, 1.0, int(np.count_nonzero(odd)))
    with np.errstate(all="ignore"):
        # A near-zero row carries the rounding noise of its neighbours, a short row more so.
        typical = np.median(energy[live])
        floor = typical / 4 if length >= _FEW_VALUES else max(typical, energy[live].mean())
        relative = np.sqrt(error / np.maximum(energy, floor))
        relative[np.isnan(relative)] = np.inf
        strong = energy >= typical
        # The gain of a few values is only their error again.
        gain = float(np.median(product[strong] / energy[strong])) if length >= _FEW_VALUES else 1.0
    median = float(np.median(relative[live]))
    return RowErrors(median, float(relative.max()), gain, int(np.count_nonzero(odd)))

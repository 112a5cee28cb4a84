"""Sums along each row of a pair, from which a trace gets its row errors."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._core.dtypes import Array
from . import native
from .native import Values
from .reference import widened
from .tally import Bounds, Tally

# Attention masks fill with the most negative number of their dtype, or with -10000.
_FILL_IN_WIDE_TYPES, _FILL_IN_FLOAT16, _ANY_FILL = -1e30, -6e4, -9e3
_STEP = 1 << 14


class RowSums(NamedTuple):
    # For each row: e², (a - e)², e·a, and how many NaN or infinities the other side lacks.
    sums: Array
    fills: int  # elements that differ only in how they spell "masked"


def row_sums(
    expected: Values, actual: Values, bounds: Bounds, tally: Tally, length: int, phase: int
) -> RowSums:
    """Rows have `length` elements, and `phase` of the first row's came before these."""
    sums = np.zeros((-(-(phase + tally.pairs) // length), 4))
    levels = [
        _FILL_IN_FLOAT16 if side.element_type.name == "float16" else _FILL_IN_WIDE_TYPES
        for side in (expected, actual)
    ]
    moments = tally.moments
    is_plain = moments and moments.pairs == tally.pairs and tally.peak < -_ANY_FILL
    if args := native.pair(expected, actual, bounds):
        (fills,) = native.C.row_sums(*args, length, phase, not is_plain, (*levels, _ANY_FILL), sums)
        return RowSums(sums, int(fills))
    fills, decoded = 0, (expected.decoded(), actual.decoded())
    for start in range(0, tally.pairs, _STEP):
        e, a = (widened(side[start : start + _STEP]) for side in decoded)
        row, within = divmod(phase + start, length)
        edges = np.arange(-within, len(e), length).clip(0)
        rows = sums[row : row + len(edges)]
        with np.errstate(all="ignore"):
            if not is_plain:
                fill = _are_fills(e, a, levels)
                fills += int((fill & (e != a)).sum())
                nonfinite = ~(np.isfinite(e) & np.isfinite(a))
                same = fill | (e == a) | (np.isnan(e) & np.isnan(a) & bounds.equal_nan)
                rows[:, 3] += np.add.reduceat(nonfinite & ~same, edges, dtype=np.float64)
                e, a = np.where(nonfinite | fill, 0, e), np.where(nonfinite | fill, 0, a)
            for column, (x, y) in enumerate(((e, e), (a - e, a - e), (e, a))):
                rows[:, column] += np.add.reduceat((x.conj() * y).real, edges)
    return RowSums(sums, fills)


def _are_fills(e: Array, a: Array, levels: list[float]) -> Array:
    fill = (e.real < levels[0]) | (a.real < levels[1])
    fill &= np.maximum(e.real, a.real) < _ANY_FILL
    # float16 that overflows from an ordinary value is a new infinity, not a mask.
    return fill & ~(np.isinf(a) & (e.real > levels[0]))

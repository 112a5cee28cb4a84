"""Sums along each row of a pair, from which a trace gets its row errors."""

from __future__ import annotations

import numpy as np

from tensordiff._base.records import NamedTuple
from tensordiff._tensor.dtypes import Array

from . import native
from .native import Values
from .reference import widened
from .tally import Bounds, Tally

# Attention masks fill with the most negative number of their dtype, or with -10000.
_FILL_IN_WIDE_TYPES, FILL_IN_FLOAT16, ANY_FILL = -1e30, -6e4, -9e3
_STEP = 1 << 14
# A row's figures: the sums of e², (a - e)², e·a, of the NaN or infinities that the other side lacks
# and of e; and the largest |e|.
ENERGY, ERROR, PRODUCT, UNMATCHED, TOTAL, PEAK = range(6)


class RowSums(NamedTuple):
    sums: Array  # for each row, its figures
    # e² and (a - e)² of values such as -10000 that nearly agree. They would swamp their rows.
    apart: Array


def row_sums(
    expected: Values, actual: Values, bounds: Bounds, tally: Tally, length: int, phase: int
) -> RowSums:
    """Rows have `length` elements, and `phase` of the first row's came before these."""
    sums = np.zeros((-(-(phase + tally.pairs) // length), PEAK + 1))
    levels = [
        FILL_IN_FLOAT16 if side.element_type.name == "float16" else _FILL_IN_WIDE_TYPES
        for side in (expected, actual)
    ]
    moments = tally.moments
    is_plain = moments and moments.pairs == tally.pairs and tally.peak < -ANY_FILL
    if args := native.pair(expected, actual, bounds):
        both = native.C.row_sums(*args, length, phase, not is_plain, (*levels, ANY_FILL), sums)
        return RowSums(sums, np.array(both))
    apart, decoded = np.zeros(2), (expected.decoded(), actual.decoded())
    for start in range(0, tally.pairs, _STEP):
        e, a = (widened(side[start : start + _STEP]) for side in decoded)
        row, within = divmod(phase + start, length)
        edges = np.arange(-within, len(e), length).clip(0)
        rows = sums[row : row + len(edges)]
        with np.errstate(all="ignore"):
            if not is_plain:
                fill = _are_fills(e, a, levels)
                nonfinite = ~(np.isfinite(e) & np.isfinite(a))
                same = fill | (e == a) | (np.isnan(e) & np.isnan(a) & bounds.equal_nan)
                rows[:, UNMATCHED] += np.add.reduceat(nonfinite & ~same, edges, dtype=np.float64)
                low = (np.maximum(e.real, a.real) < ANY_FILL) & ~nonfinite & ~fill
                low &= 64 * np.abs(a - e) <= np.abs(e)
                apart += (np.abs(e[low]) ** 2).sum(), (np.abs(a - e)[low] ** 2).sum()
                fill |= low
                e, a = np.where(nonfinite | fill, 0, e), np.where(nonfinite | fill, 0, a)
            for column, (x, y) in enumerate(((e, e), (a - e, a - e), (e, a))):
                rows[:, column] += np.add.reduceat((x.conj() * y).real, edges)
            rows[:, TOTAL] += np.add.reduceat(e.real, edges)
            rows[:, PEAK] = np.maximum(rows[:, PEAK], np.maximum.reduceat(np.abs(e), edges))
    return RowSums(sums, apart)


def _are_fills(e: Array, a: Array, levels: list[float]) -> Array:
    fill = (e.real < levels[0]) | (a.real < levels[1])
    fill &= np.maximum(e.real, a.real) < ANY_FILL
    # float16 that overflows from an ordinary value is a new infinity, not a mask.
    return fill & ~(np.isinf(a) & (e.real > levels[0]))

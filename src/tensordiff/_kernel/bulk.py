"""The error of a row's ordinary elements, where an offset or a few huge channels would hide it."""

from __future__ import annotations

import numpy as np

from tensordiff._tensor.dtypes import Array

from .native import Values
from .rows import ANY_FILL, ENERGY, ERROR, PEAK, TOTAL

# The ordinary elements' relative error counts at this share. It is larger in a sound run too,
# since they carry the rounding of the huge ones.
_WEIGHT = 0.5
_MOST_HUGE = 8  # channels in a row
ELEMENTS_FOR_EACH_HUGE = 16  # so a shorter row hides nothing
_HIDDEN = _WEIGHT**2  # the ordinary elements' share of the energy, under which they are measured
_SPARSE = 0.5  # share of zeros, as after a ReLU; the largest elements of such a row hide nothing
_ROUNDING_OF_AN_OFFSET = 0.5  # units of rounding, times the offset, that each element may be off


def are_probabilities(sums: Array, distributions: int = 1) -> Array:
    """For each row, whether it looks like so many distributions.

    Without negative elements, no square is more than its element times the largest.
    """
    total, peak = sums[:, TOTAL], sums[:, PEAK]
    found: Array = (np.abs(total / distributions - 1) < 0.02) & (peak < 1.01)
    return found & (sums[:, ENERGY] <= 1.001 * peak * total)


def reveal_hidden_errors(sums: Array, sides: tuple[Values, ...], edges: Array, unit: float) -> None:
    """Raises the error in `sums` of each row whose ordinary elements are much further off than it.

    Row `i` runs from `edges[i]` to `edges[i + 1]`. `unit` is the relative rounding of the run.
    """
    if sides[0].element_type.kind != "float" or sides[1].element_type.kind != "float":
        return
    lengths, energy = np.diff(edges), sums[:, ENERGY]
    huge = np.minimum(lengths // ELEMENTS_FOR_EACH_HUGE, _MOST_HUGE)
    with np.errstate(all="ignore"):
        at_most_held = sums[:, TOTAL] ** 2 / lengths + huge * sums[:, PEAK] ** 2
        suspects = (at_most_held > (1 - _HIDDEN) * energy) & (sums[:, ERROR] > 0) & (huge > 0)
        if not suspects.any():
            return
        # Of probabilities, the large ones are what matters.
        rows = np.flatnonzero(suspects & ~are_probabilities(sums))
        if not len(rows):
            return
        bulk_energy, bulk_error = energy.copy(), np.zeros(len(sums))
        for length in np.unique(lengths[rows]).tolist():
            alike = rows[lengths[rows] == length]
            expected, count = _rows_at(sides[0], edges[alike], length), huge[alike[0]]
            largest = np.partition(np.abs(expected), -count)[:, -count:].astype(np.float64)
            held = sums[alike, TOTAL] ** 2 / length + np.square(largest).sum(axis=1)
            is_hidden = ~(held <= (1 - _HIDDEN) * energy[alike])
            alike, expected = alike[is_hidden], expected[is_hidden]
            actual = _rows_at(sides[1], edges[alike], length)
            bulk_energy[alike], bulk_error[alike] = _bulk(expected, actual, count, unit)
        # A row of a few spikes and little else carries the noise of its neighbours.
        typical = np.sort(bulk_energy / lengths)[len(sums) // 2]
        floor = typical / 4 * lengths[rows]
        share = _HIDDEN * bulk_error[rows] / np.maximum(bulk_energy[rows], floor)
        revealed = np.where(np.isfinite(share), share * energy[rows], 0)
    sums[rows, ERROR] = np.maximum(sums[rows, ERROR], revealed)


def _rows_at(side: Values, starts: Array, length: int) -> Array:
    stored = np.lib.stride_tricks.sliding_window_view(side.stored, length)[starts]
    return side.element_type.decode(stored)


def _bulk(expected: Array, actual: Array, huge: int, unit: float) -> tuple[Array, Array]:
    """Each row's energy and error about its mean, without the elements furthest from that."""
    expected, actual = expected.astype(np.float64), actual.astype(np.float64)
    is_ordinary = np.isfinite(expected - actual) & (np.maximum(expected, actual) > ANY_FILL)
    kept = is_ordinary.copy()
    expected, error = np.where(kept, expected, 0), np.where(kept, actual - expected, 0)
    distance = np.where(kept, np.abs(expected - _mean(expected, kept)), 0)
    np.put_along_axis(kept, np.argpartition(distance, -huge)[:, -huge:], False, axis=1)
    offset = _mean(expected, kept)
    energy = np.square(expected - offset).sum(axis=1, where=kept)
    squares = np.square(error - _mean(error, kept)).sum(axis=1, where=kept)
    rounding = kept.sum(axis=1) * (_ROUNDING_OF_AN_OFFSET * unit * offset[:, 0]) ** 2
    squares[((expected == 0) & is_ordinary).sum(axis=1) > _SPARSE * is_ordinary.sum(axis=1)] = 0
    return np.maximum(energy, rounding), np.maximum(squares - rounding, 0)


def _mean(values: Array, kept: Array) -> Array:
    counts = np.maximum(kept.sum(axis=1, keepdims=True), 1)
    mean: Array = values.sum(axis=1, keepdims=True, where=kept) / counts
    return mean

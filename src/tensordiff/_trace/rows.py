"""Relative L2 error row by row, since one token can hold nearly all of a tensor's energy."""

from __future__ import annotations

import math
from typing import NamedTuple, Self

import numpy as np

from .._core.boxes import Shape
from .._core.dtypes import Array
from .._core.tensor import Tensor
from .._kernel.rows import row_sums
from .._scan.chunk import Accumulator, Chunk
from .._scan.masks import RowMask

MOST_ROWS = 1 << 18
_SHORT_ROW, _FEW_VALUES, _PLANES_VALUES = 64, 16, 256
_ENERGY, _ERROR, _PRODUCT, _UNMATCHED = range(4)


class RowErrors(NamedTuple):
    median: float = 0.0
    worst: float = 0.0
    gain: float = 1.0  # the median factor that fits an expected row to the actual one
    nonfinite: int = 0  # rows with a NaN or infinity that the other side lacks
    fills: int = 0  # elements that differ only in how they spell "masked"
    masked: bool = False


def have_rows(expected: Tensor, actual: Tensor) -> bool:
    """Whether row errors mean anything for this pair."""
    inexact = expected.element_type.inexact and actual.element_type.inexact
    return inexact and expected.shape == actual.shape and expected.size > 0


def _row_length(shape: Shape) -> int:
    size, length = math.prod(shape), shape[-1] if shape else 1
    if len(shape) >= 4 and length < _SHORT_ROW:
        # An image's line is too few values, mostly zeros after a ReLU; take whole planes.
        length *= shape[-2]
        length *= -(-_PLANES_VALUES // length)
    return length * -(-size // length // MOST_ROWS)


class Rows(Accumulator):
    """Keeps the sums of at most MOST_ROWS rows.

    Past that, neighbouring rows count as one. Under a mask they cannot, so there the medians come
    from a sample, and every row that could turn out the worst is kept beside it.
    """

    in_order = True

    def __init__(self, shape: Shape, mask: RowMask | None) -> None:
        self._mask = mask
        self._length = shape[-1] if mask else _row_length(shape)
        count = math.prod(shape) // self._length
        kept = np.count_nonzero(mask.aligned) * count // mask.aligned.size if mask else 0
        self._sample_step = max(-(-int(kept) // MOST_ROWS), 1)
        self.whole_rows = mask is not None and count > MOST_ROWS
        self._pieces: list[tuple[int, Array]] = []  # the number of a row, and sums from there on
        self._contenders = np.empty((0, 4))
        self._fills = self._unsampled_nonfinite = 0

    def feed(self, chunk: Chunk) -> None:
        first, phase = divmod(chunk.start, self._length)
        expected, actual = chunk.sides
        sums, fills = row_sums(expected, actual, chunk.bounds, chunk.tally, self._length, phase)
        self._fills += fills
        if self._mask:
            sums[~self._mask.kept(chunk.box)] = 0  # a row of zeros has no say
        if self.whole_rows:
            self._unsampled_nonfinite += int(np.count_nonzero(sums[:, _UNMATCHED]))
            self._contenders = _could_be_worst(np.concatenate([self._contenders, sums]))
            sums = self._sampled(first, sums)
        self._pieces.append((first, sums))

    def _sampled(self, first: int, sums: Array) -> Array:
        """One row of each `_sample_step`, at a place that varies so as to follow no pattern."""
        step = self._sample_step
        groups = np.arange(first // step, (first + len(sums) - 1) // step + 1)
        rows = groups * step + (groups * 2654435761 >> 16) % step - first
        sample = sums[rows[(rows >= 0) & (rows < len(sums))]]
        return sample[(sample[:, _ENERGY] != 0) | (sample[:, _ERROR] != 0)]

    def merge(self, later: Self) -> None:
        self._pieces += later._pieces
        self._fills += later._fills
        self._unsampled_nonfinite += later._unsampled_nonfinite
        if len(later._contenders):
            self._contenders = _could_be_worst(
                np.concatenate([self._contenders, later._contenders])
            )

    def _joined(self) -> Array:
        if self.whole_rows:
            return np.concatenate([piece for _, piece in self._pieces])
        last, last_sums = self._pieces[-1]
        sums = np.zeros((last + len(last_sums), 4))
        for first, piece in self._pieces:
            sums[first : first + len(piece)] += piece
        return sums

    def result(self) -> RowErrors:
        sums = self._joined()
        if len(self._contenders) and not sums[:, _ENERGY].any():
            sums = self._contenders
        median, worst, gain = _summary(sums, self._contenders, self._length)
        return RowErrors(
            median=median,
            worst=worst,
            gain=gain,
            nonfinite=self._unsampled_nonfinite or int(np.count_nonzero(sums[:, _UNMATCHED])),
            fills=self._fills,
            masked=self._mask is not None,
        )


def _could_be_worst(sums: Array) -> Array:
    """The worst row has the largest error / max(energy, floor), for a floor that is not yet known.

    So a row is out when another has both a larger error and a larger error / energy.
    """
    error = sums[:, _ERROR]
    with np.errstate(all="ignore"):
        relative = np.nan_to_num(error / sums[:, _ENERGY], nan=0.0, posinf=np.inf)
    # Two rows rule out nearly all the others, before the sort.
    by_error, by_relative = error.argmax(), relative.argmax()
    left = np.flatnonzero((relative > relative[by_error]) & (error > error[by_relative]))
    left = np.concatenate([[by_error, by_relative], left])
    left = left[np.argsort(-error[left], kind="stable")]
    best_so_far = np.maximum.accumulate(relative[left])
    return sums[left[np.concatenate([[True], best_so_far[1:] > best_so_far[:-1]])]]


def _summary(sums: Array, contenders: Array, length: int) -> tuple[float, float, float]:
    """The median and the worst relative error, and the gain."""
    energy, product = sums[:, _ENERGY], sums[:, _PRODUCT]
    live = energy > 0
    if not live.any():
        worst = math.inf if sums[:, _ERROR].any() else 0.0
        return worst, worst, 1.0
    with np.errstate(all="ignore"):
        # A near-zero row carries the rounding noise of its neighbours, a short row more so.
        typical = _median(energy[live])
        floor = typical / 4 if length >= _FEW_VALUES else max(typical, energy[live].mean())
        relative = _relative_errors(sums, floor)
        worst = _relative_errors(contenders, floor).max(initial=relative.max())
        strong = energy >= typical
        # The gain of a few values is only their error again.
        gain = _median(product[strong] / energy[strong]) if length >= _FEW_VALUES else 1.0
    return _median(relative[live]), float(worst), gain


def _relative_errors(sums: Array, floor: float) -> Array:
    relative = np.sqrt(sums[:, _ERROR] / np.maximum(sums[:, _ENERGY], floor))
    return np.where(np.isnan(relative), np.inf, relative)


def _median(values: Array) -> float:
    # np.median takes several times as long, and imports numpy.ma.
    ordered, count = np.sort(values), len(values)
    if not count or math.isnan(ordered[-1]):
        return math.nan
    return float(
        ordered[count // 2] if count % 2 else ordered[count // 2 - 1 : count // 2 + 1].mean()
    )

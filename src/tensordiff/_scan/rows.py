"""Gathers a pair's sums row by row, in flat memory."""

from __future__ import annotations

import math
from typing import NamedTuple, Self

import numpy as np

from tensordiff._kernel.bulk import ELEMENTS_FOR_EACH_HUGE, reveal_hidden_errors
from tensordiff._kernel.rows import ENERGY, ERROR, PEAK, UNMATCHED, row_sums
from tensordiff._tensor.boxes import Shape
from tensordiff._tensor.dtypes import Array

from .chunk import Accumulator, Chunk
from .masks import RowMask

MOST_ROWS = 1 << 18

_SHORT_ROW, _PLANES_VALUES, _MOST_OBLONG = 64, 256, 4
FEW_VALUES = 16


class RowTable(NamedTuple):
    shape: Shape
    length: int  # of a row
    sums: Array  # the kernel's figures for each row, or for a sample of them
    numbers: Array | None  # of the rows in a sample
    contenders: Array  # beside a sample, the sums of every row that could be the worst
    nonfinite: int  # rows with a NaN or infinity that the other side lacks
    apart: Array  # e² and (a - e)² of the huge negative values, which are not in their rows
    masked: bool
    peak: float  # the largest finite value


def _row_length(shape: Shape) -> int:
    length = shape[-1] if shape else 1
    if len(shape) >= 4 and length < _SHORT_ROW:
        # An image's line is too few values, mostly zeros after a ReLU; take whole planes.
        # Many more lines than columns are a head's tokens instead.
        if length < FEW_VALUES or shape[-2] <= _MOST_OBLONG * length:
            length *= shape[-2]
            length *= -(-_PLANES_VALUES // length)
    return length


class Rows(Accumulator):
    """Past MOST_ROWS, it keeps a sample, and beside it every row that could turn out the worst."""

    in_order = True

    def __init__(self, shape: Shape, mask: RowMask | None, unit: float, has_tokens: bool) -> None:
        """`unit` is the relative rounding of the run. A value that `has_tokens` is no image."""
        self._shape, self._mask, self._unit = shape, mask, unit
        self._length = shape[-1] if mask or has_tokens else _row_length(shape)
        kept = count = -(-math.prod(shape) // self._length)
        if mask:
            kept = int(np.count_nonzero(mask.aligned)) * count // mask.aligned.size
        self._is_sampled = count > MOST_ROWS
        self._sample_step = max(-(-kept // MOST_ROWS), 1)
        self._pieces: list[tuple[int, Array]] = []  # the number of a row, and sums from there on
        self._sample: list[tuple[Array, Array]] = []  # the numbers of rows, and their sums
        self._contenders, self._apart = np.empty((0, PEAK + 1)), np.zeros(2)
        self._nonfinite = 0
        self._peak = 0.0
        self.has_nan = False  # in expected, outside the padding

    def feed(self, chunk: Chunk) -> None:
        first, phase = divmod(chunk.start, self._length)
        expected, actual = chunk.sides
        sums, apart = row_sums(expected, actual, chunk.bounds, chunk.tally, self._length, phase)
        self._apart += apart
        self._peak = max(self._peak, chunk.tally.peak)
        self.has_nan = self.has_nan or self._holds_nan(chunk)
        if self._mask:
            sums[~self._mask.kept(chunk.box)] = 0  # a row of zeros has no say
        if not chunk.tally.equal and self._length >= ELEMENTS_FOR_EACH_HUGE:
            edges = (np.arange(len(sums) + 1) * self._length - phase).clip(0, chunk.box.size)
            reveal_hidden_errors(sums, chunk.sides, edges, self._unit)
        if not self._is_sampled:
            self._pieces.append((first, sums))
            return
        # A row at either end may go on in another chunk.
        start = int(phase > 0)
        stop = max(len(sums) - ((phase + chunk.box.size) % self._length > 0), start)
        self._pieces += [
            (first + at, sums[at : at + 1].copy())
            for at in (*range(start), *range(stop, len(sums)))
        ]
        if chunk.tally.equal:
            self._take_sample(first + start, sums[start:stop])
        elif start < stop:
            self._take_whole_rows(first + start, sums[start:stop])

    def _holds_nan(self, chunk: Chunk) -> bool:
        if not (chunk.tally.nonfinite.expected_nan and self._mask):
            return chunk.tally.nonfinite.expected_nan > 0
        kept = self._mask.kept(chunk.box)
        return bool(np.isnan(chunk.sides[0].decoded()).reshape(len(kept), -1)[kept].any())

    def _take_whole_rows(self, first: int, sums: Array) -> None:
        self._nonfinite += int(np.count_nonzero(sums[:, UNMATCHED]))
        self._contend(_could_be_worst(sums))
        self._take_sample(first, sums)

    def _contend(self, sums: Array) -> None:
        if len(sums):
            self._contenders = _could_be_worst(np.concatenate([self._contenders, sums]))

    def _take_sample(self, first: int, sums: Array) -> None:
        """One row of each `_sample_step`, at a place that varies so as to follow no pattern."""
        step = self._sample_step
        groups = np.arange(first // step, (first + len(sums) - 1) // step + 1)
        rows = groups * step + (groups * 2654435761 >> 16) % step - first
        rows = rows[(rows >= 0) & (rows < len(sums))]
        rows = rows[(sums[rows, ENERGY] != 0) | (sums[rows, ERROR] != 0)]
        self._sample.append((first + rows, sums[rows]))

    def merge(self, later: Self) -> None:
        self._pieces += later._pieces
        self._sample += later._sample
        self._apart += later._apart
        self._peak = max(self._peak, later._peak)
        self._nonfinite += later._nonfinite
        self.has_nan |= later.has_nan
        self._contend(later._contenders)

    def table(self) -> RowTable:
        numbers = None
        if self._is_sampled:
            self._join_cut_rows()
            numbers, sums = map(np.concatenate, zip(*self._sample, strict=True))
        else:
            last, last_sums = self._pieces[-1]
            sums = np.zeros((last + len(last_sums), PEAK + 1))
            for first, piece in self._pieces:
                sums[first : first + len(piece)] += piece
        return RowTable(
            shape=self._shape,
            length=self._length,
            sums=sums,
            numbers=numbers,
            contenders=self._contenders,
            nonfinite=self._nonfinite or int(np.count_nonzero(sums[:, UNMATCHED])),
            apart=self._apart,
            masked=self._mask is not None,
            peak=self._peak,
        )

    def _join_cut_rows(self) -> None:
        rows: dict[int, Array] = {}
        for number, sums in self._pieces:
            rows[number] = rows.get(number, 0) + sums
        self._pieces = []
        for number, sums in rows.items():
            self._take_whole_rows(number, sums)


def _could_be_worst(sums: Array) -> Array:
    """The worst row has the largest error / max(energy, floor), for a floor that is not yet known.

    So a row is out when another has both a larger error and a larger error / energy.
    """
    error = np.ascontiguousarray(sums[:, ERROR])
    with np.errstate(all="ignore"):
        relative = np.fmax(error / sums[:, ENERGY], 0.0)
    # Two rows rule out nearly all the others, before the sort.
    by_error, by_relative = error.argmax(), relative.argmax()
    left = np.flatnonzero((relative > relative[by_error]) & (error > error[by_relative]))
    left = np.concatenate([[by_error, by_relative], left])
    left = left[np.argsort(-error[left], kind="stable")]
    best_so_far = np.maximum.accumulate(relative[left])
    return sums[left[np.concatenate([[True], best_so_far[1:] > best_so_far[:-1]])]]

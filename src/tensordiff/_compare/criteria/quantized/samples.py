"""The rows of a quantized pair that are looked at weight by weight.

Every weight counts in the steps. Its cell costs several times as much to work out, so that is done
for rows spread evenly over the tensor, and for those where the steps are worst.
"""

from __future__ import annotations

import math
from typing import NamedTuple, Self

import numpy as np

from tensordiff._scan.chunk import Accumulator, Chunk
from tensordiff._tensor.cells import HALF_OF_LEAST_FLOAT16, edges_of
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import Tensor

from ..budget import Rounding
from .columns import ColumnSums, share_of_a_lean
from .steps import Grids, StepErrors

# A quantizer may load the weights as bfloat16 or float16, and divide by the scales in that type.
_ARITHMETIC = Rounding(2.0**-7, HALF_OF_LEAST_FLOAT16)
_WHOLE_UP_TO = 1 << 15  # weights; a tensor this small is its own sample
_BAND = 2048  # weights at least, in whole rows
_BANDS = 8
_STANDS_OUT = 5.5  # over the root of the count: six times the spread of a mean squared error
_INNER = 0.7  # of a run's largest weight
_LONG_ROW = 128  # weights, in which a lean stands out from chance
_MOST_BY_CHANCE = 2  # misrounded weights
RUN = 32  # weights; few schemes give fewer a scale of their own


class Lean(NamedTuple):
    """Which way the errors lean, with the standard error of each figure."""

    gain: float = 0.0  # 0.07 if the weights came out 7% too large
    gain_by_chance: float = 0.0
    offset: float = 0.0  # the mean error, over the root mean square
    offset_by_chance: float = 0.0


class Sample(NamedTuple):
    """Weights in runs, as the rows of each array. The original is the finer side's value."""

    original: Array
    quantized: Array
    low: Array  # the original is between these, if the code is its nearest
    high: Array

    @property
    def is_too_high(self) -> Array:
        return self.original < self.low

    @property
    def is_too_low(self) -> Array:
        return self.original > self.high

    @property
    def is_misrounded(self) -> Array:
        return self.is_too_high | self.is_too_low

    @property
    def size(self) -> int:
        return int(np.count_nonzero(np.isfinite(self.original))) or 1

    @property
    def misrounded_share(self) -> float:
        count = int(np.count_nonzero(self.is_misrounded))
        return count / self.size if count > _MOST_BY_CHANCE else 0.0

    def lean(self) -> Lean:
        """Each run counts alike, without its largest weights, which a sound quantizer may clip."""
        with np.errstate(all="ignore"):
            peaks = np.fmax.reduce(np.abs(self.original), axis=1, keepdims=True)
            original, quantized = self.original / peaks, self.quantized / peaks
        is_inner = (np.abs(original) < _INNER) & np.isfinite(quantized)
        original, errors = original[is_inner], (quantized - original)[is_inner]
        energy, error_energy = float(original @ original), float(errors @ errors)
        if not (energy and error_energy):
            return Lean()
        count = len(errors)
        return Lean(
            gain=float(errors @ original) / energy,
            gain_by_chance=math.sqrt(error_energy / energy / count),
            offset=float(errors.mean()) / math.sqrt(error_energy / count),
            offset_by_chance=1 / math.sqrt(count),
        )


class Worst(NamedTuple):
    """The place with the most of something."""

    figure: float = 0.0
    start: int = 0  # in C order; along a reordered axis, in the grid's order
    length: int = 0


def _worse(first: Worst, second: Worst) -> Worst:
    return second if second.figure > first.figure else first


class Sampling(NamedTuple):
    """What is the same for all regions of a pair. Its lines lie along the last axis."""

    grids: Grids
    cells: tuple[Tensor | None, Tensor | None]
    rounding: Rounding  # that the original has been through, beside the quantizer's own
    quantized_side: int  # if both are, the coarser
    line: int
    size: int
    matrices: int  # that are stacked in it, as experts are
    is_calibrated: bool


class Measurements(Accumulator):
    """The steps of all weights, and the samples that they lead to."""

    in_order = whole_rows = True

    def __init__(self, sampling: Sampling, group_limit: float) -> None:
        self._sampling = sampling
        self._order = [grid for grid in sampling.grids if grid][-1].order
        self.steps = StepErrors(sampling.grids, sampling.line, group_limit)
        self.columns = ColumnSums(sampling.line, sampling.size)
        # By their misrounded weights: how many, and what share. By the error that a lean explains.
        self.worst_run = self.worst_band = self.most_leaning = Worst()
        self._rows_sampled, self._by_column = 0, np.zeros(sampling.line, np.int32)
        self.has_cells = sampling.cells[sampling.quantized_side] is not None
        self._bands: list[Sample] = []
        self._records = [0.0, 0.0]  # the largest errors so far, of a window and of a row

    def feed(self, chunk: Chunk) -> None:
        self.steps.feed(chunk)
        if self._sampling.is_calibrated:
            self.columns.feed(chunk)
        bands = self._even_bands(chunk, _BANDS)
        self._bands += [self._sample(chunk, rows) for rows in bands]
        others = list(map(self._band_at, self._rows_that_stand_out()))
        if self._sampling.matrices > 1:
            others += self._even_bands(chunk, self._sampling.matrices)
        for rows in others:
            if not any(rows[0] in seen and rows[-1] in seen for seen in bands):
                bands.append(rows)
                self._sample(chunk, rows)

    def merge(self, later: Self) -> None:
        self.steps.merge(later.steps)
        self.columns.merge(later.columns)
        self._bands += later._bands
        self.worst_run = _worse(self.worst_run, later.worst_run)
        self.worst_band = _worse(self.worst_band, later.worst_band)
        self.most_leaning = _worse(self.most_leaning, later.most_leaning)
        self._rows_sampled += later._rows_sampled
        self._by_column += later._by_column

    def misrounded_columns(self) -> list[int]:
        """Those whose codes are not the nearest in many of the sampled rows."""
        return np.flatnonzero(self._by_column > max(2, self._rows_sampled // 4)).tolist()

    def sample(self) -> Sample:
        """The evenly spread rows."""
        return Sample(*map(np.concatenate, zip(*self._bands, strict=True)))

    def _even_bands(self, chunk: Chunk, count: int) -> list[range]:
        size, line = self._sampling.size, self._sampling.line
        if size <= _WHOLE_UP_TO:
            return [range(len(self.steps.latest))]
        middles = ((2 * band + 1) * size // (2 * count) - chunk.start for band in range(count))
        rows = dict.fromkeys(at // line for at in middles if 0 <= at < chunk.box.size)
        return list(map(self._band_at, rows))

    def _band_at(self, row: int) -> range:
        height, rows = math.ceil(_BAND / self._sampling.line), len(self.steps.latest)
        first = max(min(row - height // 2, rows - height), 0)
        return range(first, min(first + height, rows))

    def _rows_that_stand_out(self) -> list[int]:
        """By one window's error or by their own, and by more than any earlier row of the region."""
        squares, line, rows = self.steps.latest, self._sampling.line, []
        by_row = squares.mean(axis=1)
        usual = by_row.mean()
        candidates = (squares.ravel(), line // squares.shape[1]), (by_row, line)
        for kind, (errors, length) in enumerate(candidates):
            at = int(errors.argmax())
            if errors[at] > max(self._records[kind], usual * (1 + _STANDS_OUT / math.sqrt(length))):
                self._records[kind] = errors[at]
                rows.append(at * length // line)
        return rows

    def _sample(self, chunk: Chunk, rows: range) -> Sample:
        sampling = self._sampling
        start, stop = rows.start * sampling.line, rows.stop * sampling.line
        values = [side.element_type.decode(side.stored[start:stop]) for side in chunk.sides]
        span = chunk.start + start, chunk.start + stop
        cells = [tensor.read(*span) if tensor else None for tensor in sampling.cells]
        side = sampling.quantized_side
        original, quantized = (values[at].astype(np.float64) for at in (1 - side, side))
        low, high = _range_of_original(original, cells[side], cells[1 - side], sampling.rounding)
        sample = Sample(*map(self._in_runs, (original, quantized, low, high)))
        first, is_misrounded = chunk.start + start, sample.is_misrounded
        self._rows_sampled += len(rows)
        if is_misrounded.any():
            by_run = is_misrounded.sum(axis=1)
            at = int(by_run.argmax())
            self.worst_run = _worse(self.worst_run, Worst(by_run[at], first + at * RUN, RUN))
            band = Worst(sample.misrounded_share, first, stop - start)
            self.worst_band = _worse(self.worst_band, band)
            self._by_column += is_misrounded.ravel()[: stop - start].reshape(len(rows), -1).sum(0)
        if sampling.is_calibrated and (is_misrounded.any() or not self.has_cells):
            self.most_leaning = _worse(
                self.most_leaning, _most_leaning(sample, first, rows, sampling)
            )
        return sample

    def _in_runs(self, values: Array) -> Array:
        """The last run is filled with NaN, which counts for nothing."""
        if self._order is not None:
            values = values.reshape(-1, self._sampling.line).take(self._order, 1).ravel()
        if lacking := -len(values) % RUN:
            values = np.concatenate([values, np.full(lacking, np.nan)])
        return values.reshape(-1, RUN)


def _most_leaning(sample: Sample, start: int, rows: range, sampling: Sampling) -> Worst:
    """The row of whose error a gain or an offset explains the most."""
    if sampling.line < _LONG_ROW:
        return Worst()
    size = len(rows) * sampling.line
    original, quantized = (side.ravel()[:size].reshape(len(rows), -1) for side in sample[:2])
    errors = quantized - original
    factors = (original, original), (errors, errors), (errors, original)
    energy, error, product = (np.einsum("ij,ij->i", *pair) for pair in factors)
    shares = share_of_a_lean(energy, error, product, errors.sum(axis=1), sampling.line)
    at = int(shares.argmax())
    return Worst(float(shares[at]), start + at * sampling.line, sampling.line)


def _range_of_original(
    original: Array, cells: Array | None, own_cells: Array | None, rounding: Rounding
) -> tuple[Array, Array]:
    if cells is None:
        return np.full_like(original, -np.inf), np.full_like(original, np.inf)
    low, high = edges_of(cells)
    rtol, atol = rounding.plus(_ARITHMETIC)
    with np.errstate(all="ignore"):
        if own_cells is not None:  # both were made from one source, so their cells overlap
            own_low, own_high = edges_of(own_cells)
            low, high = low - (own_high - original), high + (original - own_low)
        slack = rtol * np.abs(original) + atol
        return low - slack, high + slack

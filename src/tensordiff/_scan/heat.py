"""Where a pair's errors lie, and how large they are."""

from __future__ import annotations

import math
from typing import Self

import numpy as np

from tensordiff._kernel.reference import widened
from tensordiff._kernel.spread import weighted_bins
from tensordiff._model.results import Histogram
from tensordiff._tensor.boxes import Shape

from .chunk import Accumulator, Chunk

_ROWS, _COLUMNS = 48, 96
_DECADES = 8


class ErrorMap(Accumulator):
    """Of a matrix: the largest error in each cell, and a histogram of log10 of the errors."""

    def __init__(self, shape: Shape, max_abs: float, bins: int) -> None:
        self._top = float(math.ceil(math.log10(max_abs))) if 0 < max_abs < math.inf else 0.0
        self._counts = np.zeros(bins, np.int64)
        self._heat = np.zeros((min(shape[0], _ROWS), min(shape[1], _COLUMNS)))

    def feed(self, chunk: Chunk) -> None:
        with np.errstate(all="ignore"):
            e, a = (widened(side.decoded()).reshape(chunk.box.extents) for side in chunk.sides)
            same = (e == a) | (np.isnan(e) & np.isnan(a))
            error = np.where(same, 0, np.abs(a - e)).astype(np.float64)
        error[np.isnan(error)] = np.inf
        logs, top = np.log10(error[error > 0]), self._top
        self._counts += weighted_bins(logs, None, top - _DECADES, top, len(self._counts))
        corner = []
        for axis, part in enumerate(chunk.box.slices):
            cells = np.arange(part.start, part.stop) * self._heat.shape[axis] // chunk.shape[axis]
            error = np.maximum.reduceat(error, np.flatnonzero(np.diff(cells, prepend=-1)), axis)
            corner.append(slice(cells[0], cells[-1] + 1))
        cells = self._heat[tuple(corner)]
        np.maximum(cells, error, out=cells)

    def merge(self, later: Self) -> None:
        self._counts += later._counts
        np.maximum(self._heat, later._heat, out=self._heat)

    @property
    def errors(self) -> Histogram:
        return Histogram(self._top - _DECADES, self._top, (tuple(self._counts.tolist()),))

    @property
    def heat(self) -> tuple[tuple[float, ...], ...]:
        return tuple(map(tuple, self._heat.tolist()))

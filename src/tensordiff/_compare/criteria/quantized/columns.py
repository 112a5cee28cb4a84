"""How like its source each column of a quantized tensor is, in rows spread over the tensor."""

from __future__ import annotations

from typing import Self

import numpy as np

from tensordiff._scan.chunk import Accumulator, Chunk
from tensordiff._tensor.dtypes import Array

_ROWS = 256  # at most; a cosine over as many is exact to 0.06
_FEWEST_ROWS = 16
_LONGEST_LINE = 1 << 17
_USUAL_ENERGY = 0.5  # of the median column's
_MOVED_ENERGY = 2.0
_LEAST_COSINE = 0.3


class ColumnSums(Accumulator):
    in_order = whole_rows = True

    def __init__(self, line: int, size: int) -> None:
        self._line, self._stride = line, -(-size // line // _ROWS)
        self.rows = 0
        # Of expected², actual² and their product.
        self._sums = np.zeros((3, line if line <= _LONGEST_LINE else 0))

    def feed(self, chunk: Chunk) -> None:
        if not self._sums.size:
            return
        rows = slice(-(chunk.start // self._line) % self._stride, None, self._stride)
        expected, actual = (
            side.element_type.decode(side.stored.reshape(-1, self._line)[rows]).astype(np.float64)
            for side in chunk.sides
        )
        self.rows += len(expected)
        factors = (expected, expected), (actual, actual), (expected, actual)
        with np.errstate(all="ignore"):
            for sums, pair in zip(self._sums, factors, strict=True):
                sums += np.einsum("ij,ij->j", *pair)

    def merge(self, later: Self) -> None:
        self.rows += later.rows
        self._sums += later._sums

    def unrelated(self) -> Array:
        """The numbers of the columns that are of the usual size and nothing like their source."""
        if self.rows < _FEWEST_ROWS or not self._sums.size:
            return np.empty(0, int)
        expected, actual, products = self._sums
        # Small columns drown in their steps, and GPTQ sets those of dead inputs to 0.
        is_usual = np.minimum(expected, actual) > _USUAL_ENERGY * np.median(expected)
        with np.errstate(all="ignore"):
            cosines = products / np.sqrt(expected * actual)
            # Calibration that moves a column far makes it larger, since it adds to it.
            is_moved = (actual > _MOVED_ENERGY * expected) & (products > 0.5 * expected)
        self.least = float(np.where(is_usual & ~is_moved, cosines, 1).min())
        return np.flatnonzero(is_usual & ~is_moved & (cosines < _LEAST_COSINE))

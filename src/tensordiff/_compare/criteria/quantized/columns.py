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
_LEAST_COSINE = 0.3  # real files have 0.56 or more
_BLOCK = 16  # columns that count as one
_COSINE_OF_FINE_STEPS = 0.97  # of most columns; with less, a single one can drown by chance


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
        """The numbers of the columns that are nothing like their source."""
        if self.rows < _FEWEST_ROWS or not self._sums.size:
            return np.empty(0, int)
        starts = np.arange(0, self._line, _BLOCK)
        of_blocks = _cosines(np.add.reduceat(self._sums, starts, axis=1))
        is_unrelated = (of_blocks < _LEAST_COSINE).repeat(_BLOCK)[: self._line]
        if np.median(of_blocks) > _COSINE_OF_FINE_STEPS:
            is_unrelated |= _cosines(self._sums) < _LEAST_COSINE
        return np.flatnonzero(is_unrelated)


def _cosines(sums: Array) -> Array:
    """1 for the columns that a sound calibration may leave unlike their source."""
    expected, actual, products = sums
    # Small columns drown in their steps, and GPTQ sets those of dead inputs to 0.
    is_small = ~(np.minimum(expected, actual) > _USUAL_ENERGY * np.median(expected))
    # A column that takes up the errors of others grows, and still holds its source.
    is_moved = (actual > 2 * expected) & (products > expected / 2)
    with np.errstate(all="ignore"):
        return np.where(is_small | is_moved, 1.0, products / np.sqrt(expected * actual))

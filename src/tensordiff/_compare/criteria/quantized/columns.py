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
MOSTLY_A_LEAN = 0.65
_LARGE_GAIN = 0.25
_DROWNED = -0.6  # a gain
_BLOCK = 16  # columns that count as one
_COSINE_OF_FINE_STEPS = 0.97  # of most columns; with less, a single one can drown by chance


class ColumnSums(Accumulator):
    in_order = whole_rows = True

    def __init__(self, line: int, size: int) -> None:
        self._line, self._stride = line, -(-size // line // _ROWS)
        self.rows = 0
        # Of expected², actual², their product and their difference.
        self._sums = np.zeros((4, line if line <= _LONGEST_LINE else 0))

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
            for sums, pair in zip(self._sums[:3], factors, strict=True):
                sums += np.einsum("ij,ij->j", *pair)
            self._sums[3] += (actual - expected).sum(axis=0)

    def merge(self, later: Self) -> None:
        self.rows += later.rows
        self._sums += later._sums

    def faulty(self) -> list[int]:
        """The columns that are nothing like their source, or are all off in one way."""
        if self.rows < _FEWEST_ROWS or not self._sums.size:
            return []
        blocks = np.add.reduceat(self._sums, np.arange(0, self._line, _BLOCK), axis=1)
        expected, actual, products, differences = blocks
        error_sums = expected + actual - 2 * products, products - expected, differences
        leans = share_of_a_lean(expected, *error_sums, self.rows * _BLOCK) > MOSTLY_A_LEAN
        is_lost = (actual == 0) & (expected > _USUAL_ENERGY * np.median(expected))
        cosines = _cosines(blocks)
        is_faulty = (leans | is_lost | (cosines < _LEAST_COSINE)).repeat(_BLOCK)[: self._line]
        if np.median(cosines) > _COSINE_OF_FINE_STEPS:
            is_faulty |= _cosines(self._sums) < _LEAST_COSINE
        return np.flatnonzero(is_faulty).tolist()


def share_of_a_lean(energy: Array, error: Array, product: Array, total: Array, count: int) -> Array:
    """How much of each squared error a large gain explains, or an offset.

    The sums are of source², of error², of error times source, and of error.
    """
    with np.errstate(all="ignore"):
        gain = product / energy
        # Clipping an outlier is a small gain. Weights that drown in their steps become 0.
        by_gain = np.where((np.abs(gain) > _LARGE_GAIN) & (gain > _DROWNED), gain * product, 0)
        by_offset = np.where(gain > _DROWNED, total**2 / count, 0)
        return np.nan_to_num(np.maximum(by_gain, by_offset) / error)


def _cosines(sums: Array) -> Array:
    """1 for the columns that a sound calibration may leave unlike their source."""
    expected, actual, products, _ = sums
    # Small columns drown in their steps, and GPTQ sets those of dead inputs to 0.
    is_small = ~(np.minimum(expected, actual) > _USUAL_ENERGY * np.median(expected))
    # A column that takes up the errors of others grows, and still holds its source.
    is_moved = (actual > 2 * expected) & (products > expected / 2)
    with np.errstate(all="ignore"):
        return np.where(is_small | is_moved, 1.0, products / np.sqrt(expected * actual))

"""A quantized weight's cell: the range of values for which its code is the nearest.

A cell is held as one complex number, with its lower edge as the real part and its upper edge as the
imaginary part. So a tensor of cells goes through the same views as the weights.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .boxes import Shape
from .dtypes import Array
from .tensor import Tensor
from .views import BoxedTensor

CELL = "complex64"
HALF_OF_LEAST_FLOAT16 = 2.0**-25  # what a cast to float16 takes from a tiny value


class Coding(NamedTuple):
    """Each weight is `number * scale + origin`. The arrays have one element for each weight."""

    numbers: Array
    scales: Array
    origins: Array
    levels: Array | None  # every number that a code can stand for, rising; None for all integers
    # How far the quantizer's scales and origins may have been from the stored ones.
    scale_errors: Array
    origin_errors: Array | float


def cells_of(coding: Coding) -> Array:
    """The cells of the lowest and highest codes are open, since a quantizer may clip."""
    numbers, scales = coding.numbers, coding.scales
    with np.errstate(all="ignore"):
        below, above = _borders(numbers, coding.levels)
        edges = below * scales + coding.origins, above * scales + coding.origins
        slack = (np.abs(numbers) + 1) * coding.scale_errors + coding.origin_errors
        cells = np.empty(numbers.shape, CELL)
        # With a scale of 0, every code is as near as any other.
        cells.real = np.where(scales == 0, -np.inf, np.minimum(*edges) - slack)
        cells.imag = np.where(scales == 0, np.inf, np.maximum(*edges) + slack)
    return cells


def _borders(numbers: Array, levels: Array | None) -> tuple[Array, Array]:
    """Halfway to the next number on each side."""
    if levels is None:
        return numbers - 0.5, numbers + 0.5
    middles = (levels[1:] + levels[:-1]) / 2
    if (np.diff(levels) == 1).all():  # quicker than the search
        below = np.where(numbers < middles[0], -np.inf, numbers - 0.5)
        return below, np.where(numbers > middles[-1], np.inf, numbers + 0.5)
    places, borders = np.searchsorted(middles, numbers), np.r_[-np.inf, middles, np.inf]
    return borders[places], borders[places + 1]


def edges_of(cells: Array) -> tuple[Array, Array]:
    return cells.real, cells.imag


class CellsByBox(BoxedTensor):
    def __init__(self, weights: Tensor, coding_of: Callable[[Shape, Shape], Coding]) -> None:
        super().__init__(weights.shape, CELL)
        self.seek_cost, self.scattered = weights.seek_cost, weights.scattered
        self._coding_of = coding_of

    def read_box(self, first: Shape, extents: Shape) -> Array:
        return cells_of(self._coding_of(first, extents)).reshape(extents)

"""A few numbers that stand for a whole tensor, so that it can be held against every earlier one.

The distance of two sketches estimates that of their tensors, and equal tensors have equal ones.
"""

from __future__ import annotations

from typing import Self

import numpy as np

from tensordiff._kernel.native import Values
from tensordiff._kernel.projections import project
from tensordiff._kernel.spread import Spread, spread_of
from tensordiff._scan.chunk import Accumulator, Chunk
from tensordiff._tensor.dtypes import Array

# The tensor is laid out in rows of this many elements, which are summed with random signs.
# Both are primes, so that they fall in step with no model's sizes.
WIDTH = 61
_SIGNS = np.random.RandomState(0).choice([-1.0, 1.0], 8191)
_ONES = np.ones(WIDTH)


class Summary(Accumulator):
    """The spread of a task's last tensor, and the sign of its infinities."""

    def __init__(self) -> None:
        self.spread = Spread()
        self.has_positive_infinity = False

    def feed(self, chunk: Chunk) -> None:
        values = chunk.sides[-1]
        spread = spread_of(values)
        self.spread = self.spread.merge(spread)
        if spread.inf:
            self.has_positive_infinity |= bool((values.decoded().real == np.inf).any())

    def merge(self, later: Self) -> None:
        self.spread = self.spread.merge(later.spread)
        self.has_positive_infinity |= later.has_positive_infinity


class Sketch(Accumulator):
    """Of a task's last tensor. What is not finite counts as 0."""

    in_order = True

    def __init__(self) -> None:
        self.sums: Array = np.zeros(WIDTH)

    def feed(self, chunk: Chunk) -> None:
        element_type, stored = chunk.sides[-1]
        # A chunk may begin and end within a row.
        head = min(-chunk.start % WIDTH, len(stored))
        tail = len(stored) - (len(stored) - head) % WIDTH
        for start, stop in ((0, head), (head, tail), (tail, len(stored))):
            if start < stop:
                self._add(Values(element_type, stored[start:stop]), chunk.start + start)

    def _add(self, values: Values, position: int) -> None:
        """`values` is a part of one row, or whole rows."""
        row, column = divmod(position, WIDTH)
        width = min(len(values.stored), WIDTH)
        rows = np.arange(len(values.stored) // width) + row % len(_SIGNS)
        _, sums = project(values, _SIGNS.take(rows, mode="wrap"), _ONES[:width])
        self.sums[column : column + width] += sums

    def merge(self, later: Self) -> None:
        self.sums += later.sums


def distance(first: Array, second: Array) -> float:
    return float(np.linalg.norm(first - second))


def are_same(first: Array, second: Array) -> bool:
    """Apart from the order of summation, which depends on how a file holds the tensor."""
    return distance(first, second) <= 1e-12 * float(np.linalg.norm(first))

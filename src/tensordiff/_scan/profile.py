"""The distribution of a tensor's values."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Self

import numpy as np

from tensordiff._kernel.native import Values
from tensordiff._kernel.spread import Spread, add_code_counts, binned, reals, spread_of
from tensordiff._model.results import Histogram
from tensordiff._tensor.dtypes import Array, DType
from tensordiff._tensor.tensor import Tensor

from .chunk import Accumulator, Chunk
from .task import Task


class Spreads(Accumulator):
    """The range and moments of each side."""

    def __init__(self, sides: int = 1) -> None:
        self.sides = [Spread()] * sides

    def feed(self, chunk: Chunk) -> None:
        self._add([spread_of(side) for side in chunk.sides])

    def merge(self, later: Self) -> None:
        self._add(later.sides)

    def _add(self, later: list[Spread]) -> None:
        self.sides = [mine.merge(theirs) for mine, theirs in zip(self.sides, later, strict=True)]


def common_range(spreads: Sequence[Spread]) -> tuple[float, float]:
    """Edges for the histograms of several tensors."""
    ends = [end for spread in spreads if spread.finite for end in (spread.min, spread.max)] or [0.0]
    low, high = min(ends), max(ends)
    if low < high:
        return low, high
    margin = max(abs(low) / 1024, 0.5)
    return max(low - margin, -1.79e308), min(high + margin, 1.79e308)


class Bins(Accumulator):
    """A histogram of each side. Its range must be known, so it needs an earlier scan."""

    def __init__(self, low: float, high: float, bins: int, sides: int = 1) -> None:
        self._low, self._high = low, high
        self._counts = np.zeros((sides, bins), np.int64)

    def feed(self, chunk: Chunk) -> None:
        for counts, side in zip(self._counts, chunk.sides, strict=True):
            counts += binned(side, self._low, self._high, len(counts))

    def merge(self, later: Self) -> None:
        self._counts += later._counts

    def result(self) -> Histogram:
        return Histogram(self._low, self._high, tuple(map(tuple, self._counts.tolist())))


def spread_of_tensor(tensor: Tensor) -> Spread:
    return Task((tensor,), makers=(Spreads,)).measure().needed(Spreads).sides[0]


def histogram_of(tensors: Sequence[Tensor], spreads: Sequence[Spread], bins: int) -> Histogram:
    """The finite values of tensors of any shapes, over their common range."""
    low, high = common_range(spreads)
    tasks = (Task((tensor,), makers=(partial(Bins, low, high, bins),)) for tensor in tensors)
    return Histogram(low, high, tuple(t.measure().needed(Bins).result().counts[0] for t in tasks))


class CodeCounts(Accumulator):
    """How often each value of a narrow type occurs. Any statistic follows, with no second scan."""

    def __init__(self, element_type: DType) -> None:
        self._type = element_type
        self._counts = np.zeros(256**element_type.storage.itemsize, np.int64)

    def feed(self, chunk: Chunk) -> None:
        add_code_counts(chunk.sides[0].stored, self._counts)

    def merge(self, later: Self) -> None:
        self._counts += later._counts

    def result(self) -> tuple[Array, Array]:
        """The values that occur, and their counts."""
        storage, present = self._type.storage, np.flatnonzero(self._counts)
        codes = present.astype(f"u{storage.itemsize}").view(storage)
        return reals(Values(self._type, codes)), self._counts[present]

"""Measures how much of an adapter's update each side holds, for each merged part of a tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from tensordiff._scan.chunk import Accumulator, Chunk
from tensordiff._tensor import dtypes, lineage, views
from tensordiff._tensor.dtypes import Array, DType
from tensordiff._tensor.tensor import Tensor
from tensordiff._training.merged import Change, Merged


class Sums(NamedTuple):
    """Over one part. A side's update is its difference from the base."""

    wanted: float  # the energy of expected's update
    found: float  # of actual's
    shared: float  # their product
    changed: float  # how many elements expected's update changes
    # Where rounding does not hide the true update: its product with actual's, its own energy, and
    # the variance that actual's errors give that product.
    fit: float
    visible: float
    variance: float

    @property
    def factor(self) -> float:
        """By which the true update best fits actual's."""
        return self.fit / self.visible if self.visible else 1.0

    @property
    def standard_error(self) -> float:
        return math.sqrt(self.variance) / self.visible if self.visible else math.inf


class Before(NamedTuple):
    """Tensors that are laid out as expected is."""

    base: Tensor
    change: Tensor | None  # the true update; None where only expected's, which is rounded, is known
    numbers: Tensor | None  # each element's part, from 1; None where all of it is one part
    parts: int


def before_the_merge(expected: Tensor, parts: Sequence[Merged]) -> Before:
    def base_of(source: Tensor) -> Tensor:
        if not isinstance(source, Merged):
            return source
        is_same_type = source.base.dtype == source.dtype
        return source.base if is_same_type else views.recast(source.base, source.element_type)

    def change_of(source: Tensor) -> Tensor:
        if isinstance(source, Merged):
            return Change(source)
        return lineage.constant(source.shape, np.zeros(1, np.float32))

    def number_of(source: Tensor) -> Tensor:
        return lineage.constant(source.shape, np.array([numbers.get(source, 0)], np.int32))

    numbers: dict[Tensor, int] = {part: number for number, part in enumerate(parts, 1)}
    is_one_part = all(source is parts[0] for source, _ in lineage.sources_of(expected))
    return Before(
        lineage.rebuilt(expected, base_of),
        None if _is_mapped(expected) else lineage.rebuilt(expected, change_of),
        None if is_one_part else lineage.rebuilt(expected, number_of, only_moves=True),
        len(parts),
    )


def _is_mapped(tensor: Tensor) -> bool:
    return lineage.changes_values(tensor) or any(map(_is_mapped, lineage.inputs_of(tensor)))


class Updates(Accumulator):
    in_order = True

    def __init__(self, before: Before, element: DType | None, eps: float) -> None:
        """Values are first rounded to `element`. `eps` is that of the type of the addition."""
        self._before, self._element, self._eps = before, element, eps
        self._sums = np.zeros((len(Sums._fields), before.parts + 1))

    def feed(self, chunk: Chunk) -> None:
        before, span = self._before, (chunk.start, chunk.start + chunk.box.size)
        with np.errstate(all="ignore"):
            base = self._rounded(before.base.values(*span))
            wanted, found = (self._rounded(side.decoded()) - base for side in chunk.sides)
            # What is not finite is the criterion's to judge, and must not spoil these sums.
            wanted, found = (np.where(np.isfinite(each), each, 0.0) for each in (wanted, found))
            change = wanted if before.change is None else before.change.read(*span)
            change = np.where(np.abs(change) >= 2 * self._eps * np.abs(base), change, 0.0)
            spread, changed = (found - change) * change, (wanted != 0).astype(np.float64)
            terms = [(wanted, wanted), (found, found), (wanted, found), (changed, changed)]
            terms += [(found, change), (change, change), (spread, spread)]
            if before.numbers is None:
                self._sums[:, 1] += [left @ right for left, right in terms]
            else:
                numbers, bins = before.numbers.read(*span), before.parts + 1
                self._sums += [np.bincount(numbers, left * right, bins) for left, right in terms]

    def _rounded(self, values: Array) -> Array:
        if self._element is not None:
            values = self._element.decode(dtypes.encoded(values, self._element))
        return values.astype(np.float64)

    def merge(self, later: Self) -> None:
        self._sums += later._sums

    @property
    def by_part(self) -> list[Sums]:
        return [Sums(*sums) for sums in self._sums.T[1:].tolist()]

"""Weights as they are once an adapter is merged. Each remembers its base."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tensordiff._tensor import views
from tensordiff._tensor.boxes import Shape
from tensordiff._tensor.dtypes import Array, DType, encoded
from tensordiff._tensor.tensor import Tensor


class Product(views.BoxedTensor):
    """`scale * left @ right`."""

    def __init__(self, left: Tensor, right: Tensor, scale: float) -> None:
        super().__init__((left.shape[0], right.shape[1]), "float32")
        self._left, self._right, self._scale = left, right, scale

    def read_box(self, first: Shape, extents: Shape) -> Array:
        left, right = self._factors(first, extents)
        return left @ right * np.float32(self._scale)

    def transposed(self) -> Product:
        return Product(views.transpose(self._right), views.transpose(self._left), self._scale)

    def rows(self, start: int, stop: int) -> Product:
        return Product(views.narrow(self._left, 0, start, stop), self._right, self._scale)

    @cached_property
    def bound(self) -> float:
        """No element is larger."""
        left, right = self._factors((0, 0), self.shape)
        longest = np.linalg.norm(left, axis=1).max() * np.linalg.norm(right, axis=0).max()
        return float(abs(self._scale) * longest)

    def _factors(self, first: Shape, extents: Shape) -> list[Array]:
        rank = self._left.shape[1]
        boxes = ((first[0], 0), (extents[0], rank)), ((0, first[1]), (rank, extents[1]))
        return [
            factor.element_type.decode(factor.read_box(*box)).astype(np.float32)
            for factor, box in zip((self._left, self._right), boxes, strict=True)
        ]


class Merged(Tensor):
    """The base, or the adapter's trained copy of it, plus the updates; rounded once."""

    def __init__(
        self,
        name: str,
        base: Tensor,
        element: DType,
        updates: Sequence[Product] = (),
        trained: Tensor | None = None,
    ) -> None:
        super().__init__(base.shape, element)
        self.name, self.base, self.updates = name, base, updates
        self.start = base if trained is None else trained
        self.seek_cost = self.start.seek_cost

    def read(self, start: int, stop: int) -> Array:
        values = self.start.values(start, stop)
        for update in self.updates:
            values = values + update.read(start, stop)
        return encoded(values, self.element_type)

    def largest_update(self) -> float:
        return sum(update.bound for update in self.updates)


class Change(Tensor):
    """What the adapter adds to a base, before the sum is rounded."""

    def __init__(self, merged: Merged) -> None:
        super().__init__(merged.shape, "float32")
        self._merged = merged

    def read(self, start: int, stop: int) -> Array:
        merged, change = self._merged, np.zeros(stop - start, np.float32)
        if merged.start is not merged.base:
            with np.errstate(all="ignore"):
                change += merged.start.values(start, stop) - merged.base.values(start, stop)
        for update in merged.updates:
            change += update.read(start, stop)
        return change

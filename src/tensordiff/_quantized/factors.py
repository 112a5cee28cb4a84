"""Scales that a second, smaller set of factors multiplies."""

from __future__ import annotations

import numpy as np

from tensordiff._base.errors import FormatError
from tensordiff._tensor.boxes import Shape
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import Tensor
from tensordiff._tensor.views import BoxedTensor


class WithFactors(BoxedTensor):
    """The product of two matrices, of which the coarser is stretched along each axis."""

    def __init__(self, scales: Tensor, factors: Array) -> None:
        shape = tuple(map(max, scales.shape, factors.shape))
        if any(
            n % own for part in (scales, factors) for n, own in zip(shape, part.shape, strict=True)
        ):
            raise FormatError(
                f"factors of shape {list(factors.shape)} do not fit scales of {list(scales.shape)}"
            )
        super().__init__(shape, "float32")
        self._scales, self._factors = scales, factors.astype(np.float32)

    def read_box(self, first: Shape, extents: Shape) -> Array:
        rows, columns = self._indices(self._scales.shape, first, extents)
        top, left = int(rows[0]), int(columns[0])
        box = self._scales.read_box(
            (top, left), (int(rows[-1]) - top + 1, int(columns[-1]) - left + 1)
        )
        scales = self._scales.element_type.decode(box)[np.ix_(rows - top, columns - left)]
        factors = self._factors[np.ix_(*self._indices(self._factors.shape, first, extents))]
        return scales.astype(np.float32) * factors

    def _indices(self, shape: Shape, first: Shape, extents: Shape) -> list[Array]:
        return [
            np.arange(start, start + extent) // (whole // own)
            for start, extent, whole, own in zip(first, extents, self.shape, shape, strict=True)
        ]

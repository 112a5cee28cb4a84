"""Codes of any number of axes, whose scales lie along one of them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tensordiff._base.errors import FormatError
from tensordiff._tensor import views
from tensordiff._tensor.grid import Grid
from tensordiff._tensor.tensor import Tensor

from .scaled import Recipe, Scaled, as_matrix, group_of, in_shape

GridOfGroup = Callable[[int | None], Grid]


def by_channel(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, axis: int, grid_of: GridOfGroup
) -> Tensor:
    """One scale for the whole tensor, or one for each index of `axis`."""
    axes = list(range(len(codes.shape)))
    if scales.size > 1:  # the weights that share a scale are brought into one row
        axes.insert(0, axes.pop(axis))
    turned = _permuted(codes, axes)
    rows = turned.shape[0] if scales.size > 1 or len(axes) > 1 else 1
    if scales.size not in (1, rows):
        raise FormatError(f"{scales.size} scales do not fit axis {axis} of {list(codes.shape)}")
    matrix = in_shape(turned, (rows, codes.size // rows))
    block, cells = (rows // scales.size, matrix.shape[1]), (scales.size, 1)
    if zeros is not None:  # one zero point may stand for all
        zeros = views.View(zeros, cells, (int(zeros.size > 1), 0), 0)
    recipe = Recipe(matrix, views.reshape(scales, cells), block, zeros=zeros)
    return _turned_back(in_shape(Scaled(recipe, grid_of(group_of(block))), turned.shape), axes)


def in_blocks(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, axis: int, size: int, grid: Grid
) -> Tensor:
    """One scale for each run of `size` along `axis`."""
    axes = list(range(len(codes.shape)))
    axes.append(axes.pop(axis))

    def as_rows(part: Tensor) -> Tensor:
        turned = _permuted(part, axes)
        return as_matrix(turned) if len(axes) > 1 else views.reshape(part, (1, part.size))

    recipe = Recipe(as_rows(codes), as_rows(scales), (1, size), zeros=zeros and as_rows(zeros))
    return _turned_back(in_shape(Scaled(recipe, grid), _permuted(codes, axes).shape), axes)


def _permuted(tensor: Tensor, axes: list[int]) -> Tensor:
    return tensor if axes == sorted(axes) else views.permute(tensor, axes)


def _turned_back(tensor: Tensor, axes: list[int]) -> Tensor:
    return _permuted(tensor, np.argsort(axes).tolist())

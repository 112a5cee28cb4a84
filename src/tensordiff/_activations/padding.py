"""Which positions are padding, and so have no say in a verdict."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from tensordiff._base.errors import TensorDiffError
from tensordiff._base.phrases import some
from tensordiff._conventions.tokens import RECORDED_DECODER_INPUTS, RECORDED_MASK
from tensordiff._model.dump import Dump
from tensordiff._scan.masks import RowMask
from tensordiff._tensor.boxes import Shape
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import Tensor

from .tokens import is_of_a_parameter, token_axes

_LARGEST_MASK = 1 << 26  # elements; it is held in memory


def recorded_mask(dump: Dump) -> Array | None:
    """That of the model's call, if it has padding and there is no doubt whose it is."""
    has_a_decoder = any(key.startswith(RECORDED_DECODER_INPUTS) for key in dump.items)
    if RECORDED_MASK not in dump.items or has_a_decoder:
        return None
    with suppress(TensorDiffError):
        mask = read_mask(RECORDED_MASK, [dump])
        return mask if mask.ndim == 2 and not mask.all() else None
    return None


def read_mask(key: str, dumps: Sequence[Dump]) -> Array:
    """The tensor that --mask names, from the first dump that has it."""
    leaf = next((dump.items[key].leaf for dump in dumps if key in dump.items), None)
    if not isinstance(leaf, Tensor):
        alike = [name for name in dumps[0].items if "mask" in name]
        hint = f"; there is {some(alike)}" if alike else ""
        raise TensorDiffError(f"--mask {key} is not the key of a tensor{hint}")
    usable = leaf.element_type.numeric and leaf.shape and leaf.size <= _LARGEST_MASK
    values = leaf.values(0, leaf.size).reshape(leaf.shape) if usable else None
    if values is None or not ((values == 0) | (values == 1)).all() or not values.any():
        raise TensorDiffError(
            f"--mask {key} must hold 1 for each position to keep, and 0 for padding"
        )
    return values.astype(bool)


def row_mask(mask: Array | None, key: str, shape: Shape) -> RowMask | None:
    """The mask, laid over a tensor's rows. None where it does not fit them beyond doubt."""
    if mask is None or is_of_a_parameter(key):
        return None
    rows = shape[:-1]
    if mask.ndim > 2 and rows[: mask.ndim] == mask.shape:  # such as one for each pixel
        return RowMask(mask.reshape(mask.shape + (1,) * (len(rows) - mask.ndim)), rows)
    grid = mask if mask.ndim == 2 else mask.reshape(1, -1)
    fits = token_axes(shape, *grid.shape)
    if len(fits) != 1 or fits[0].tokens == len(rows):
        return None
    (axes,) = fits
    extents = [extent if axis in axes else 1 for axis, extent in enumerate(rows)]
    is_batch_last = axes.batch is not None and axes.batch > axes.tokens
    return RowMask((grid.T if is_batch_last else grid).reshape(extents), rows)

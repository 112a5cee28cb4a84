"""Which positions are padding, and so have no say in a verdict."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce

import numpy as np

from tensordiff._base.errors import TensorDiffError
from tensordiff._base.phrases import some
from tensordiff._conventions.tokens import ANY_MASK, ATTENTION_MASK, DECODER_INPUT, KEY_PADDING_MASK
from tensordiff._model.calls import split_key
from tensordiff._model.dump import Dump, Leaf
from tensordiff._model.pair import Pair
from tensordiff._scan.masks import RowMask
from tensordiff._tensor.boxes import Shape
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import Tensor

from .tokens import is_of_a_parameter, token_axes

_LARGEST_MASK = 1 << 26  # elements; it is held in memory
ModelCall = tuple[str, int]  # a rank's prefix and a step


def _model_call(key: str) -> ModelCall:
    parts = split_key(key)
    return parts.scope, parts.step or 0


class Padding:
    """Masks that are false for padding: for each call of the model, or under None for all."""

    def __init__(self, masks: Mapping[ModelCall | None, Sequence[Array]]) -> None:
        self._masks = masks
        self._fitted: dict[tuple[ModelCall | None, Shape], RowMask | None] = {}

    @classmethod
    def given(cls, key: str, dumps: Sequence[Dump]) -> Padding:
        """The tensor that --mask names, from the first dump that has it."""
        leaf = next((dump.items[key].leaf for dump in dumps if key in dump.items), None)
        if not isinstance(leaf, Tensor):
            alike = [name for name in dumps[0].items if "mask" in name]
            hint = f"; there is {some(alike)}" if alike else ""
            raise TensorDiffError(f"--mask {key} is not the key of a tensor{hint}")
        if (mask := _ones_and_zeros(leaf)) is None or not mask.any():
            raise TensorDiffError(
                f"--mask {key} must hold 1 for each position to keep, and 0 for padding"
            )
        return cls({None: [mask]})

    @classmethod
    def recorded(cls, reference: Dump) -> Padding | None:
        """From the masks of the reference alone, since a wrong mask must not hide real tokens."""
        masks: dict[ModelCall | None, list[Array]] = {}
        seen, decoders = set(), set()
        for key, item in reference.items.items():
            if "mask" in key and (place := (_model_call(key), id(item.leaf))) not in seen:
                if (mask := _kept_tokens(key, item.leaf)) is not None:
                    seen.add(place)
                    masks.setdefault(place[0], []).append(mask)
                    decoders |= {place[0]} if "decoder_attention_mask" in key else set()
        for key, item in reference.items.items() if masks else ():
            if DECODER_INPUT.search(key) and isinstance(item.leaf, Tensor):
                if (call := _model_call(key)) in masks and call not in decoders:
                    masks[call].append(np.ones(item.leaf.shape[:2], bool))
        has_padding = any(not mask.all() for each in masks.values() for mask in each)
        return cls(masks) if has_padding else None

    def of(self, pair: Pair, is_per_token: bool = False) -> RowMask | None:
        """For a pair of tensors. Integers may be one for each token, with no last axis."""
        assert pair.tensors
        key, shape, call = pair.key, pair.tensors[0].shape, pair.call
        if pair.tensors[0].element_type.inexact:
            return self._of_rows(key, (*shape, 1) if is_per_token else shape)
        # What says where the padding is must itself be right there.
        if (call and not call.module and call.role == "input") or ANY_MASK.search(key):
            return self._of_rows(key, shape) if len(shape) > 2 else None
        return self._of_rows(key, shape) or self._of_rows(key, (*shape, 1))

    def _of_rows(self, key: str, shape: Shape) -> RowMask | None:
        """Where several masks fit, padding is what they all call so."""
        if is_of_a_parameter(key):
            return None
        call = None if None in self._masks else _model_call(key)
        if (call, shape) not in self._fitted:
            fits = [_laid_over(mask, shape) for mask in self._masks.get(call, ())]
            kept = [fit for fit in fits if fit is not None]
            either = reduce(np.logical_or, kept) if kept else np.ones((), bool)
            self._fitted[call, shape] = None if either.all() else RowMask(either, shape[:-1])
        return self._fitted[call, shape]


def _ones_and_zeros(tensor: Tensor) -> Array | None:
    if not (tensor.element_type.numeric and tensor.shape and tensor.size <= _LARGEST_MASK):
        return None
    values = tensor.values(0, tensor.size).reshape(tensor.shape)
    return values.astype(bool) if ((values == 0) | (values == 1)).all() else None


def _kept_tokens(key: str, leaf: Leaf) -> Array | None:
    """None unless its name says which of 1 and 0 is padding."""
    is_true_for_padding = bool(KEY_PADDING_MASK.search(key))
    if not (is_true_for_padding or ATTENTION_MASK.search(key)):
        return None
    if not isinstance(leaf, Tensor) or len(leaf.shape) != 2:
        return None
    # A square `attn_mask` says which token may see which.
    if key.endswith("attn_mask") and leaf.shape[0] == leaf.shape[1]:
        return None
    mask = _ones_and_zeros(leaf)
    kept = None if mask is None else mask ^ is_true_for_padding
    return kept if kept is not None and kept.any() else None


def _laid_over(mask: Array, shape: Shape) -> Array | None:
    """The mask, so that it broadcasts to a tensor's rows. None unless it fits beyond doubt."""
    rows = shape[:-1]
    if mask.ndim > 2 and rows[: mask.ndim] == mask.shape:  # such as one for each pixel
        return mask.reshape(mask.shape + (1,) * (len(rows) - mask.ndim))
    grid = mask if mask.ndim == 2 else mask.reshape(1, -1)
    fits = token_axes(shape, *grid.shape)
    if len(fits) != 1 or fits[0].tokens == len(rows):
        return None
    (axes,) = fits
    extents = [extent if axis in axes else 1 for axis, extent in enumerate(rows)]
    is_batch_last = axes.batch is not None and axes.batch > axes.tokens
    return (grid.T if is_batch_last else grid).reshape(extents)

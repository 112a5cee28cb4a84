"""Which positions are padding, and so have no say in a verdict."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce

import numpy as np

from tensordiff._base.errors import TensorDiffError
from tensordiff._base.phrases import some
from tensordiff._conventions.tokens import (
    ANY_MASK,
    ATTENTION_MASK,
    DECODER_INPUT,
    DECODER_MASK,
    KEY_PADDING_MASK,
    OTHER_IDS,
)
from tensordiff._model.calls import Call, split_key
from tensordiff._model.dump import Dump, Leaf
from tensordiff._model.pair import Pair
from tensordiff._scan.masks import RowMask
from tensordiff._tensor.boxes import Shape
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import Tensor

from .tokens import is_a_cache, is_of_a_parameter, token_axes

_LARGEST_MASK = 1 << 26  # elements; it is held in memory
ModelCall = tuple[str, int]  # a rank's prefix and a step


def _model_call(key: str) -> ModelCall:
    parts = split_key(key)
    return parts.scope, parts.step or 0


class Padding:
    """Masks that are false for padding: for each call of the model, or under None for all."""

    def __init__(self, masks: Mapping[ModelCall | None, Sequence[Array]]) -> None:
        self._masks = masks
        self._fitted: dict[tuple[ModelCall | None, Shape, bool], RowMask | None] = {}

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
                    decoders |= {place[0]} if DECODER_MASK.search(key) else set()
        for call, grid in _second_streams(reference) if masks else ():
            if call in masks and call not in decoders:
                masks[call].append(np.ones(grid, bool))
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
        place = call, shape, is_a_cache(key, shape)
        if place not in self._fitted:
            lay = _laid_over_a_cache if is_a_cache(key, shape) else _laid_over
            fits = [lay(mask, shape) for mask in self._masks.get(call, ())]
            kept = [fit for fit in fits if fit is not None]
            either = reduce(np.logical_or, kept) if kept else np.ones((), bool)
            self._fitted[place] = None if either.all() else RowMask(either, shape[:-1])
        return self._fitted[place]


def _second_streams(reference: Dump) -> Iterator[tuple[ModelCall, Shape]]:
    """The [batch, length] of tokens that a mask need not be about, such as a decoder's."""
    first: dict[tuple[ModelCall, Shape], Tensor] = {}
    for key, item in reference.items.items():
        call, leaf = item.call or Call.of_key(key), item.leaf
        if not isinstance(leaf, Tensor) or len(leaf.shape) != (
            3 if leaf.element_type.inexact else 2
        ):
            continue
        place = _model_call(key), leaf.shape[:2]
        is_given = call and not call.module and call.role == "input" and not call.is_gradient
        is_data = is_given and not OTHER_IDS.search(key) and _ones_and_zeros(leaf) is None
        if DECODER_INPUT.search(key) or (is_data and first.setdefault(place, leaf) is not leaf):
            yield place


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
    # A sequence with no token at all shows that the mask means the opposite.
    return kept if kept is not None and kept.any(axis=1).all() else None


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


def _laid_over_a_cache(mask: Array, shape: Shape) -> Array | None:
    """One with a sliding window holds the last tokens only."""
    batch, _, length, _ = shape
    if mask.ndim != 2 or len(mask) != batch or mask.shape[1] < length:
        return None
    return mask[:, None, -length:]

"""Does to a source's tensor, as a lazy view, what llama.cpp's converter does to it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from tensordiff._conventions.gguf.fields import SECTIONS
from tensordiff._conventions.gguf.names import Step
from tensordiff._tensor import dtypes, views
from tensordiff._tensor.dtypes import Array, DType
from tensordiff._tensor.tensor import Tensor

from .conversion import Conversion
from .settings import Settings


class CannotApply(Exception):
    """A step needs a size that is not given, or that does not fit the tensor."""


class Steps:
    def __init__(self, conversion: Conversion, settings: Settings) -> None:
        self._conversion, self._settings = conversion, settings
        self._by_step: dict[Step, Callable[[Tensor], Tensor]] = {
            Step.INTERLEAVE_QUERIES: lambda tensor: _interleaved(tensor, self._heads()),
            Step.INTERLEAVE_KEYS: lambda tensor: _interleaved(tensor, self._key_heads()),
            Step.HALVES_FOR_SECTIONS: self._halves_for_sections,
            Step.PLUS_1: lambda tensor: views.recast(tensor, _computed_in(tensor), offset=1.0),
            Step.MINUS_EXP: _minus_exp,
            Step.TRANSPOSE: _transposed,
            Step.SQUEEZE: _squeezed,
            Step.AS_A_COLUMN: lambda tensor: views.reshape(tensor, (*tensor.shape, 1)),
            Step.BY_GROUP: self._by_group,
            Step.QKV_APART: lambda tensor: _regrouped(tensor, 0, self._heads(), 3),
            Step.WITHOUT_PADDING_POSITIONS: self._without_padding_positions,
            Step.FIRST_HALF: partial(_half, 0),
            Step.SECOND_HALF: partial(_half, 1),
            Step.EVEN_ROWS: partial(_every_other_row, 0),
            Step.ODD_ROWS: partial(_every_other_row, 1),
            Step.LATENT_KEYS: partial(self._of_latent, 0),
            Step.LATENT_VALUES: partial(self._of_latent, 1),
            Step.QKV_OF_QKVZ: partial(self._of_qkvz, slice(0, 3)),
            Step.Z_OF_QKVZ: partial(self._of_qkvz, slice(3, 4)),
            Step.TILE_VALUE_ROWS: partial(self._tiled, 0),
            Step.TILE_VALUE_COLUMNS: partial(self._tiled, 1),
            Step.TILE_VALUES_OF_QKV: self._tiled_after_q_and_k,
        }

    def apply(self, step: Step, tensor: Tensor) -> Tensor:
        """The tensor itself if the step changes nothing."""
        if not tensor.shape or not tensor.size:
            return tensor
        return self._by_step[step](tensor)

    def _size(self, setting: str, *fields: str) -> int:
        """From the config. Only a source without one is left to the GGUF's word."""
        stored = (self._conversion.field(field) for field in fields)
        size = self._settings.count(setting) or next(filter(None, stored), None)
        if type(size) is not int or size < 1:
            raise CannotApply(f"the source's config.json does not give {setting}")
        return size

    def _heads(self) -> int:
        return self._settings.heads or self._size("num_attention_heads", "attention.head_count")

    def _key_heads(self) -> int:
        if self._settings.heads:
            return self._settings.count("num_key_value_heads") or self._settings.heads
        return self._size("num_key_value_heads", "attention.head_count_kv", "attention.head_count")

    def _halves_for_sections(self, tensor: Tensor) -> Tensor:
        """llama.cpp's M-RoPE turns two halves, where this model turns neighbours."""
        if not (self._settings.get("sections of M-RoPE") or self._conversion.field(SECTIONS)):
            return tensor
        size, rotary = self._settings.head_size(), self._settings.get("rotary size")
        if not (size and rotary):
            raise CannotApply("the source's config.json does not give the size of a head")
        order = np.arange(tensor.shape[0]).reshape(_share(tensor.shape[0], size), size)
        order[:, :rotary] = np.hstack([order[:, 0:rotary:2], order[:, 1:rotary:2]])
        return views.Reordered(tensor, 0, order.ravel())

    def _by_group(self, tensor: Tensor) -> Tensor:
        groups = self._size("n_groups", "ssm.group_count")
        return views.reshape(tensor, (groups, _share(tensor.size, groups)))

    def _without_padding_positions(self, tensor: Tensor) -> Tensor:
        first = min(self._settings.padding_positions, tensor.shape[0])
        return views.narrow(tensor, 0, first, tensor.shape[0]) if first else tensor

    def _of_latent(self, which: int, tensor: Tensor) -> Tensor:
        """The rows hold, for each head, its keys and then its values."""
        values, heads = self._size("v_head_dim", "attention.value_length_mla"), self._heads()
        rows = _share(tensor.shape[0], heads)
        _check(values < rows)
        by_head = views.reshape(tensor, (heads, rows, *tensor.shape[1:]))
        return views.narrow(by_head, 1, *[(0, rows - values), (rows - values, rows)][which])

    def _linear_heads(self) -> tuple[int, int]:
        """How many key heads there are, and how many value heads belong to each."""
        keys = self._size("linear_num_key_heads", "ssm.group_count")
        return keys, _share(self._size("linear_num_value_heads", "ssm.time_step_rank"), keys)

    def _key_size(self) -> int:
        return self._size("linear_key_head_dim", "ssm.state_size")

    def _of_qkvz(self, wanted: slice, tensor: Tensor) -> Tensor:
        """The rows hold, for each key head, its q, k, v and z."""
        (heads, _), key_size = self._linear_heads(), self._key_size()
        rows = _share(tensor.shape[0], heads)
        value_size = _share(rows - 2 * key_size, 2)
        by_head = np.arange(tensor.shape[0]).reshape(heads, rows)
        parts = np.split(by_head, np.cumsum([key_size, key_size, value_size]), axis=1)
        edges = [0, *np.cumsum([part.size for part in parts]).tolist()]
        apart = views.Reordered(tensor, 0, np.concatenate([part.ravel() for part in parts]))
        return views.narrow(apart, 0, edges[wanted.start], edges[wanted.stop])

    def _tiled(self, axis: int, tensor: Tensor) -> Tensor:
        """ggml repeats the key heads as a whole, where torch repeats each one."""
        return _regrouped(tensor, axis, *self._linear_heads())

    def _tiled_after_q_and_k(self, tensor: Tensor) -> Tensor:
        heads, repeats = self._linear_heads()
        first = 2 * heads * self._key_size()
        tiled = _swapped_groups(tensor.shape[0] - first, heads, repeats)
        return views.Reordered(tensor, 0, np.concatenate([np.arange(first), first + tiled]))


def _check(fits: bool) -> None:
    if not fits:
        raise CannotApply("their shapes do not fit the sizes in the source's config.json")


def _share(extent: int, parts: int) -> int:
    _check(extent > 0 and extent % parts == 0)
    return extent // parts


def _swapped_groups(extent: int, outer: int, inner: int) -> Array:
    """The order in which `outer` groups of `inner` blocks become `inner` groups of `outer`."""
    return views.regrouping(extent, [1, outer, inner, _share(extent, outer * inner)])


def _regrouped(tensor: Tensor, axis: int, outer: int, inner: int) -> Tensor:
    _check(axis < len(tensor.shape))
    return views.Reordered(tensor, axis, _swapped_groups(tensor.shape[axis], outer, inner))


def _interleaved(tensor: Tensor, heads: int) -> Tensor:
    half = _share(tensor.shape[0], 2 * heads)
    return views.Reordered(tensor, 0, views.regrouping(tensor.shape[0], [heads, 2, half, 1]))


def _transposed(tensor: Tensor) -> Tensor:
    return views.transpose(tensor) if len(tensor.shape) > 1 else tensor  # a bias stays


def _squeezed(tensor: Tensor) -> Tensor:
    if len(tensor.shape) != 3 or tensor.shape[1] != 1:
        return tensor
    return views.select(tensor, 1, 0)


def _half(which: int, tensor: Tensor) -> Tensor:
    _check(len(tensor.shape) > 1)
    rows = _share(tensor.shape[1], 2)
    return views.narrow(tensor, 1, which * rows, (which + 1) * rows)


def _every_other_row(first: int, tensor: Tensor) -> Tensor:
    _check(len(tensor.shape) > 1)
    rows = _share(tensor.shape[1], 2)
    view = views.narrow(tensor, 1, first, tensor.shape[1])
    assert isinstance(view, views.View)
    experts, _, *rest = view.shape
    strides = view.strides[0], 2 * view.strides[1], *view.strides[2:]
    return views.View(view.base, (experts, rows, *rest), strides, view.offset)


def _computed_in(tensor: Tensor) -> DType:
    """The converter computes in float32, but leaves float16 as it is."""
    return dtypes.named("float16" if tensor.dtype == "float16" else "float32")


def _minus_exp(tensor: Tensor) -> Tensor:
    element = _computed_in(tensor)
    function = partial(_minus_exp_of, tensor.element_type, element)
    return views.Mapped(function, tensor, element=element)


def _minus_exp_of(source: DType, target: DType, stored: Array) -> Array:
    with np.errstate(all="ignore"):
        return dtypes.encoded(-np.exp(source.decode(stored).astype(np.float64)), target)

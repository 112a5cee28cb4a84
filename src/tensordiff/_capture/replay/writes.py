"""What a call writes to its arguments and to its model's buffers, beside what it returns."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch

from tensordiff._capture.record.nests import visited_arguments
from tensordiff._capture.record.returned import leaves_of

from .untouched import state_of

Tensors = dict[str, torch.Tensor]
BUFFER = "buffer/"  # before the name of one


class Buffers(NamedTuple):
    """The names of a model's buffers that count among its writes."""

    watched: Collection[str] = ()  # if the call changes them
    shown: Collection[str] = ()  # in any case, since the other model may change its own


class Writes:
    """It is made just before the call."""

    def __init__(
        self, given: tuple[tuple[Any, ...], dict[str, Any]], model: Any, buffers: Buffers
    ) -> None:
        self._given, self._model, self._names = given, model, {*buffers.watched, *buffers.shown}
        self._shown = {BUFFER + name for name in buffers.shown}
        with torch._C.DisableTorchFunction():
            self._before = {key: tensor.detach().clone() for key, tensor in self._now().items()}

    def beside(self, output: Any) -> Tensors:
        """The tensors that are new or changed, and are not returned."""
        with torch._C.DisableTorchFunction():
            returned = set(map(identity_of, tensors_within("output", output).values()))
            return {
                key: tensor
                for key, tensor in self._now().items()
                if key in self._shown
                or (identity_of(tensor) not in returned and self._has_changed(key, tensor))
            }

    def _has_changed(self, key: str, tensor: torch.Tensor) -> bool:
        return key not in self._before or not _is_same(tensor, self._before[key])

    def _now(self) -> Tensors:
        state = state_of(self._model) if self._names else {}
        found = {BUFFER + k: v for k, v in state.items() if k in self._names and is_dense(v)}

        def collect(key: str, value: Any) -> Any:
            found.update(tensors_within(key, _as_a_tensor(value)))
            return value

        visited_arguments("input", *self._given, collect)
        return found


def _as_a_tensor(value: Any) -> Any:
    """A copy, if it is NumPy's array of numbers."""
    if type(value) is not np.ndarray or value.dtype.char not in "?bBhilqefdFD":
        return value
    return torch.from_numpy(value.astype(value.dtype.newbyteorder("=")))


def buffers_in_both(expected: torch.nn.Module, actual: torch.nn.Module) -> frozenset[str]:
    """A buffer that only one model has, or keeps in another shape, is its own affair."""
    first, second = state_of(expected), state_of(actual)
    return frozenset(k for k in first.keys() & second.keys() if first[k].shape == second[k].shape)


def tensors_within(key: str, value: Any) -> Tensors:
    """Also those in an object, such as a cache."""
    leaves = leaves_of(key, value, is_result=True)
    return {name: x for name, x in leaves if isinstance(x, torch.Tensor) and is_dense(x)}


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def identity_of(tensor: torch.Tensor) -> object:
    """The same for a tensor and its detached self."""
    return (tensor.data_ptr(), tensor.shape, tensor.stride()) if is_dense(tensor) else id(tensor)


def _is_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    return bool(((first == second) | ((first != first) & (second != second))).all())

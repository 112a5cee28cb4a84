"""What a call writes to its arguments and to its model's buffers, beside what it returns."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from tensordiff._capture.record.nests import visited_arguments
from tensordiff._capture.record.returned import leaves_of

from .untouched import state_of

Tensors = dict[str, torch.Tensor]


class Writes:
    """It is made just before the call."""

    def __init__(
        self, given: tuple[tuple[Any, ...], dict[str, Any]], model: Any, buffers: Collection[str]
    ) -> None:
        """`buffers` names those of the model that are watched."""
        self._given, self._model, self._buffers = given, model, buffers
        with torch._C.DisableTorchFunction():
            self._before = {key: tensor.detach().clone() for key, tensor in self._now().items()}

    def beside(self, output: Any) -> Tensors:
        """The tensors that are new or changed, and are not returned."""
        with torch._C.DisableTorchFunction():
            returned = set(map(identity_of, tensors_within("output", output).values()))
            return {
                key: tensor
                for key, tensor in self._now().items()
                if identity_of(tensor) not in returned
                and not (key in self._before and _is_same(tensor, self._before[key]))
            }

    def _now(self) -> Tensors:
        state = state_of(self._model) if self._buffers else {}
        found = tensors_within("buffer", {k: v for k, v in state.items() if k in self._buffers})

        def collect(key: str, value: Any) -> Any:
            is_numpy = type(value) is np.ndarray and value.dtype.kind in "biufc"
            found.update(tensors_within(key, torch.from_numpy(value.copy()) if is_numpy else value))
            return value

        visited_arguments("input", *self._given, collect)
        return found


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

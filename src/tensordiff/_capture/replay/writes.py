"""What a call writes to its arguments and to its model's buffers, beside what it returns."""

from __future__ import annotations

from typing import Any

import torch

from tensordiff._capture.record.nests import visited_arguments
from tensordiff._capture.record.returned import leaves_of

from .untouched import state_of

Tensors = dict[str, torch.Tensor]


class Writes:
    """It is made just before the call."""

    def __init__(
        self, given: tuple[tuple[Any, ...], dict[str, Any]], model: torch.nn.Module | None = None
    ) -> None:
        self._given, self._model = given, model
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
        buffers = {} if self._model is None else state_of(self._model)
        found = tensors_within("buffer", buffers)

        def collect(key: str, value: Any) -> Any:
            found.update(tensors_within(key, value))
            return value

        visited_arguments("input", *self._given, collect)
        return found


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

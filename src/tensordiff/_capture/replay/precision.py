"""Runs a model in float32, with rounded weights if need be, and without changing it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tensordiff._capture.record.hooks import named_weights
from tensordiff._capture.record.nests import visited

HALVES = (torch.float16, torch.bfloat16)
_ASK_ONLY = {"size", "dim", "numel", "stride", "is_floating_point", "is_contiguous", "__len__"}
_VIEWS = {"__getitem__", "T", "mT", "data"}


def roundings(model: Any, types: Mapping[str, str], precision: str) -> dict[int, torch.dtype]:
    """By the id of each weight that is finer than the other run's, the type to round it to.

    `types` names the other run's commonest type under "", and the exceptions. Without them, what
    a checkpoint would not hold, such as rotary frequencies, is taken to be computed in full.
    """
    stored = model.state_dict().keys()
    by_last_name = {name.rpartition(".")[2]: kind for name, kind in types.items()}
    found = {}
    for name, weight in named_weights(model):
        kind = types.get(name, types.get("", precision))
        if name not in stored and name not in types:
            kind = by_last_name.get(name.rpartition(".")[2], kind) if types else ""
        target = getattr(torch, kind, None)
        if target in HALVES and weight.dtype != target:
            found[id(weight)] = target
    return found


class _InFloat32(TorchFunctionMode):
    """Each operation gets copies of its operands, so no whole copy of the model is ever made."""

    def __init__(self, rounding: Mapping[int, torch.dtype]) -> None:
        super().__init__()
        self._rounding = rounding

    def _widened(self, _: str, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if target := self._rounding.get(id(value)):
                return value.to(target).to(torch.promote_types(value.dtype, torch.float32))
            return value.float() if value.dtype in HALVES else value
        return torch.float32 if isinstance(value, torch.dtype) and value in HALVES else value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
            if name not in _VIEWS:
                return func(*args, **kwargs)
        if name in _ASK_ONLY or name == "__set__":
            return func(*args, **kwargs)
        if name in _VIEWS:  # one expert's slice is far less to copy than them all
            part = func(*args, **kwargs)
            target = self._rounding.get(id(args[0]))
            return part.to(target).float() if target else part
        if name in ("half", "bfloat16"):
            func = torch.Tensor.float
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            if isinstance(args[0], torch.Tensor):  # it must change the tensor itself
                return func(args[0], *visited("", args[1:], self._like(args[0])), **kwargs)
        with torch._C._DisableAutocast():
            return func(*visited("", args, self._widened), **visited("", kwargs, self._widened))

    def _like(self, target: torch.Tensor) -> Any:
        def convert(key: str, value: Any) -> Any:
            value = self._widened(key, value)
            is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
            return value.to(target.dtype) if is_float and target.dtype in HALVES else value

        return convert


@contextmanager
def without_tf32() -> Iterator[None]:
    """It is cuDNN's default, and is as coarse as float16."""
    flags: tuple[Any, ...] = torch.backends.cuda.matmul, torch.backends.cudnn
    before = [each.allow_tf32 for each in flags]
    try:
        for each, was_on in zip(flags, before, strict=True):
            if was_on:
                each.allow_tf32 = False
        yield
    finally:
        for each, was_on in zip(flags, before, strict=True):
            if was_on:
                each.allow_tf32 = True


@contextmanager
def in_float32(rounding: Mapping[int, torch.dtype]) -> Iterator[None]:
    with without_tf32(), _InFloat32(rounding):
        yield

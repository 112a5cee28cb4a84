"""Runs a model in float32, with rounded weights if need be, and without changing it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from tensordiff._capture.record.nests import visited
from tensordiff._capture.record.torch_modules import is_computed, named_modules, own_weights
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice

from .backends import without_tf32

HALVES = (torch.float16, torch.bfloat16)
_ASK_ONLY = {"size", "dim", "numel", "stride", "is_floating_point", "is_contiguous", "__len__"}
_VIEWS = {"__getitem__", "T", "mT", "data"}
# A buffer may be written to through these, so they must not be views of a copy.
_WAYS_IN = {"view", "narrow", "select", "transpose", "permute", "squeeze", "unsqueeze", "detach"}


class Rounded(NamedTuple):
    weight: torch.Tensor  # kept alive, or a later tensor could get its id
    target: torch.dtype


def dtype_of(model: Any) -> torch.dtype:
    """That of most of its weights."""
    sizes = Counter[torch.dtype]()
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter.element_size() > 1:
            sizes[parameter.dtype] += parameter.numel()
    return max(sizes, key=sizes.__getitem__, default=torch.get_default_dtype())


def roundings(
    model: Any, types: Mapping[str, str], precision: str, computed_too: bool
) -> dict[int, Rounded]:
    """By the id of each weight that is finer than the other run's, the type to round it to.

    `types` names the other run's commonest type under "", and the exceptions. What the model
    computes itself, such as rotary frequencies, is left alone unless `computed_too`: to round that
    may be the very fault.
    """
    by_last_name = {name.rpartition(".")[2]: kind for name, kind in types.items()}
    usual, found = types.get("", precision), {}
    for path, module in named_modules(model).items():
        for name, weight in own_weights(module).items():
            if not is_computed(module, name, weight):
                kind = usual
            elif computed_too:
                kind = by_last_name.get(name, usual)
            else:
                continue
            target = getattr(torch, types.get(f"{path}.{name}".removeprefix("."), kind), None)
            if target in HALVES and weight.is_floating_point() and weight.dtype != target:
                found[id(weight)] = Rounded(weight, target)
    return found


class _Widening(TorchFunctionMode):
    """Each operation gets copies of its operands, so no whole copy of the model is ever made."""

    def __init__(self, rounding: Mapping[int, Rounded], wide: torch.dtype) -> None:
        super().__init__()
        self._rounding, self._wide = rounding, wide
        self._narrow = HALVES if wide == torch.float32 else (*HALVES, torch.float32)

    def _widened(self, _: str, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if rounded := self._rounding.get(id(value)):
                wide = torch.promote_types(value.dtype, torch.float32)
                return value.to(rounded.target).to(wide)
            return value.to(self._wide) if value.dtype in self._narrow else value
        return self._wide if isinstance(value, torch.dtype) and value in self._narrow else value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
            if name == "dtype":  # an LSTM, for one, holds its input's against its weights'
                return self._widened("", func(*args, **kwargs))
            if name not in _VIEWS:
                return func(*args, **kwargs)
        if name in _ASK_ONLY or name == "__set__":
            return func(*args, **kwargs)
        if name in _VIEWS:  # one expert's slice is far less to copy than them all
            part = func(*args, **kwargs)
            rounded = self._rounding.get(id(args[0]))
            return part.to(rounded.target).float() if rounded else part
        if name in _WAYS_IN and args and id(args[0]) not in self._rounding:
            if not any(isinstance(each, torch.dtype) for each in args):
                return func(*args, **kwargs)
        if name in ("half", "bfloat16") or (name == "float" and self._wide == torch.float64):
            func = torch.Tensor.float if self._wide == torch.float32 else torch.Tensor.double
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            if not args:  # torch.nn.init names its tensor
                return func(**kwargs)
            if isinstance(args[0], torch.Tensor):  # it must change the tensor itself
                return func(args[0], *visited("", args[1:], self._like(args[0])), **kwargs)
        if name == "rms_norm" and self._wide == torch.float64:
            kwargs = _with_the_eps_of_float32(args, kwargs)
        with torch._C._DisableAutocast():
            made = func(*visited("", args, self._widened), **visited("", kwargs, self._widened))
        # A new buffer has the default dtype. A later view would be of a copy, and lose its writes.
        is_new = type(made) is torch.Tensor and not made.requires_grad
        return made.to(self._wide) if is_new and made.dtype in self._narrow else made

    def _like(self, target: torch.Tensor) -> Any:
        def convert(key: str, value: Any) -> Any:
            value = self._widened(key, value)
            is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
            return value.to(target.dtype) if is_float and target.dtype in self._narrow else value

        return convert


def _with_the_eps_of_float32(args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Without an eps, `rms_norm` takes that of its dtype, and so would be another function."""
    has_eps = args[3:] or kwargs.get("eps") is not None
    return kwargs if has_eps else {**kwargs, "eps": torch.finfo(torch.float32).eps}


@contextmanager
def in_float32(rounding: Mapping[int, Rounded]) -> Iterator[None]:
    with without_tf32(), _Widening(rounding, torch.float32):
        yield


@contextmanager
def widened_to(dtype: torch.dtype) -> Iterator[None]:
    """Float32 or float64, on the weights as they are."""
    with without_tf32(), _Widening({}, dtype):
        yield


@contextmanager
def without_rounding(rounding: dict[int, Rounded]) -> Iterator[None]:
    """Within an `in_float32(rounding)`, the weights are as they are stored for the while."""
    kept = dict(rounding)
    rounding.clear()
    try:
        yield
    finally:
        rounding.update(kept)


def without_doubts_of_half_precision(notices: Iterable[Notice]) -> list[Notice]:
    """Once a run in float32 has decided them."""
    decided = Code.TOO_NOISY, Code.TIES_NOT_SHOWN, Code.OTHER_TOP_TOKENS
    return [notice for notice in notices if notice.code not in decided]

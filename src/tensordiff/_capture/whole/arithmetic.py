"""The arithmetics in which a reference and a suspect are run."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tensordiff._capture.replay.precision import HALVES, widened_to

# What these draw from one seed depends on the dtype.
_DRAWS = {"rand_like", "randn_like", "normal", "bernoulli", "multinomial", "gumbel_softmax"}
_DRAWS |= {"uniform_", "normal_", "exponential_", "log_normal_", "cauchy_", "rrelu"}
_DRAWS_IF_GIVEN_A_DTYPE = {"rand", "randn"}


def finer_than(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else torch.float64


class OtherNumbersError(Exception):
    pass


class _WithoutDraws(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").partition(".")[0], kwargs or {}
        if name in _DRAWS or (name in _DRAWS_IF_GIVEN_A_DTYPE and kwargs.get("dtype")):
            raise OtherNumbersError(f"{name} draws different random numbers in each dtype")
        return func(*args, **kwargs)


@contextmanager
def for_the_true_values(wide: torch.dtype) -> Iterator[None]:
    """Stops at random numbers, since their change with the dtype would be taken for rounding."""
    with widened_to(wide), _WithoutDraws():
        yield


def coarsest_of(tensors: Iterable[torch.Tensor]) -> torch.dtype:
    """8-bit floats only store, so they do not count."""
    dtypes = {t.dtype for t in tensors if t.is_floating_point() and t.element_size() > 1}
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=torch.get_default_dtype())


@contextmanager
def cast_for_the_while(
    casts: Iterable[tuple[torch.Tensor, Sequence[torch.dtype]]],
) -> Iterator[None]:
    """Each weight through its dtypes. Its gradient then has the last of them too."""
    with ExitStack() as cleanup:
        for weight, dtypes in casts:
            cleanup.callback(setattr, weight, "data", weight.data)
            for dtype in dtypes:
                weight.data = weight.data.to(dtype)
        yield


@contextmanager
def trained_too(
    parameters: Mapping[str, torch.Tensor], like: Mapping[str, torch.Tensor]
) -> Iterator[None]:
    """A frozen parameter gets a gradient for the while, if its namesake has one to be judged."""
    with ExitStack() as cleanup:
        for name, parameter in parameters.items():
            if name in like and like[name].requires_grad and parameter.is_floating_point():
                cleanup.callback(parameter.requires_grad_, parameter.requires_grad)
                parameter.requires_grad_()
        yield


class OpaqueKernelError(Exception):
    pass


class OnlyTorchOperations(TorchFunctionMode):
    """Stops a run in another dtype before it reaches code that may count on the usual one.

    Such a kernel may misread its memory, or use TF32 as Triton does, and be sound nevertheless.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if sys._getframe(1).f_globals.get("__name__", "").startswith("tensordiff."):
            return func(*args, **(kwargs or {}))  # a value is being recorded
        name = getattr(func, "__name__", "")
        operator = getattr(func, "_qualified_op_name", None) or getattr(func, "_name", "aten::")
        if not str(operator).startswith("aten::"):
            raise OpaqueKernelError(f"it calls the custom operator {operator}")
        if name == "data_ptr":
            raise OpaqueKernelError("it hands its tensors to a kernel outside torch")
        if name == "view" and any(isinstance(each, torch.dtype) for each in args):
            raise OpaqueKernelError("it reads the bits of its tensors")
        return func(*args, **(kwargs or {}))

"""torch's global choices of kernels, changed for the while."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

_OPERATIONS = ("matmul", "conv", "rnn")
_COARSE = ("tf32", "bf16")


@contextmanager
def without_tf32() -> Iterator[None]:
    """It is cuDNN's default, and is as coarse as float16."""
    with ExitStack() as cleanup:
        if hasattr(torch.backends, "fp32_precision"):
            for backend in ("mkldnn", "cuda") if torch.cuda.is_available() else ("mkldnn",):
                _ask_for_ieee(backend, cleanup)
        else:
            for flags in (torch.backends.cuda.matmul, torch.backends.cudnn):
                if flags.allow_tf32:
                    cleanup.callback(setattr, flags, "allow_tf32", True)
                    setattr(flags, "allow_tf32", False)  # noqa: B010
        yield


def _ask_for_ieee(backend: str, cleanup: ExitStack) -> None:
    """A setting reads as the one above it until it is set, so only those that were are set back.

    torch's properties will not do: that of mkldnn writes to the setting above it.
    """
    read, write = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
    if not any(read(backend, operation) in _COARSE for operation in _OPERATIONS):
        return
    generic = read("generic", "all")
    write("generic", "all", "none")
    cleanup.callback(write, backend, "all", read(backend, "all"))
    write("generic", "all", generic)
    write(backend, "all", "ieee")
    for operation in _OPERATIONS:
        if (own := read(backend, operation)) in _COARSE:
            cleanup.callback(write, backend, operation, own)
            write(backend, operation, "ieee")


@contextmanager
def with_fast_paths() -> Iterator[None]:
    """torch's encoder makes no nested tensors if it sees a TorchFunctionMode, so ours is hidden."""
    original = torch.overrides.has_torch_function

    def has_torch_function(values: Iterable[Any]) -> bool:
        plain = torch.Tensor, torch.nn.Parameter, type(None)
        others = [value for value in values if type(value) not in plain]
        return bool(others and original(others))

    setattr(torch.overrides, "has_torch_function", has_torch_function)  # noqa: B010
    try:
        yield
    finally:
        setattr(torch.overrides, "has_torch_function", original)  # noqa: B010

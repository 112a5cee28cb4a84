"""The kinds of value at the ends of a call's nests."""

from __future__ import annotations

import sys
from enum import Enum
from typing import Any

import numpy as np

from tensordiff._conventions.torch_objects import CACHE_CLASS


def is_array(value: Any) -> bool:
    jax = sys.modules.get("jax")
    if jax and isinstance(value, jax.Array):
        return True
    has_values = hasattr(value, "__array__") or hasattr(value, "__dlpack__")
    return has_values and not isinstance(value, type)


def is_plain(value: Any) -> bool:
    return isinstance(value, bool | int | float | complex | str | bytes | Enum | range | slice)


def as_written(value: Any) -> Any:
    if isinstance(value, Enum) and not isinstance(value, int | str):
        return value.name
    return repr(value) if isinstance(value, range | slice) else value


def is_cache(value: Any) -> bool:
    return any(kind.__name__.endswith(CACHE_CLASS) for kind in type(value).__mro__)


def is_dtype_or_device(value: Any) -> bool:
    """Two sound runs may differ in these."""
    torch = sys.modules.get("torch")
    return isinstance(value, (np.dtype, *((torch.dtype, torch.device) if torch else ())))

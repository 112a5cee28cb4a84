"""The tensors of a ggml graph, as they lie in memory."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Iterable, Sequence

import ml_dtypes
import numpy as np

from tensordiff._tensor.dtypes import Array

from .precision import coarsest, of_bits

DTYPES = {
    "f64": np.dtype(np.float64),
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
}
_FLOATS = {"f16": "float16", "bf16": "bfloat16", "f8": "float8"}
_BLOCKS = re.compile(r"(?:[it]?q|[a-z]+fp)(\d)")  # q4_K, iq2_xs, tq1_0, mxfp4


class Node(ctypes.Structure):
    """`struct ggml_tensor`, up to its name. ggml has no getters for strides or sources."""


Node._fields_ = [
    ("type", ctypes.c_int),
    ("buffer", ctypes.c_void_p),
    ("ne", ctypes.c_int64 * 4),
    ("nb", ctypes.c_size_t * 4),
    ("op", ctypes.c_int),
    ("op_params", ctypes.c_int32 * 16),
    ("flags", ctypes.c_int32),
    ("src", ctypes.POINTER(Node) * 10),
    ("view_src", ctypes.POINTER(Node)),
    ("view_offs", ctypes.c_size_t),
    ("data", ctypes.c_void_p),
    ("name", ctypes.c_char * 64),
]


def precision_of(types: Iterable[str]) -> str | None:
    """The coarsest arithmetic among these ggml types; None for float32 and plain integers."""
    return coarsest(
        of_bits(int(found[1]))
        if (found := _BLOCKS.match(name))
        else _FLOATS.get(name.split("_")[0])
        for name in types
    )


def logical(memory: Array, kind: str, sizes: Sequence[int], strides: Sequence[int]) -> Array:
    """In C order, without leading axes of 1. ggml lists the fastest axis first."""
    shape = list(reversed(sizes))
    view: Array = np.ndarray(shape, DTYPES[kind], memory, strides=list(reversed(strides)))
    while len(shape) > 1 and shape[0] == 1:
        del shape[0]
    return np.ascontiguousarray(view).reshape(shape)

"""The C extension: which of its loops are in use, and arrays in the form that it takes."""

from __future__ import annotations

import os
from functools import cache

import numpy as np

from tensordiff._base.compiled import extension
from tensordiff._base.records import NamedTuple
from tensordiff._tensor.dtypes import Array, DType

from .tally import Bounds

# c/types.h has the same list.
_TYPES = (
    *("bfloat16", "float16", "float32", "float64", "coded"),
    *(f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")),
)

C = extension("tensordiff._kernel._kernel")
_LOOPS: tuple[str, ...] = C.loop_names() if C else ()
AVAILABLE = ("numpy", *_LOOPS)
_wanted = os.environ.get("TENSORDIFF_KERNEL")
IN_USE = _wanted if _wanted in AVAILABLE else AVAILABLE[-1]


class Values(NamedTuple):
    """A flat run of elements as they are stored."""

    element_type: DType
    stored: Array

    def decoded(self) -> Array:
        return self.element_type.decode(self.stored)


@cache
def _decoding(element_type: DType) -> tuple[int, Array | None] | None:
    if element_type.name in _TYPES:
        return _TYPES.index(element_type.name), None
    if element_type.numeric and element_type.storage.itemsize == 1:
        codes = np.arange(256, dtype=np.uint8).view(element_type.storage)
        values = element_type.decode(codes)
        in_singles = values.astype(np.float32).view(np.float64)
        return _TYPES.index("coded"), np.concatenate([values.astype(np.float64), in_singles])
    return None


def one(values: Values) -> tuple[int, object] | None:
    """The first arguments of a C function of one array; None where NumPy has to do the work."""
    decoding = _decoding(values.element_type)
    if IN_USE == "numpy" or decoding is None:
        return None
    return _LOOPS.index(IN_USE), (np.ascontiguousarray(values.stored), *decoding)


def pair(expected: Values, actual: Values, bounds: Bounds) -> tuple[int, object] | None:
    """The same for a C function of two arrays."""
    first, second = _decoding(expected.element_type), _decoding(actual.element_type)
    if IN_USE == "numpy" or first is None or second is None:
        return None
    e, a = np.ascontiguousarray(expected.stored), np.ascontiguousarray(actual.stored)
    return _LOOPS.index(IN_USE), ((e, *first), (a, *second), *bounds)

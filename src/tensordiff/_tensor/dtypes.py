"""Element types, and how their stored form becomes numbers."""

from __future__ import annotations

from functools import cache
from typing import Any, Literal

import numpy as np

from tensordiff._base import limits
from tensordiff._base.errors import FormatError
from tensordiff._base.records import NamedTuple

from .codes import code_table

Array = np.ndarray[Any, Any]
Kind = Literal["float", "complex", "int", "bool", "other"]


class DType(NamedTuple):
    """An element type. Those NumPy lacks are stored as unsigned codes, one per element."""

    name: str
    kind: Kind
    storage: np.dtype[Any]
    bits: int
    eps: float = 0.0

    def __hash__(self) -> int:
        return hash(self.name)  # quicker than by all fields, and types are often looked up

    @property
    def numeric(self) -> bool:
        return self.kind != "other"

    @property
    def inexact(self) -> bool:
        return self.kind in ("float", "complex")

    def decode(self, stored: Array) -> Array:
        """The exact values, in a type that NumPy can compute with."""
        if self.name not in _CODED:
            return stored
        if self.name == "bfloat16":
            return np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
        if self.name == "complex32":
            halves = np.ascontiguousarray(stored).view(np.float16)
            return halves.astype(np.float32).view(np.complex64).reshape(stored.shape)
        return code_table(self.name).take(stored)

    def typed(self, stored: Array) -> Array:
        """The array as users know it: with its ml_dtypes type where NumPy has none."""
        if self.name not in _CODED or self.name == "complex32":
            return self.decode(stored)
        import ml_dtypes

        return stored.view(getattr(ml_dtypes, self.name))


def _coded(name: str, kind: Kind, bits: int, mantissa: int | None = None) -> DType:
    storage = np.dtype(f"u{max(bits // 8, 1)}")
    return DType(name, kind, storage, bits, 0.0 if mantissa is None else 2.0**-mantissa)


_CODED = {
    dtype.name: dtype
    for dtype in (
        _coded("bfloat16", "float", 16, 7),
        _coded("complex32", "complex", 32, 10),
        _coded("float8_e3m4", "float", 8, 4),
        _coded("float8_e4m3", "float", 8, 3),
        _coded("float8_e4m3fn", "float", 8, 3),
        _coded("float8_e4m3fnuz", "float", 8, 3),
        _coded("float8_e4m3b11fnuz", "float", 8, 3),
        _coded("float8_e5m2", "float", 8, 2),
        _coded("float8_e5m2fnuz", "float", 8, 2),
        _coded("float8_e8m0fnu", "float", 8, 0),
        _coded("float6_e2m3fn", "float", 6, 3),
        _coded("float6_e3m2fn", "float", 6, 2),
        _coded("float4_e2m1fn", "float", 4, 1),
        _coded("int4", "int", 4),
        _coded("uint4", "int", 4),
        _coded("int2", "int", 2),
        _coded("uint2", "int", 2),
    )
}
_KINDS: dict[str, Kind] = {"f": "float", "c": "complex", "i": "int", "u": "int", "b": "bool"}


@cache
def from_numpy(dtype: np.dtype[Any]) -> DType:
    """The type of an array, whatever its byte order."""
    if dtype.name in _CODED:
        return _CODED[dtype.name]
    if dtype.itemsize > limits.ITEM_BYTES:
        raise FormatError(f"one element takes {dtype.itemsize} bytes, past the limit")
    native = dtype if dtype.isnative else dtype.newbyteorder("=")
    kind = _KINDS.get(native.kind, "other")
    eps = float(np.finfo(native).eps) if kind in ("float", "complex") else 0.0
    return DType(_numpy_name(native), kind, native, native.itemsize * 8, eps)


def _numpy_name(dtype: np.dtype[Any]) -> str:
    if dtype.names is not None:
        fields = (f"{name}: {_numpy_name(dtype[name])}" for name in dtype.names)
        return "{" + ", ".join(fields) + "}"
    if dtype.subdtype:
        return f"{_numpy_name(dtype.base)}{list(dtype.shape)}"
    return dtype.str[1:] if dtype.kind in "SUV" else dtype.name


@cache
def named(name: str) -> DType:
    """A numeric type by its NumPy or ml_dtypes name."""
    if name in _CODED:
        return _CODED[name]
    if name in np.sctypeDict and np.dtype(name).kind in _KINDS:
        return from_numpy(np.dtype(name))
    raise FormatError(f"unknown dtype {name!r}")


AnyType = DType | str | np.dtype[Any]


def resolve(dtype: AnyType) -> DType:
    if isinstance(dtype, DType):
        return dtype
    return named(dtype) if isinstance(dtype, str) else from_numpy(dtype)


def coarser(first: DType, second: DType) -> DType:
    """The less precise float of the two; any float before an integer."""
    return second if second.eps > first.eps else first


def encoded(values: Array, element: DType) -> Array:
    """`values` rounded to a float type (to nearest, ties to even), in its stored form."""
    with np.errstate(over="ignore", invalid="ignore"):
        if element.name != "bfloat16":
            target = element.typed(np.empty(0, element.storage)).dtype
            return values.astype(target).view(element.storage)
        single = values.astype(np.float32)
        bits = single.view(np.uint32)
        nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return np.where(np.isnan(single), 0x7FC0, nearest).astype(np.uint16)

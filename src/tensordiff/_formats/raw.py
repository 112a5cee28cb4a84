"""Headerless data, and arrays that were saved without their type."""

from __future__ import annotations

import zlib

from tensordiff._base.errors import FormatError
from tensordiff._tensor import dtypes
from tensordiff._tensor.source import Source
from tensordiff._tensor.tensor import StoredTensor, Tensor, value_chunks
from tensordiff._tensor.views import Mapped

BYTES = "bytes"


class RawTensor(StoredTensor):
    """A whole file as one flat array."""

    encoding = "raw"

    def __init__(self, source: Source, dtype: str = BYTES) -> None:
        element = dtypes.named("uint8" if dtype == BYTES else dtype)
        count, spare = divmod(source.size * 8, element.bits)
        if spare:
            raise FormatError(f"{source.size:,} bytes are not a whole number of {dtype} values")
        super().__init__(source, 0, (count,), element)

    def crc32(self) -> int:
        checksum = 0
        for octets in value_chunks(RawTensor(self._source)):
            checksum = zlib.crc32(octets.data, checksum)
        return checksum


def is_untyped(tensor: Tensor) -> bool:
    return tensor.dtype.startswith("V")


def with_type(tensor: Tensor, dtype: str) -> Tensor:
    """An untyped array, such as the V2 that NumPy makes of bfloat16, as the named type."""
    element = dtypes.named(dtype)
    if element.storage.itemsize != tensor.element_type.storage.itemsize:
        raise FormatError(f"its {tensor.dtype} elements are not the size of {dtype}")
    return Mapped(_Reinterpret(element), tensor, element=element)


class _Reinterpret:
    def __init__(self, element: dtypes.DType) -> None:
        self._storage = element.storage

    def __call__(self, stored: dtypes.Array) -> dtypes.Array:
        return stored.view(self._storage)

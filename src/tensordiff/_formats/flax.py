"""The msgpack files of Flax. They are walked here, since the library loads arrays whole."""

from __future__ import annotations

import struct
from typing import Any, BinaryIO

from tensordiff._base import limits
from tensordiff._base.errors import FormatError
from tensordiff._tensor import views
from tensordiff._tensor.source import Source
from tensordiff._tensor.tensor import StoredTensor

from .interface import Contents

_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = dict(zip(range(0xCA, 0xD4), "fdBHIQbhiq", strict=True))
# By first byte: what follows, and how its length is stored.
_SIZED = {
    **{0xC4 + n: ("bytes", code) for n, code in enumerate("BHI")},
    **{0xC7 + n: ("extension", code) for n, code in enumerate("BHI")},
    **{0xD9 + n: ("text", code) for n, code in enumerate("BHI")},
    **{0xDC + n: ("list", code) for n, code in enumerate("HI")},
    **{0xDE + n: ("map", code) for n, code in enumerate("HI")},
}
_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3


class _Walk:
    def __init__(self, source: Source, file: BinaryIO) -> None:
        self._source, self._file, self._values = source, file, 0

    def _bytes(self, count: int) -> bytes:
        self._source.check_range(self._file.tell(), count)
        if count > limits.HEADER_BYTES:
            raise FormatError(f"a value of {count:,} bytes, past the limit")
        return self._file.read(count)

    def _number(self, code: str) -> Any:
        return struct.unpack(f">{code}", self._bytes(struct.calcsize(f">{code}")))[0]

    def _head(self) -> tuple[str, Any]:
        """What comes next, with its length or its value."""
        first = self._number("B")
        if first in _SIZED:
            return _SIZED[first][0], self._number(_SIZED[first][1])
        if first in _NUMBERS or first in _CONSTANTS:
            return "value", self._number(_NUMBERS[first]) if first in _NUMBERS else _CONSTANTS[
                first
            ]
        if 0xD4 <= first <= 0xD8:
            return "extension", 1 << first - 0xD4
        for kind, start, stop in (("map", 0x80, 0x90), ("list", 0x90, 0xA0), ("text", 0xA0, 0xC0)):
            if start <= first < stop:
                return kind, first - start
        if first == 0xC1:
            raise FormatError("it is not msgpack")
        return "value", first if first < 0x80 else first - 256

    def value(self, depth: int = 0) -> Any:
        self._values += 1
        if depth > limits.NESTING or self._values > limits.ENTRIES:
            raise FormatError("it is nested too deeply or has too many values, past the limit")
        kind, size = self._head()
        if kind in ("text", "bytes"):
            return self._bytes(size).decode() if kind == "text" else self._bytes(size)
        if kind == "list":
            return [self.value(depth + 1) for _ in range(size)]
        if kind == "map":
            found = {self.value(depth + 1): self.value(depth + 1) for _ in range(size)}
            if len(found) < size:
                raise FormatError("it has a key twice")
            return _unchunked(found) if "__msgpack_chunked_array__" in found else found
        return self._extension(size, depth) if kind == "extension" else size

    def _extension(self, size: int, depth: int) -> Any:
        code = self._number("b")
        end = self._file.tell() + size
        if code == _COMPLEX:
            return complex(*self.value(depth + 1))
        if code not in (_ARRAY, _SCALAR) or self._head() != ("list", 3):
            raise FormatError(f"it has an extension of type {code}, which is not Flax's")
        shape, dtype, (kind, length) = self.value(depth + 1), self.value(depth + 1), self._head()
        tensor = StoredTensor(self._source, self._file.tell(), shape, dtype)
        if (kind, length) != ("bytes", tensor.nbytes) or self._file.tell() + length != end:
            raise FormatError("an array's bytes do not fit its shape")
        self._file.seek(end)
        return tensor


def _unchunked(parts: dict[str, Any]) -> Any:
    flat, shape = (
        views.concatenate(list(parts["chunks"].values()), 0),
        list(parts["shape"].values()),
    )
    whole = views.reshape(flat, shape)
    if whole.size != flat.size:
        raise FormatError("an array's chunks do not fit its shape")
    return whole


def read(source: Source) -> Contents:
    with source.open() as file:
        root = _Walk(source, file).value()
        if file.tell() != source.size or not isinstance(root, dict | list | StoredTensor):
            raise FormatError("it is not one tree in msgpack")
    return Contents(root, name="" if source.name.endswith("flax_model.msgpack") else None)

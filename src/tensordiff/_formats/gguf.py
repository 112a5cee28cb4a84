"""GGUF files. The `gguf` package knows the types and dequantizes them.

The header is parsed here, since that package's reader needs a local file to map.
"""

from __future__ import annotations

import math
import posixpath
import re
import struct
from collections.abc import Iterable
from typing import Any, BinaryIO

from tensordiff._base.errors import FormatError, require
from tensordiff._model.dump import Fault
from tensordiff._tensor.source import Source
from tensordiff._tensor.tensor import StoredTensor, Tensor

from .built_in import GGUF_MAGIC
from .gguf_blocks import Quantized
from .interface import Contents

_SCALAR_CODES = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_PLAIN_TYPES = {"BF16": "bfloat16"} | {
    f"{letter}{bits}": f"{kind}{bits}"
    for letter, kind in (("F", "float"), ("I", "int"))
    for bits in (8, 16, 32, 64)
}
_OF_THE_SPLIT = ("split.no", "split.count", "split.tensors.count")  # no part of the model
_SPLIT_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
_HEADER_BYTES = 100_000_000
_NESTING = 8
_IMPORTANCES = "quantize.imatrix."  # llama-quantize adds these fields when it has such a matrix


class _Header:
    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._size, self.position, self.order = file, size, 0, "<"

    def take(self, length: int) -> bytes:
        self.position += length
        if self.position > self._size:
            raise FormatError(
                "cut short or damaged inside its header (an unfinished download or copy?)"
            )
        if self.position > _HEADER_BYTES:
            raise FormatError(f"its header is past the limit of {_HEADER_BYTES:,} bytes")
        return self._file.read(length)

    def numbers(self, code: str, count: int) -> list[Any]:
        data = self.take(count * struct.calcsize(f"<{code}"))
        return list(struct.unpack(f"{self.order}{count}{code}", data))

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def text(self) -> str:
        length = int.from_bytes(self.take(8), "little" if self.order == "<" else "big")
        return self.take(length).decode(errors="surrogateescape")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in _SCALAR_CODES:
            return self.number(_SCALAR_CODES[kind])
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY or depth > _NESTING:
            raise FormatError("its metadata has a value of an unknown type, or nested too deeply")
        kind, count = self.number("I"), self.number("Q")
        if kind in _SCALAR_CODES:
            return self.numbers(_SCALAR_CODES[kind], count)
        if kind == _STRING:  # a vocabulary has very many
            return [self.text() for _ in range(count)]
        return [self.value(kind, depth + 1) for _ in range(count)]


def _tensor(
    source: Source,
    offset: int,
    shape: list[int],
    code: int,
    big_endian: bool,
    has_importances: bool,
) -> Tensor | Fault:
    gguf = require("gguf", "gguf")
    if code not in gguf.GGML_QUANT_SIZES:
        return Fault(f"its tensor type {code} is unknown; a newer gguf package may know it")
    kind = gguf.GGMLQuantizationType(code)
    if kind.name in _PLAIN_TYPES:
        return StoredTensor(source, offset, shape, _PLAIN_TYPES[kind.name], big_endian=big_endian)
    length, size = gguf.GGML_QUANT_SIZES[kind]
    if big_endian or not shape or shape[-1] % length:
        return Fault(f"a {kind.name} tensor is big-endian, or its rows are not whole blocks")
    blocks = StoredTensor(source, offset, [math.prod(shape) // length * size], "uint8")
    return Quantized(blocks, shape, kind, has_importances)


def _read_file(source: Source, earlier_keys: Iterable[str]) -> list[tuple[str, Any]]:
    """Of a file in parts, only the first has the model's fields."""
    with source.open() as file:
        header = _Header(file, source.size)
        if header.take(4) != GGUF_MAGIC:
            raise FormatError("not a GGUF file")
        version = header.take(4)
        header.order = "<" if version[0] else ">"
        if version.strip(b"\0") not in (b"\2", b"\3"):
            raise FormatError("its GGUF version is neither 2 nor 3")
        tensor_count, value_count = header.numbers("Q", 2)
        values = [(header.text(), header.value(header.number("I"))) for _ in range(value_count)]
        described = [
            (
                header.text(),
                header.numbers("Q", header.number("I")),
                header.number("I"),
                header.number("Q"),
            )
            for _ in range(tensor_count)
        ]
    alignment = dict(values).get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1:
        raise FormatError("its alignment is not valid")
    start = -(-header.position // alignment) * alignment
    has_importances = any(key.startswith(_IMPORTANCES) for key in (*earlier_keys, *dict(values)))
    return values + [
        (
            name,
            _tensor(source, start + offset, dims[::-1], code, header.order == ">", has_importances),
        )
        for name, dims, code, offset in described
    ]


def read(source: Source) -> Contents:
    split = _SPLIT_NAME.fullmatch(posixpath.basename(source.name))
    numbers = range(1, int(split[3]) + 1) if split else ()
    parts = [f"{split[1]}-{number:05d}-of-{split[3]}{split[4]}" for number in numbers if split]
    root: dict[str, Any] = {}
    for part in map(source.sibling, parts) if parts else [source]:
        try:
            entries = _read_file(part, root)
        except FormatError as error:
            raise FormatError(
                f"its part {posixpath.basename(part.name)}: {error}" if parts else str(error)
            ) from None
        for key, value in entries:
            if key == "split.count" and value > 1 and value != len(parts):
                raise FormatError(
                    f"one of {value} parts, which must be named NAME-00001-of-{value:05d}.gguf"
                )
            if key in root:
                raise FormatError(f"it holds {key} twice")
            if key not in _OF_THE_SPLIT:
                root[key] = value
    return Contents(root, claims=parts, name=split[1] if split else None)

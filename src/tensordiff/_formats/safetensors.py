"""safetensors files."""

from __future__ import annotations

import sys
from operator import itemgetter
from typing import Any

from tensordiff._base.errors import FormatError
from tensordiff._base.records import NamedTuple
from tensordiff._model.dump import Fault
from tensordiff._tensor.source import Source
from tensordiff._tensor.tensor import StoredTensor

from .interface import Contents, parse_json, read_header, without_repeats

_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F6_E2M3": "float6_e2m3fn",
    "F6_E3M2": "float6_e3m2fn",
    "F4": "float4_e2m1fn",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


class _Entry(NamedTuple):
    """A tensor's part of the header, in less than half the memory of its JSON objects."""

    dtype: str
    shape: tuple[Any, ...]
    first: int
    last: int


def _object_of(pairs: list[tuple[str, Any]]) -> _Entry | dict[str, Any]:
    fields = without_repeats(pairs)
    dtype, shape, offsets = fields.get("dtype"), fields.get("shape"), fields.get("data_offsets")
    if type(dtype) is str and type(shape) is type(offsets) is list and len(offsets) == 2:
        if type(offsets[0]) is type(offsets[1]) is int:
            return _Entry(sys.intern(dtype), tuple(shape), *offsets)
    return fields


def read(source: Source) -> Contents:
    length = int.from_bytes(source.read(0, 8), "little")
    header = parse_json(read_header(source, 8, length), _object_of)
    if not isinstance(header, dict):
        raise FormatError("its header is not a JSON object")
    metadata = header.pop("__metadata__", None) or {}
    start = 8 + length
    tensors = {name: _tensor(source, start, name, entry) for name, entry in header.items()}
    end = 0
    for _, _, first, last in sorted(header.values(), key=itemgetter(2, 3)):
        if first != end:
            raise FormatError(f"its tensors overlap or leave a gap at byte {start + end:,}")
        end = last
    if start + end != source.size:
        raise FormatError(f"{source.size - start - end:,} bytes follow its last tensor")
    texts = {key: str(text) for key, text in metadata.items()}
    return Contents(tensors, metadata=texts, arbitrary_order=True)


def _tensor(source: Source, start: int, name: str, entry: Any) -> StoredTensor | Fault:
    if type(entry) is not _Entry:
        raise FormatError(f"the header entry of {name} is not valid")
    dtype, shape, first, last = entry
    if dtype not in _DTYPES:
        return Fault(f"{name} has the unknown dtype {dtype!r}")
    tensor = StoredTensor(source, start + first, shape, _DTYPES[dtype])
    if tensor.size * tensor.element_type.bits != 8 * (last - first):
        raise FormatError(f"{name} has {last - first:,} bytes, which its shape does not fit")
    return tensor

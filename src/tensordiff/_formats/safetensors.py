"""safetensors files."""

from __future__ import annotations

from typing import Any

from tensordiff._base.errors import FormatError
from tensordiff._model.dump import Fault
from tensordiff._tensor.source import Source
from tensordiff._tensor.tensor import StoredTensor

from .interface import Contents, parse_json, read_header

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


def read(source: Source) -> Contents:
    length = int.from_bytes(source.read(0, 8), "little")
    header = parse_json(read_header(source, 8, length))
    if not isinstance(header, dict):
        raise FormatError("its header is not a JSON object")
    metadata = header.pop("__metadata__", None) or {}
    start = 8 + length
    tensors = {name: _tensor(source, start, name, fields) for name, fields in header.items()}
    end = 0
    for first, last in sorted(fields["data_offsets"] for fields in header.values()):
        if first != end:
            raise FormatError(f"its tensors overlap or leave a gap at byte {start + end:,}")
        end = last
    if start + end != source.size:
        raise FormatError(f"{source.size - start - end:,} bytes follow its last tensor")
    texts = {key: str(text) for key, text in metadata.items()}
    return Contents(tensors, metadata=texts, arbitrary_order=True)


def _tensor(source: Source, start: int, name: str, fields: Any) -> StoredTensor | Fault:
    try:
        dtype, shape, (first, last) = fields["dtype"], fields["shape"], fields["data_offsets"]
        is_valid = type(dtype) is str and type(shape) is list and type(first) is type(last) is int
    except (KeyError, TypeError, ValueError):
        is_valid = False
    if not is_valid:
        raise FormatError(f"the header entry of {name} is not valid")
    if dtype not in _DTYPES:
        return Fault(f"{name} has the unknown dtype {dtype!r}")
    tensor = StoredTensor(source, start + first, shape, _DTYPES[dtype])
    if tensor.size * tensor.element_type.bits != 8 * (last - first):
        raise FormatError(f"{name} has {last - first:,} bytes, which its shape does not fit")
    return tensor

"""OneFlow variable folders: `out` holds the data and `meta` describes it."""

from __future__ import annotations

import re

from tensordiff._base.errors import FormatError
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._tensor.source import Source
from tensordiff._tensor.tensor import StoredTensor

from .interface import Contents, read_header
from .raw import RawTensor

_TYPES = {"Float": "float32", "Double": "float64", "Char": "int8"}


def read(source: Source) -> Contents:
    try:
        meta = source.sibling("meta")
    except FormatError:
        if not source.size:
            raise
        return Contents(
            RawTensor(source),
            name="",
            _notices=[Notice(Code.NOTE, "it has no meta, so it is read as bytes")],
        )
    text = read_header(meta, 0, meta.size).decode(errors="replace")
    kind = re.search(r"data_type\s*:\s*k(\w+)", text)
    if not kind or "shape" not in text:
        raise FormatError("its meta file gives no shape or no data_type")
    shape = [int(extent) for extent in re.findall(r"\bdim\s*:\s*(-?\d{1,20})", text)]
    tensor = StoredTensor(source, 0, shape, _TYPES.get(kind[1], kind[1].lower()))
    if tensor.nbytes != source.size:
        raise FormatError(f"{source.size:,} bytes do not fit {tensor.dtype} {shape} from its meta")
    return Contents(tensor, claims=["meta"], name="")

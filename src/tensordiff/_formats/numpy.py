"""`.npy` files and `.npz` archives."""

from __future__ import annotations

import ast
import re
from functools import lru_cache
from typing import Any

import numpy as np

from tensordiff._base.errors import FormatError
from tensordiff._model.dump import Fault
from tensordiff._storage import archive
from tensordiff._tensor import dtypes, views
from tensordiff._tensor.boxes import Shape
from tensordiff._tensor.source import Source, Window
from tensordiff._tensor.tensor import StoredTensor, checked_shape

from .built_in import NPY_MAGIC
from .interface import Contents
from .raw import RawTensor

_HEADER_BYTES = 1 << 20  # far below the general limit, since Python's parser reads it
_USUAL_HEADER_BYTES = 128


@lru_cache(maxsize=1024)
def _parse_header(text: bytes, version: int) -> tuple[np.dtype[Any], bool, Shape]:
    literal = text.decode("utf-8" if version >= 3 else "latin-1")
    literal = re.sub(r"(?<=\d)L(?=\s*[,)])", "", literal)  # Python 2 wrote (2L,)
    try:
        header = ast.literal_eval(literal.strip())
        # float8_e5m2 is saved under a name that NumPy itself cannot read back.
        description: Any = {"<f1": "V1", "|O8": "O", "|O4": "O"}.get(str(header["descr"]))
        dtype = np.lib.format.descr_to_dtype(description or header["descr"])
        return dtype, bool(header["fortran_order"]), checked_shape(header["shape"])
    except (SyntaxError, ValueError, TypeError, KeyError, MemoryError, RecursionError):
        raise FormatError("its .npy header is not valid") from None


def _read_array(source: Source, memory: archive.MemoryBudget) -> Any:
    head = source.read(0, max(12, min(source.size, _USUAL_HEADER_BYTES)))
    if not head.startswith(NPY_MAGIC):
        raise FormatError("not a .npy file; give headerless data with --raw, or --exclude it")
    start = 10 if head[6] == 1 else 12
    end = start + int.from_bytes(head[8:start], "little")
    if end > _HEADER_BYTES:
        raise FormatError(f"a header of {end:,} bytes, past the limit of {_HEADER_BYTES:,}")
    text = head[start:end] if end <= len(head) else source.read(start, end - start)
    dtype, fortran, shape = _parse_header(text, head[6])
    if dtype.hasobject:
        from .pickles.reading import read_pickles

        memory.spend(source)
        return read_pickles(Window(source, end, source.size - end)).root
    tensor = _stored(source, end, shape[::-1] if fortran else shape, dtype)
    if extra := source.size - end - tensor.nbytes:
        raise FormatError(f"{extra:,} bytes follow its array (several arrays saved to one file?)")
    return views.reverse_axes(tensor) if fortran else tensor


def _stored(source: Source, offset: int, shape: Shape, dtype: np.dtype[Any]) -> Any:
    if dtype.subdtype or (not dtype.itemsize and 0 not in shape):
        raise FormatError(f"its dtype {dtype} cannot be an array's")
    element = dtypes.from_numpy(dtype)
    if dtype.names is None or dtype.isnative:
        return StoredTensor(source, offset, shape, element, big_endian=not dtype.isnative)
    # Fields can each have their own byte order, so the cast does the swapping.
    foreign = StoredTensor(source, offset, shape, element._replace(storage=dtype))
    return views.Mapped(_to_native, foreign, element=element)


def _to_native(records: dtypes.Array) -> dtypes.Array:
    return records.astype(records.dtype.newbyteorder("="))


def read_npy(source: Source) -> Contents:
    return Contents(_read_array(source, archive.MemoryBudget()), ordered=True)


def read_npz(source: Source) -> Contents:
    members = archive.members(source)
    if members and not any(name.endswith(".npy") for name in members):
        raise FormatError("a zip archive that holds no .npy file")
    arrays: dict[str, Any] = {}
    memory = archive.MemoryBudget()
    for name, member in members.items():
        key = name.removesuffix(".npy")
        if key == name:  # np.load gives such a member as bytes too
            arrays[f"{name}#" if f"{name}.npy" in members else name] = RawTensor(member)
            continue
        try:
            arrays[key] = _read_array(member, memory)
        except FormatError as error:
            arrays[key] = Fault(f"member {name}: {error}")
    return Contents(arrays, ordered=True)


def is_npz(source: Source, head: bytes) -> bool:
    return archive.holds(source, head, (".npy",))

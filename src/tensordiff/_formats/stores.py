"""Zarr stores and Orbax checkpoints, through tensorstore."""

from __future__ import annotations

import json
import math
import os
import posixpath
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from tensordiff._base.errors import ForeignFormatError, FormatError, TensorDiffError, require
from tensordiff._model.dump import Fault
from tensordiff._storage.local import FileSource
from tensordiff._tensor import dtypes
from tensordiff._tensor.boxes import Box, Shape
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.views import BoxedTensor

from .built_in import ORBAX_ABOUT, ORBAX_TREE
from .interface import Contents, Folder, parse_json, read_header

_CHUNK_BYTES = 4 << 30
# A store's own files. Any other in its folder is read, or compared as a side file.
_CHUNK = re.compile(r"(c|\d+)([./]\d+)*")
_OF_ORBAX = re.compile(
    r"_[A-Z_]*METADATA|_sharding|_strings\.json|manifest\.ocdbt|d|ocdbt\.process_\w+"
    r"|array_metadatas|commit_success\.txt|checkpoint|descriptor"
)
_EMPTY: dict[str, Any] = {"None": None, "Dict": {}, "List": [], "Tuple": [], "NamedTuple": []}


@lru_cache(maxsize=4)
def _opened(spec: str, cache_bytes: int, stamp: bytes) -> Any:
    """A chunk may be a whole array. The cache keeps it from being decoded for each slice."""
    tensorstore = require("tensorstore", "zarr")
    context = {"cache_pool": {"total_bytes_limit": cache_bytes}}
    settings = {**json.loads(spec), "recheck_cached_data": "open", "context": context}
    return tensorstore.open(settings, read=True, write=False, open=True).result()


class _Stored(BoxedTensor):
    seek_cost = 1 << 20

    def __init__(self, spec: dict[str, Any]) -> None:
        self._spec, self._stamp = json.dumps(spec), os.urandom(8)
        store = _opened(self._spec, 0, self._stamp)
        super().__init__(store.shape, dtypes.from_numpy(store.dtype.numpy_dtype))
        chunk = store.chunk_layout.read_chunk.shape or ()
        self._chunk_bytes = math.prod(chunk) * self.element_type.storage.itemsize
        if self._chunk_bytes > _CHUNK_BYTES:
            raise FormatError("one chunk of it inflates past the limit")

    def read_box(self, first: Shape, extents: Shape) -> Array:
        try:
            store = _opened(self._spec, 2 * self._chunk_bytes + (1 << 24), self._stamp)
            values = np.asarray(store[Box(first, extents).slices].read().result())
        except ValueError as error:
            raise FormatError(_cause(error)) from None
        return values.view(self.element_type.storage)


def _cause(error: Exception) -> str:
    return f"tensorstore cannot read it: {str(error).partition(' [')[0][:200]}"


def _array(spec: dict[str, Any]) -> Any:
    try:
        return _Stored(spec)
    except (ValueError, TypeError, FormatError) as error:
        return Fault(_cause(error))


def _json(folder: Folder, name: str) -> Any:
    return parse_json(read_header(folder.files[name], 0, folder.files[name].size))


def _place(folder: Folder, name: str) -> str:
    """The folder on this disk that holds the file."""
    source = folder.files[name]
    if not isinstance(source, FileSource):
        raise FormatError("only a local folder is read")
    return os.path.join(os.path.abspath(os.path.dirname(source.name)), "")


def _read_zarr(folder: Folder) -> Contents:
    root, claims = {}, []
    arrays: set[str] = set()
    for name in folder.files:
        path, file = posixpath.split(name)
        if file not in (".zarray", ".zgroup", ".zattrs", "zarr.json"):
            continue
        about = _json(folder, name)
        claims.append(name)
        if file == ".zarray" or about.get("node_type") == "array":
            kvstore = {"driver": "file", "path": _place(folder, name)}
            spec = {"driver": "zarr" if file == ".zarray" else "zarr3", "kvstore": kvstore}
            root[path] = _array(spec)
            arrays.add(path)
        attributes = about if file == ".zattrs" else about.get("attributes", {})
        root |= {f"{path}@{key}": value for key, value in attributes.items()}
    for name in folder.files:
        parts = name.split("/")
        cuts = (("/".join(parts[:n]), "/".join(parts[n:])) for n in range(len(parts)))
        if name.endswith(".zmetadata") or any(a in arrays and _CHUNK.fullmatch(c) for a, c in cuts):
            claims.append(name)
    return Contents(root[""] if list(root) == [""] else root, claims=claims)


def _read_orbax(folder: Folder) -> Contents:
    inner = "" if ORBAX_TREE in folder.files else "default/"
    if inner + ORBAX_TREE not in folder.files:
        if ORBAX_ABOUT in folder.files and any(
            name.endswith(f"/{ORBAX_TREE}") for name in folder.files
        ):
            return Contents(
                {}, claims=[ORBAX_ABOUT, "commit_success.txt"]
            )  # each item is read by itself
        raise FormatError(f"it has no {ORBAX_TREE}")
    about, place = _json(folder, inner + ORBAX_TREE), _place(folder, inner + ORBAX_TREE)
    texts = (
        _json(folder, f"{inner}_strings.json") if f"{inner}_strings.json" in folder.files else {}
    )
    root: dict[str, Any] = {}
    arrays = set()  # without OCDBT, each has a folder
    for entry in about["tree_metadata"].values():
        path = [str(part["key"]) for part in entry["key_metadata"]]
        key, name, kind = "/".join(path), ".".join(path), entry["value_metadata"]["value_type"]
        if key in root or ".." in name.split("/") or name.startswith("/"):
            raise FormatError(f"its key {key} is there twice, or leads outside the folder")
        if kind in _EMPTY or kind == "string":
            root[key] = texts[name] if kind == "string" else _EMPTY[kind]
            continue
        arrays.add(name.partition("/")[0])
        kvstore: dict[str, Any] = {"driver": "file", "path": place + name}
        if about.get("use_ocdbt", f"{inner}manifest.ocdbt" in folder.files):
            kvstore = {"driver": "ocdbt", "base": {"driver": "file", "path": place}, "path": name}
        spec: dict[str, Any] = {
            "driver": "zarr3" if about.get("use_zarr3") else "zarr",
            "kvstore": kvstore,
        }
        # Where every chunk was stored, a lost one must not read as zeros.
        spec["fill_missing_data_reads"] = not about.get("store_array_data_equal_to_fill_value")
        root[key] = _array(spec)
    tops = {name: name.removeprefix(inner).partition("/")[0] for name in folder.files}
    claims = [name for name, top in tops.items() if top in arrays or _OF_ORBAX.fullmatch(top)]
    return Contents(root, claims=claims, arbitrary_order=True)


def _or_foreign(kind: str, read: Callable[[Folder], Contents], folder: Folder) -> Contents:
    """What cannot be read still passes against the same bytes."""
    try:
        require("tensorstore", "zarr")
        return read(folder)
    except (TensorDiffError, LookupError, TypeError, AttributeError) as error:
        raise ForeignFormatError(f"{kind} ({error})") from None


def read_orbax(folder: Folder) -> Contents:
    return _or_foreign("an Orbax checkpoint", _read_orbax, folder)


def read_zarr(folder: Folder) -> Contents:
    return _or_foreign("a Zarr store", _read_zarr, folder)

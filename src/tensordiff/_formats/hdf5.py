"""HDF5 files, such as Keras weights, through h5py."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any

import numpy as np

from tensordiff._base import limits
from tensordiff._base.errors import FormatError, cause_of, require
from tensordiff._model.dump import Fault
from tensordiff._tensor.boxes import Box, Shape
from tensordiff._tensor.source import Source
from tensordiff._tensor.tensor import StoredTensor, Tensor
from tensordiff._tensor.views import BoxedTensor

from .interface import Contents
from .raw import with_type

_NESTING = 100
_CHUNK_BYTES = 1 << 30
_WHOLE_BYTES = 64 << 20


@cache
def _register_filters() -> None:
    with suppress(ImportError):
        importlib.import_module("hdf5plugin")


@contextmanager
def _opened(source: Source) -> Iterator[Any]:
    h5py = require("h5py", "hdf5")
    _register_filters()
    try:
        with source.open() as file, h5py.File(file, "r") as root:
            yield root
    except (OSError, RuntimeError, KeyError, ValueError, TypeError) as error:
        raise FormatError(
            f"HDF5 data that is cut short, damaged or needs hdf5plugin: {error}"
        ) from None


class _Sliced(BoxedTensor):
    """A dataset that is chunked, compressed or of variable length."""

    seek_cost = 1 << 20

    def __init__(
        self, source: Source, path: str, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> None:
        super().__init__(shape, dtype)
        self._source, self._path, self._native = source, path, dtype.newbyteorder("=")

    def read_box(self, first: Shape, extents: Shape) -> np.ndarray[Any, Any]:
        try:
            with _opened(self._source) as root:
                dataset = root[self._path]
                if self._native.hasobject:
                    dataset = dataset.asstr(errors="surrogateescape")
                return np.asarray(dataset[Box(first, extents).slices], self._native)
        except FormatError as error:
            raise FormatError(f"{self._source.name}: {error}") from None


class _Walk:
    def __init__(self, source: Source, root: Any) -> None:
        self._source, self._root, self._h5py = source, root, require("h5py", "hdf5")
        # A group that is linked twice is the same dict twice; the caller bounds cycles and sharing.
        self._groups: dict[Any, dict[str, Any]] = {}
        # A dataset that was never written takes no room in the file, whatever size it claims.
        self._room_in_memory = limits.INFLATION * source.size

    def group(self, group: Any, depth: int = 0) -> dict[str, Any]:
        if group.id in self._groups:
            return self._groups[group.id]
        if depth > _NESTING:
            raise FormatError(f"it is nested past the limit of {_NESTING} levels")
        found = self._groups[group.id] = self._attributes(group, "")
        entries: dict[str, Any]
        for name in group:
            link = group.get(name, getlink=True)
            if isinstance(link, self._h5py.ExternalLink):
                entries = {name: Fault(f"{name} links to another file, which is not followed")}
            elif isinstance(link, self._h5py.SoftLink):
                entries = {name: f"link to {link.path}"}  # its target is compared under its own key
            elif isinstance(child := group[name], self._h5py.Group):
                entries = {name: self.group(child, depth + 1)}
            elif isinstance(child, self._h5py.Dataset):
                entries = {
                    name: _or_fault(partial(self._dataset, child)),
                    **self._attributes(child, name),
                }
            else:
                entries = {name: f"datatype {child.dtype}"}
            if clashes := entries.keys() & found.keys():
                raise FormatError(f"{clashes.pop()} names both an attribute and a member")
            found.update(entries)
        return found

    def _attributes(self, node: Any, owner: str) -> dict[str, Any]:
        def read(name: str) -> Any:
            return self._plain(node.attrs[name])

        return {f"{owner}@{name}": _or_fault(partial(read, name)) for name in node.attrs}

    def _plain(self, value: Any) -> Any:
        """References as the paths that they lead to, wherever in the value they lie."""
        if isinstance(value, self._h5py.Empty):
            return None
        if isinstance(value, self._h5py.Reference):
            target = self._root[value] if value else None
            if target is not None and isinstance(value, self._h5py.RegionReference):
                region = self._h5py.h5r.get_region(value, self._root.id)
                return f"reference to {target.name}, region {region.encode().hex()}"
            return None if target is None else f"reference to {target.name}"
        if isinstance(value, np.ndarray | np.void) and value.dtype.hasobject:
            return self._plain(value.tolist())
        return [self._plain(part) for part in value] if isinstance(value, list | tuple) else value

    def _dataset(self, dataset: Any) -> Any:
        dtype, shape = dataset.dtype, dataset.shape
        if shape is None:
            return None
        if dataset.external or (dataset.is_virtual and not self._is_all_here(dataset)):
            return Fault(f"{dataset.name} keeps its data in other files, which are not followed")
        if math.prod(dataset.chunks or ()) * dtype.itemsize > _CHUNK_BYTES:
            return Fault(f"one chunk of {dataset.name} inflates past the limit")
        if dtype.subdtype or (dtype.hasobject and not self._h5py.check_string_dtype(dtype)):
            return self._held_whole(dataset)
        if dtype == "V2" and dataset.attrs.get("dtype") == "bfloat16":  # as Keras saves it
            return with_type(self._lazy(dataset), "bfloat16")
        return self._lazy(dataset)

    def _is_all_here(self, virtual: Any, depth: int = 0) -> bool:
        """A source that is absent would read as the fill value, without a word."""
        for source in virtual.virtual_sources():
            link = (
                self._root.get(source.dset_name, getlink=True) if source.file_name == "." else None
            )
            if not isinstance(link, self._h5py.HardLink) or depth > 8:
                return False
            target = self._root[source.dset_name]
            if target.external or (target.is_virtual and not self._is_all_here(target, depth + 1)):
                return False
        return True

    def _lazy(self, dataset: Any) -> Tensor:
        dtype, shape, offset = dataset.dtype, dataset.shape, dataset.id.get_offset()
        is_standard = dtype.kind in "fiu" and dataset.id.get_type() == self._h5py.h5t.py_create(
            dtype
        )
        if is_standard and offset is not None and dataset.id.get_storage_size() == dataset.nbytes:
            return StoredTensor(self._source, offset, shape, dtype, big_endian=not dtype.isnative)
        return _Sliced(self._source, dataset.name, shape, dtype)

    def _held_whole(self, dataset: Any) -> Any:
        """Ragged rows, references, and arrays as elements."""
        if dataset.nbytes > min(_WHOLE_BYTES, self._room_in_memory):
            return Fault(f"{dataset.name} must be read whole, and is past the limit for that")
        self._room_in_memory -= dataset.nbytes
        values, row_type = dataset[()], self._h5py.check_vlen_dtype(dataset.dtype)
        if row_type is None or row_type.hasobject or not dataset.shape:
            return self._plain(values)
        rows = values.reshape(-1).tolist()
        lengths = np.array([len(row) for row in rows], np.int64).reshape(values.shape)
        return {"lengths": lengths, "values": np.concatenate([np.empty(0, row_type), *rows])}


def _or_fault(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except (OSError, RuntimeError, KeyError, ValueError, TypeError) as error:
        return Fault(f"h5py cannot read it: {cause_of(error)}")


def read(source: Source) -> Contents:
    with _opened(source) as root:
        return Contents(_Walk(source, root).group(root))

"""HDF5 files, such as Keras weights, through h5py."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from .._core.boxes import Box, Shape
from .._core.dump import Fault
from .._core.errors import FormatError, require
from .._core.source import Source
from .._core.tensor import StoredTensor
from .._core.views import BoxedTensor
from .interface import Contents, Reader

_MAGIC = b"\x89HDF\r\n\x1a\n"
_NESTING = 100
_CHUNK_BYTES = 1 << 30
# A dataset that was never written takes no room, whatever size it claims.
_FREE_BYTES, _INFLATION = 1 << 32, 1100


@contextmanager
def _opened(source: Source) -> Iterator[Any]:
    h5py = require("h5py", "hdf5")
    try:
        with source.open() as file, h5py.File(file, "r") as root:
            yield root
    except (OSError, RuntimeError, KeyError, ValueError, TypeError) as error:
        raise FormatError(
            f"HDF5 data that is cut short, damaged or needs a plugin: {error}"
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
    def __init__(self, source: Source) -> None:
        self._source, self._h5py = source, require("h5py", "hdf5")
        # A group that is linked twice is the same dict twice; the caller bounds cycles and sharing.
        self._groups: dict[Any, dict[str, Any]] = {}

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
                entries = {name: self._dataset(child), **self._attributes(child, name)}
            else:
                entries = {name: f"datatype {child.dtype}"}
            if clashes := entries.keys() & found.keys():
                raise FormatError(f"{clashes.pop()} names both an attribute and a member")
            found.update(entries)
        return found

    def _attributes(self, node: Any, owner: str) -> dict[str, Any]:
        return {f"{owner}@{name}": self._attribute(value) for name, value in node.attrs.items()}

    def _attribute(self, value: Any) -> Any:
        return None if isinstance(value, self._h5py.Empty) else value

    def _dataset(self, dataset: Any) -> Any:
        dtype, shape = dataset.dtype, dataset.shape
        if shape is None:
            return None
        if dataset.is_virtual or dataset.external:
            return Fault(f"{dataset.name} keeps its data in other files, which are not followed")
        if dtype.subdtype or (dtype.hasobject and not self._h5py.check_string_dtype(dtype)):
            return Fault(f"{dataset.name} holds references, ragged rows or arrays as elements")
        too_large = dataset.nbytes > _FREE_BYTES + _INFLATION * self._source.size
        if too_large or math.prod(dataset.chunks or ()) * dtype.itemsize > _CHUNK_BYTES:
            return Fault(f"{dataset.name}, or one chunk of it, inflates past the limit")
        offset = dataset.id.get_offset()
        is_standard = dtype.kind in "fiu" and dataset.id.get_type() == self._h5py.h5t.py_create(
            dtype
        )
        if is_standard and offset is not None and dataset.id.get_storage_size() == dataset.nbytes:
            return StoredTensor(self._source, offset, shape, dtype, big_endian=not dtype.isnative)
        return _Sliced(self._source, dataset.name, shape, dtype)


def _read(source: Source) -> Contents:
    with _opened(source) as root:
        return Contents(_Walk(source).group(root))


def _sniff(source: Source, head: bytes) -> bool:
    return head.startswith(_MAGIC) or (source.size >= 520 and source.read(512, 8) == _MAGIC)


READER = Reader("HDF5", _read, (".h5", ".hdf5"), _sniff)

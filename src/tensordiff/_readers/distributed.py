"""`torch.distributed.checkpoint` folders, as whole tensors whatever the world size was."""

from __future__ import annotations

import itertools
import math
import posixpath
import re
from typing import Any

import numpy as np

from .._core.dump import Fault
from .._core.errors import FormatError, cause_of
from .._core.source import Source, Window
from .._core.tensor import ArrayTensor, Shape, Tensor, checked_shape
from .._core.views import Mosaic
from . import pickle_machine, safetensors, torch, torch_types
from .base import Contents, Reader
from .pickle_machine import fields_of


def _size(value: Any) -> Shape:
    return checked_shape(value.args[0])


class _Checkpoint:
    def __init__(self, source: Source, storage_data: dict[Any, Any]) -> None:
        self._source = source
        self._files: dict[str, Source] = {}
        self._headers: dict[str, Any] = {}
        self.places = {}
        for index, place in storage_data.items():
            fields = fields_of(index.state)
            offset = fields.get("offset")
            self.places[fields["fqn"], offset and _size(offset)] = fields_of(place.state)

    def _payload(self, name: str, corner: Shape | None) -> Any:
        place = self.places[name, corner]
        file = place["relative_path"]
        if place.get("transform_descriptors"):
            raise FormatError("it was saved with a stream transform, such as zstd; save it without")
        if file not in self._files:
            self._files[file] = self._source.sibling(file)
        try:
            data = Window(self._files[file], place["offset"], place["length"])
            if data.read(0, 2) == b"PK" or corner is None:
                return torch.read(data).root
            if file not in self._headers:
                self._headers[file] = safetensors.read(self._files[file]).root
            return self._headers[file][name]
        except FormatError as error:
            raise FormatError(f"its shard {file}: {error}") from None

    def value(self, name: str, fields: dict[str, Any]) -> Any:
        if "chunks" not in fields:
            return self._payload(name, None)
        shape, pieces = _size(fields["size"]), []
        for chunk in fields["chunks"]:
            corner, extents = (_size(fields_of(chunk.state)[part]) for part in ("offsets", "sizes"))
            if math.prod(extents):
                piece = self._payload(name, corner)
                if not isinstance(piece, Tensor) or piece.shape != extents:
                    raise FormatError(f"a piece of {name} is not what the metadata says")
                pieces.append((corner, piece))
        _check_tiling(name, shape, pieces)
        if not pieces:
            element = torch_types.element_type(fields["properties"].state[0].name)
            return ArrayTensor(np.empty(shape, element.storage), element)
        return pieces[0][1] if len(pieces) == 1 else Mosaic(shape, pieces)


def _check_tiling(name: str, shape: Shape, pieces: list[tuple[Shape, Tensor]]) -> None:
    fits = sum(piece.size for _, piece in pieces) == math.prod(shape)
    fits &= all(len(c) == len(p.shape) == len(shape) for c, p in pieces)
    fits &= len({piece.dtype for _, piece in pieces}) <= 1
    if fits and pieces and shape:
        low = np.array([corner for corner, _ in pieces])
        high = low + np.array([piece.shape for _, piece in pieces])
        overlaps = (
            ((low < b) & (a < high)).all(axis=1).sum() for a, b in zip(low, high, strict=True)
        )
        fits = bool((high <= shape).all()) and all(count == 1 for count in overlaps)
    if not fits:
        raise FormatError(f"the pieces of {name} overlap or leave a gap")


def _metadata_files(source: Source) -> dict[str, Source]:
    """`.metadata`, or all `__<rank>.metadata` of a checkpoint saved without collectives."""
    own = posixpath.basename(source.name)
    found = {own: source}
    if re.fullmatch(r"__\d+\.metadata", own):
        for rank in itertools.count():
            try:
                found[f"__{rank}.metadata"] = source.sibling(f"__{rank}.metadata")
            except FormatError:
                break
    return found


def _read(source: Source) -> Contents:
    described: dict[str, dict[str, Any]] = {}
    storage_data, paths, files = {}, dict[str, Any](), _metadata_files(source)
    for file in files.values():
        metadata = fields_of(pickle_machine.load(file)[0].state)
        storage_data.update(metadata["storage_data"])
        paths.update(metadata.get("planner_data") or {})
        for name, entry in metadata["state_dict_metadata"].items():
            fields = dict(fields_of(entry.state))
            if name in described and "chunks" in fields:
                chunks = described[name]["chunks"] + fields["chunks"]
                by_corner = {_size(fields_of(chunk.state)["offsets"]): chunk for chunk in chunks}
                fields["chunks"] = list(by_corner.values())
            described[name] = fields
    checkpoint, root = _Checkpoint(source, storage_data), dict[str, Any]()
    for name, fields in described.items():
        # The planner joined nested keys with dots; its record gives back the nesting.
        key = "/".join(
            f"{part:d}" if type(part) is int else part for part in paths.get(name, [name])
        )
        key = f"{key}#{name}" if key in root else key
        try:
            root[key] = checkpoint.value(name, fields)
        except (FormatError, OSError) as error:
            root[key] = Fault(cause_of(error))
    claims = {place["relative_path"] for place in checkpoint.places.values()}
    return Contents(root, claims=[*claims, *files], name="")


def _read_stray_shard(source: Source) -> Contents:
    raise FormatError("a distributed checkpoint's shard, which needs the .metadata of its folder")


READER = Reader(
    "distributed checkpoint", _read, filenames=(".metadata", "__0.metadata"), gathers=True
)
STRAY_SHARD = Reader("distributed checkpoint", _read_stray_shard, (".distcp",))

"""`torch.distributed.checkpoint` folders, as whole tensors whatever the world size was."""

from __future__ import annotations

import itertools
import math
import posixpath
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensordiff._base.errors import FormatError, PartialFileError, cause_of
from tensordiff._formats import safetensors
from tensordiff._formats.interface import Contents
from tensordiff._formats.pickles import machine, torch_types
from tensordiff._formats.pickles.machine import fields_of
from tensordiff._model.dump import Fault
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._tensor.boxes import Shape
from tensordiff._tensor.source import Source, Window
from tensordiff._tensor.tensor import ArrayTensor, Tensor, checked_shape
from tensordiff._tensor.views import Mosaic

from . import files as torch


def _size(value: Any) -> Shape:
    return checked_shape(value.args[0])


class _Checkpoint:
    def __init__(self, source: Source, storage_data: dict[Any, Any]) -> None:
        self._source = source
        self.rank = posixpath.basename(source.name).removesuffix(".metadata").replace("__", "rank")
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

    def pieces(self, name: str, fields: dict[str, Any]) -> Iterator[tuple[Shape | None, Any]]:
        """Each piece of a tensor with its first index; or a plain value, with None."""
        if "chunks" not in fields:
            yield None, self._payload(name, None)
        for chunk in fields.get("chunks", ()):
            corner, extents = (_size(fields_of(chunk.state)[part]) for part in ("offsets", "sizes"))
            if math.prod(extents) and (name, corner) in self.places:
                piece = self._payload(name, corner)
                if not isinstance(piece, Tensor) or piece.shape != extents:
                    raise FormatError(f"a piece of {name} is not what the metadata says")
                yield corner, piece


def _values(key: str, name: str, ranks: list[tuple[_Checkpoint, dict[str, Any]]]) -> dict[str, Any]:
    """The whole value; and apart, each piece that a later rank has saved again."""
    pieces: dict[Any, Any] = {}
    copies = {}
    for checkpoint, fields in ranks:
        for corner, piece in checkpoint.pieces(name, fields):
            if corner in pieces:
                place = list(corner) if corner and any(corner) else ""
                copies[f"{key}#{checkpoint.rank}{place}"] = piece
            pieces.setdefault(corner, piece)
    if None in pieces:
        return {key: pieces[None]} | copies
    shape, tiles = _size(ranks[0][1]["size"]), list(pieces.items())
    check_tiling(name, shape, tiles)
    if not tiles:
        element = torch_types.element_type(ranks[0][1]["properties"].state[0].name)
        return {key: ArrayTensor(np.empty(shape, element.storage), element)}
    return {key: tiles[0][1] if len(tiles) == 1 else Mosaic(shape, tiles)} | copies


def check_tiling(name: str, shape: Shape, pieces: list[tuple[Shape, Tensor]]) -> None:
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


def read(source: Source) -> Contents:
    described: dict[str, list[tuple[_Checkpoint, dict[str, Any]]]] = {}
    files, paths = _metadata_files(source), dict[str, Any]()
    claims = set(files)
    for file in files.values():
        metadata = fields_of(machine.load(file)[0].state)
        checkpoint = _Checkpoint(file, metadata["storage_data"])
        claims.update(place["relative_path"] for place in checkpoint.places.values())
        paths.update(metadata.get("planner_data") or {})
        for name, entry in metadata["state_dict_metadata"].items():
            described.setdefault(name, []).append((checkpoint, fields_of(entry.state)))
    root: dict[str, Any] = {}
    for name, ranks in described.items():
        # The planner joined nested keys with dots; its record gives back the nesting.
        path = paths.get(name, [name])
        key = "/".join(f"{part:d}" if type(part) is int else part for part in path)
        key = f"{key}#{name}" if key in root else key
        try:
            root |= _values(key, name, ranks)
        except (FormatError, OSError) as error:
            root[key] = Fault(cause_of(error))
    repeats = "ranks saved their own copies of some keys, which are kept as KEY#rankN"
    notices = [Notice(Code.NOTE, repeats)] if len(root) > len(described) else []
    return Contents(root, claims=list(claims), name="", _notices=notices)


def read_stray_shard(source: Source) -> Contents:
    if not source.size:
        return Contents({})  # a rank with nothing to save still makes its file
    raise PartialFileError(
        "a distributed checkpoint's shard, which needs the .metadata of its folder"
    )

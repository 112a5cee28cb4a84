"""DTensors and ShardedTensors that each rank saved, and the shards of HuggingFaceStorageWriter."""

from __future__ import annotations

import math
import posixpath
import re
from collections.abc import Iterator
from typing import Any

from tensordiff._base import keys
from tensordiff._base.errors import FormatError
from tensordiff._conventions.files import MODEL_FILES, SHARD_OFFSETS
from tensordiff._conventions.training import NOT_OF_THE_MODEL
from tensordiff._formats.interface import parse_json
from tensordiff._formats.pickles.torch_types import ShardedTensor
from tensordiff._formats.torch.distributed import check_tiling
from tensordiff._outcome.codes import Code
from tensordiff._outcome.inventory import Kind
from tensordiff._outcome.notices import Notice
from tensordiff._tensor import views
from tensordiff._tensor.boxes import Shape
from tensordiff._tensor.tensor import Tensor

from .rebuild import Fields, Rebuild, below, check_ranks

_LOCAL = "/_local_tensor"
_RANK = re.compile(
    r"(?:[_.-]?world_size_\d+)?[_.-]*(?:rank|shard)[_-]?(\d+)(?:-of-\d+)?", re.IGNORECASE
)
_LAST_NUMBER = re.compile(r"[_.-]*(\d+)(?=\D*$)")
Piece = tuple[Shape, Tensor]  # with its first index


def is_per_rank(fields: Fields) -> bool:
    return any(
        key.endswith(_LOCAL) or isinstance(leaf, ShardedTensor) for key, leaf in fields.items()
    )


def consolidate(rebuild: Rebuild) -> None:
    _join_safetensors(rebuild)
    holders = {relative for relative, fields in rebuild.files.items() if is_per_rank(fields)}
    families: dict[str, dict[int, str]] = {}
    for relative in rebuild.files if holders else ():
        prefix = rebuild.prefix_of(relative)
        found = _RANK.search(prefix) or (relative in holders and _LAST_NUMBER.search(prefix))
        if found or relative in holders:
            name = prefix[: found.start()] + prefix[found.end() :] if found else prefix
            parts = (part.strip("_.-") for part in name.split("/"))
            family = "/".join(part for part in parts if part not in ("", *MODEL_FILES))
            if (
                families.setdefault(family, {}).setdefault(int(found[1]) if found else 0, relative)
                != relative
            ):
                raise FormatError(f"{relative} and another file are of the same rank")
    for family, files in families.items():
        ranks = {rank: rebuild.take(files[rank]) for rank in sorted(files)}
        _join(rebuild, family, ranks, files[min(files)])


def _join(rebuild: Rebuild, family: str, ranks: dict[int, Fields], file: str) -> None:
    keys_of_all = dict.fromkeys(key for fields in ranks.values() for key in fields)
    wrappers = {key.removesuffix(_LOCAL) for key in keys_of_all if key.endswith(_LOCAL)}
    parts: dict[str, dict[int, Fields]] = {}
    for rank, fields in ranks.items():
        for key, leaf in fields.items():
            name = key.partition("/_spec/")[0] if "/_spec/" in key else key.rpartition("/")[0]
            name, field = (name, key[len(name) + 1 :]) if name in wrappers else (key, "")
            parts.setdefault(name, {}).setdefault(rank, {})[field] = leaf
    for name, by_rank in parts.items():
        copies: dict[int, Any] = {rank: fields.get("") for rank, fields in by_rank.items()}
        if name in wrappers:
            copies = _of_dtensors(name, by_rank)
        elif isinstance(first := next(iter(copies.values())), ShardedTensor):
            check_ranks(list(by_rank), first.world, f"the files of {name}")
            copies = {
                0: _mosaic(name, first.shape, [p for each in copies.values() for p in each.pieces])
            }
        is_of_model = not NOT_OF_THE_MODEL.search(keys.join(family, name))
        rebuild.put_replicas(
            keys.join(family, name), copies, file, None if is_of_model else "training state"
        )


def _mosaic(name: str, shape: Shape, pieces: list[Piece]) -> Tensor:
    filled = [(corner, piece) for corner, piece in pieces if piece.size]
    check_tiling(name, shape, filled)
    return views.Mosaic(shape, filled) if len(filled) > 1 else (filled or pieces)[0][1]


def _mesh_shape(mesh: Fields) -> list[int]:
    if isinstance(mesh.get("mesh"), Tensor):
        return list(mesh["mesh"].shape)
    extents = [leaf for key, leaf in mesh.items() if re.fullmatch(r"_layout/axes/\d+/shape", key)]
    return [math.prod(extent) for extent in extents] or list(mesh["_layout/shape"])


def _sharded_axes(name: str, fields: Fields, count: int) -> Iterator[tuple[int, int]]:
    """Each axis of the mesh that cuts an axis of the tensor, in the order of the cuts."""
    listed, later = fields.get("_spec/placements"), []
    for number in range(count):
        at = f"_spec/placements/{number}"
        kind = str(listed[number] if listed else fields.get(f"{at}/__class__") or fields[at])
        if kind.endswith("._StridedShard"):  # FSDP cuts what tensor parallelism has left
            later.append((number, fields[f"{at}/dim"]))
        elif kind.endswith(".Shard"):
            yield number, fields[f"{at}/dim"]
        elif "Replicate" not in kind:
            raise FormatError(
                f"{name} has the placement {kind.rpartition('.')[2]}, which cannot be joined"
            )
    yield from later


def _of_dtensors(name: str, by_rank: dict[int, Fields]) -> dict[int, Tensor]:
    """The whole tensor from each set of replicas, under the first rank of the set."""
    first = next(iter(by_rank.values()))
    shape, mesh = tuple(first["size"]), _mesh_shape(below(first, "_spec/mesh"))
    cuts = list(_sharded_axes(name, first, len(mesh)))
    sets: dict[Shape, tuple[int, list[Piece]]] = {}
    places = []
    for rank, fields in by_rank.items():
        place = fields["_spec/mesh/_coordinate_on_dim"]
        places.append(sum(i * math.prod(mesh[axis + 1 :]) for axis, i in enumerate(place)))
        corner, extents = [0] * len(shape), list(shape)
        for number, axis in cuts:
            share = -(-extents[axis] // mesh[number])
            skipped = min(share * place[number], extents[axis])
            corner[axis], extents[axis] = (
                corner[axis] + skipped,
                min(share, extents[axis] - skipped),
            )
        local = fields["_local_tensor"]
        if local.shape != tuple(extents) and (local.size or math.prod(extents)):
            raise FormatError(
                f"rank {rank}'s piece of {name} is not the size that its placement gives"
            )
        replica = tuple(i for number, i in enumerate(place) if number not in dict(cuts))
        sets.setdefault(replica, (rank, []))[1].append((tuple(corner), local))
    check_ranks(places, math.prod(mesh), f"the files of {name}")
    return {rank: _mosaic(name, shape, pieces) for rank, pieces in sets.values()}


def _join_safetensors(rebuild: Rebuild) -> None:
    metadata = rebuild.dump.metadata
    folders: dict[str, dict[str, list[Piece]]] = {}
    numbers: dict[str, dict[int, str]] = {}
    for relative in list(rebuild.files):
        prefix, folder = rebuild.prefix_of(relative), posixpath.dirname(relative)
        if keys.join(prefix, SHARD_OFFSETS) in metadata:
            offsets = parse_json(metadata[keys.join(prefix, SHARD_OFFSETS)])
            fields = [keys.join(prefix, name) for name in (SHARD_OFFSETS, "DCP_VERSION", "format")]
            for field in fields:
                metadata.pop(field, None)
            used = rebuild.dump.inventory.things(Kind.METADATA, fields)
            rebuild.notices.append(Notice(Code.LAYOUT, settles=(used,)))
            found = re.match(r"shard-(\d+)", posixpath.basename(relative))
            numbers.setdefault(folder, {})[int(found[1]) - 1 if found else 0] = relative
            for name, piece in rebuild.take(relative).items():
                pieces = folders.setdefault(folder, {}).setdefault(name, [])
                pieces.append((tuple(offsets[name]["saved_offsets"]), piece))
    for folder, tensors in folders.items():
        ranks = numbers[folder]
        check_ranks(list(ranks), max(ranks) + 1, folder or "the folder")
        for name, pieces in tensors.items():
            ends = ([i + n for i, n in zip(c, p.shape, strict=True)] for c, p in pieces if p.size)
            shape = tuple(map(max, zip(*ends, strict=True))) or pieces[0][1].shape
            rebuild.put(keys.join(folder, name), _mosaic(name, shape, pieces), ranks[0])
        text = f"joined {len(ranks)} shards; a lost last one would show only in the shapes"
        rebuild.notices.append(Notice(Code.NOTE, text, (rebuild.dump.name,)))

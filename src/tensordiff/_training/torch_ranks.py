"""DTensors and ShardedTensors that each rank saved, and the shards of HuggingFaceStorageWriter."""

from __future__ import annotations

import posixpath
import re
from typing import Any

from tensordiff._base import keys
from tensordiff._base.errors import FormatError
from tensordiff._base.phrases import some
from tensordiff._conventions.files import MODEL_FILES, SHARD_OFFSETS
from tensordiff._conventions.training import NOT_OF_THE_MODEL
from tensordiff._formats.interface import parse_json
from tensordiff._formats.pickles.torch_types import ShardedTensor
from tensordiff._outcome.codes import Code
from tensordiff._outcome.inventory import Kind
from tensordiff._outcome.notices import Notice
from tensordiff._tensor.tensor import Tensor

from .dtensors import Piece, mosaic, whole_dtensors
from .rebuild import Fields, Rebuild, check_ranks

_LOCAL = "/_local_tensor"
_RANK = re.compile(
    r"(?:[_.-]?world_size_\d+)?[_.-]*(?:rank|shard)[_-]?(\d+)(?:-of-\d+)?", re.IGNORECASE
)
_WORLD_SIZE = re.compile(r"world_size_(\d+)[_.-]*rank")
_LAST_NUMBER = re.compile(r"[_.-]*(\d+)(?=\D*$)")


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
        if world := _WORLD_SIZE.search(files[min(files)]):
            check_ranks(list(files), int(world[1]), family or "the folder")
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
    on_some_ranks = []
    for name, by_rank in parts.items():
        copies: dict[int, Any] = {rank: fields.get("") for rank, fields in by_rank.items()}
        if name in wrappers:
            copies = whole_dtensors(name, by_rank)
        elif isinstance(first := next(iter(copies.values())), ShardedTensor):
            check_ranks(list(by_rank), first.world, f"the files of {name}")
            copies = {
                0: mosaic(name, first.shape, [p for each in copies.values() for p in each.pieces])
            }
        is_of_model = not NOT_OF_THE_MODEL.search(keys.join(family, name))
        rebuild.put_replicas(
            keys.join(family, name), copies, file, None if is_of_model else "training state"
        )
        if (
            is_of_model
            and len(by_rank) < len(ranks)
            and any(isinstance(c, Tensor) for c in copies.values())
        ):
            on_some_ranks.append(keys.join(family, name))
    is_a_pipeline = any(len(parts[name]) < len(ranks) for name in wrappers)
    if on_some_ranks and not is_a_pipeline:
        text = f"only some ranks hold {some(on_some_ranks)}; save every rank again"
        rebuild.notices.append(
            Notice(Code.RANK_LACKS_KEYS, text, keys=tuple(on_some_ranks), label="a rank lacks keys")
        )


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
            rebuild.put(keys.join(folder, name), mosaic(name, shape, pieces), ranks[0])
        text = (
            f"joined {len(ranks)} shards; the files do not say how many there were, so a missing"
            " last shard shows only as shapes that are too small"
        )
        rebuild.notices.append(Notice(Code.NOTE, text, (rebuild.dump.name,)))

"""DeepSpeed ZeRO: each rank holds a slice of flat buffers, and a list says what is in them."""

from __future__ import annotations

import math
import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Any

from tensordiff._base import keys
from tensordiff._base.errors import FormatError
from tensordiff._conventions.training import WORKING_COPIES
from tensordiff._tensor import dtypes, views
from tensordiff._tensor.tensor import Tensor

from .rebuild import Fields, Rebuild, below, check_ranks

_OPTIMIZER_FILE = re.compile(r"(.*/)?\w*zero_pp_rank_(\d+)_mp_rank_(\d+)_optim_states\.pt")
_MODEL_FILE = re.compile(r"(?:zero_pp_rank_(\d+)_)?mp_rank_\d+_model_states\.pt")
_MOMENTS, _STATE, _TIED = "optimizer moments", "training state", "tied copies"
# Fields that say how the rest is cut among the ranks, or that are joined into whole tensors.
_LAYOUT = (
    *("module", "buffer_names", "param_shapes", "frozen_param_shapes", "frozen_param_fragments"),
    *("shared_params", "ds_version", "dp_world_size", "mp_world_size", "optimizer"),
    *("global_samples", "checkpoint_parallel_dimensions", "universal_checkpoint_info"),
)
_CONFIG_OF_THE_LAYOUT = re.compile(
    r"ds_config/(zero_optimization|train_micro_batch_size_per_gpu|gradient_accumulation_steps)\b"
)
_OPTIMIZER_LAYOUT = (
    *("zero_stage", "partition_count", "group_paddings", "param_alignment_paddings", "ds_version"),
    *("fp32_flat_groups", "single_partition_of_fp32_groups", "param_slice_mappings"),
    "clip_grad",  # only some stages copy it from the config
)
Shapes = dict[str, list[int]]


def consolidate(rebuild: Rebuild) -> None:
    folders: dict[str, dict[int, str]] = {}
    for relative in rebuild.files:
        if found := _OPTIMIZER_FILE.fullmatch(relative):
            if int(found[3]):
                raise FormatError(
                    "ZeRO with tensor or pipeline parallelism does not say how its parts join"
                )
            folders.setdefault(posixpath.dirname(relative), {})[int(found[2])] = relative
    for relative, fields in rebuild.files.items():
        if (
            "zero_pp_rank" in relative
            and "ds_version" in fields
            and posixpath.dirname(relative) not in folders
        ):
            raise FormatError(
                f"{relative} is without the *_optim_states.pt files that hold its weights"
            )
    for folder, files in folders.items():
        _Checkpoint(rebuild, folder, dict(sorted(files.items()))).put(is_alone=len(folders) == 1)


class _Checkpoint:
    def __init__(self, rebuild: Rebuild, folder: str, files: dict[int, str]) -> None:
        self._rebuild, self._folder, self._file = rebuild, folder, next(iter(files.values()))
        self._ranks = [below(rebuild.take(file), "optimizer_state_dict") for file in files.values()]
        counts = self._ranks[0]["partition_count"]
        if isinstance(counts, list) and len(set(counts)) > 1:
            raise FormatError(
                "its groups are spread over different numbers of ranks, as experts are"
            )
        check_ranks(
            list(files), counts[0] if isinstance(counts, list) else counts, folder or "the folder"
        )
        self._is_stage_3 = "3" in str(self._ranks[0]["zero_stage"])
        self._inner = "optimizer_state_dict" if self._is_stage_3 else "base_optimizer_state"
        self._models = self._model_states()
        self._prefix = ""

    def _model_states(self) -> list[Fields]:
        found = {}
        for relative in list(self._rebuild.files):
            folder, name = posixpath.split(relative)
            if folder == self._folder and (match := _MODEL_FILE.fullmatch(name)):
                found[int(match[1] or 0)] = self._rebuild.take(relative)
        check_ranks(
            list(found), len(self._ranks) if self._is_stage_3 else 1, "its *_model_states.pt"
        )
        return [found[rank] for rank in sorted(found)]

    def put(self, is_alone: bool) -> None:
        model, rebuild = self._models[0], self._rebuild
        groups: dict[str, Shapes] = {}
        for key, shape in below(model, "param_shapes").items():
            number, _, name = key.partition("/")
            groups.setdefault(number, {}).update({name: shape} if name else {})
        parent, tag = posixpath.split(self._folder)
        names = [name for shapes in groups.values() for name in shapes]
        # A Trainer's folder has the rounded weights beside it, under those same names.
        is_free = is_alone and not any(
            keys.join(parent, name) in rebuild.dump.items for name in names
        )
        self._prefix = (
            parent if is_free and (tag.startswith("global_step") or not parent) else self._folder
        )
        self._put_state()
        flat = "fp32_flat_groups" if self._is_stage_3 else "single_partition_of_fp32_groups"
        masters = [
            {n: t for n, t in below(rank, flat).items() if n.isdigit()} for rank in self._ranks
        ]
        weights = dict(self._unflattened(masters, groups))
        weights |= dict(self._frozen())
        known = {*weights, *below(model, "shared_params")}
        # ZeRO 1 saves its frozen weights nowhere else.
        weights |= {name: leaf for name, leaf in self._in_the_module().items() if name not in known}
        for name, tensor in weights.items():
            self._put(name, tensor)
        for name, source in below(model, "shared_params").items():
            if source in weights and name not in weights:
                self._put(name, weights[source], _TIED)
        for name, leaf in self._in_the_module().items():
            if name in known:
                self._put(f"working/{name}", leaf, WORKING_COPIES)
        for name in model["buffer_names"]:
            copies = {
                rank: _in_float32(each[f"module/{name}"]) for rank, each in enumerate(self._models)
            }
            rebuild.put_replicas(keys.join(self._prefix, name), copies, self._file)
        self._put_optimizer(groups)

    def _in_the_module(self) -> Fields:
        """What the model would load, less its buffers. ZeRO 3 leaves its parameters empty there."""
        model = self._models[0]
        return {
            name: leaf
            for name, leaf in below(model, "module").items()
            if name not in model["buffer_names"] and (not isinstance(leaf, Tensor) or leaf.size)
        }

    def _put(self, key: str, leaf: Any, extra: str | None = None) -> None:
        self._rebuild.put(keys.join(self._prefix, key), leaf, self._file, extra)

    def _put_state(self) -> None:
        for key in _all_keys(self._models):
            if key.partition("/")[0] not in _LAYOUT and not _CONFIG_OF_THE_LAYOUT.match(key):
                self._put_of_each_rank(key, [model.get(key) for model in self._models])
        for key in _all_keys(self._ranks):
            is_joined = key.startswith((f"{self._inner}/state/", f"{self._inner}/param_groups/"))
            if key.partition("/")[0] not in _OPTIMIZER_LAYOUT and not is_joined:
                self._put_of_each_rank(f"optimizer/{key}", [rank.get(key) for rank in self._ranks])

    def _put_of_each_rank(self, key: str, leaves: list[Any]) -> None:
        """Copies of one value; or slices in a layout that is not known, each under its rank."""
        if key.startswith("optimizer/") and any(
            isinstance(leaf, Tensor) and leaf.shape for leaf in leaves
        ):
            for rank, leaf in enumerate(leaves):
                self._put(f"{key}/rank{rank}", leaf, _MOMENTS)
        elif not key.endswith("__class__"):
            key = keys.join(self._prefix, key)
            self._rebuild.put_replicas(key, dict(enumerate(leaves)), self._file, _STATE)

    def _put_optimizer(self, groups: dict[str, Shapes]) -> None:
        ranks = [below(rank, self._inner) for rank in self._ranks]
        for key in _all_keys(ranks):
            if key.startswith("param_groups/") and not key.endswith("/params"):
                self._put_of_each_rank(f"optimizer/{key}", [rank.get(key) for rank in ranks])
        states = [below(rank, "state") for rank in ranks]
        for key in _all_keys(states):
            if lacking := [rank for rank, state in enumerate(states) if key not in state]:
                raise FormatError(f"rank {lacking[0]}'s optimizer has no state/{key}, as others do")
        for field in dict.fromkeys(key.partition("/")[2] for key in states[0]):
            buffers = [
                {k.partition("/")[0]: v for k, v in state.items() if k.partition("/")[2] == field}
                for state in states
            ]
            if all(isinstance(leaf, Tensor) and leaf.shape for leaf in buffers[0].values()):
                for name, tensor in self._unflattened(buffers, groups):
                    self._put(f"optimizer/{name}/{field}", tensor, _MOMENTS)
                continue
            for number, shapes in groups.items():
                copies = {
                    rank: each.get(number, next(iter(each.values())))
                    for rank, each in enumerate(buffers)
                }
                for name in shapes:
                    key = keys.join(self._prefix, f"optimizer/{name}/{field}")
                    self._rebuild.put_replicas(key, copies, self._file, _STATE)

    def _unflattened(
        self, ranks: list[dict[str, Tensor]], groups: dict[str, Shapes]
    ) -> Iterator[tuple[str, Tensor]]:
        """`ranks` has each rank's flat buffers, by their numbers."""
        if self._is_stage_3:  # each parameter is cut among all ranks; groups may be cut further
            flats = [views.concatenate(list(rank.values()), 0) for rank in ranks]
            start = 0
            for name, shape in (each for shapes in groups.values() for each in shapes.items()):
                share = -(-math.prod(shape) // len(flats))
                yield name, _whole([_slice(flat, start, share) for flat in flats], shape)
                start += share
            _check_used(start, flats[0].size, slack=0)
            return
        paddings = self._ranks[0].get("param_alignment_paddings")
        for number, shapes in groups.items():  # each group is cut among all ranks
            flat, start = views.concatenate([rank[number] for rank in ranks], 0), 0
            for place, (name, shape) in enumerate(shapes.items()):
                yield name, views.reshape(_slice(flat, start, math.prod(shape)), shape)
                start += math.prod(shape) + (paddings[int(number)][place] if paddings else 0)
            _check_used(start, flat.size, slack=2 * len(ranks))

    def _frozen(self) -> Iterator[tuple[str, Tensor]]:
        for name, shape in below(self._models[0], "frozen_param_shapes").items():
            pieces = [model[f"frozen_param_fragments/{name}"] for model in self._models]
            yield name, _whole(pieces, shape) if self._is_stage_3 else pieces[0]


def _all_keys(ranks: Sequence[Fields]) -> list[str]:
    return list(dict.fromkeys(key for rank in ranks for key in rank))


def _slice(flat: Tensor, start: int, length: int) -> Tensor:
    if start + length > flat.size:
        raise FormatError("a rank's buffer is shorter than its list of parameters")
    return views.narrow(flat, 0, start, start + length)


def _whole(pieces: Sequence[Tensor], shape: list[int]) -> Tensor:
    return views.reshape(_slice(views.concatenate(pieces, 0), 0, math.prod(shape)), shape)


def _check_used(used: int, size: int, slack: int) -> None:
    if size - used > slack:
        raise FormatError(f"its buffers hold {size - used:,} elements that belong to no parameter")


def _in_float32(buffer: Tensor) -> Tensor:
    """As DeepSpeed's own conversion gives it."""
    is_half = buffer.element_type.kind == "float" and buffer.element_type.bits == 16
    return views.recast(buffer, dtypes.named("float32")) if is_half else buffer

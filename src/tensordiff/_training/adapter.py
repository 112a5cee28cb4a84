"""A LoRA adapter as peft saves it, and the weights that merging it gives."""

from __future__ import annotations

import math
import re
from typing import Any, NamedTuple

import numpy as np

from tensordiff._base.errors import FormatError
from tensordiff._formats.interface import parse_json, read_header
from tensordiff._model.dump import Dump
from tensordiff._tensor import views
from tensordiff._tensor.boxes import Shape
from tensordiff._tensor.dtypes import Array, DType, encoded
from tensordiff._tensor.tensor import Tensor

_CONFIG = "adapter_config.json"
_KEY = re.compile(r"(?:adapter_model/)?base_model\.model\.(.*)")
_FACTOR = re.compile(r"(.*)\.lora_(embedding_)?([AB])(?:\.weight)?")
_NOT_MERGED = (
    *("use_dora", "lora_bias", "target_parameters", "trainable_token_indices", "use_qalora"),
    *("layer_replication", "alora_invocation_tokens", "arrow_config"),
)


class Update(NamedTuple):
    """`scale * up @ down`, or its transpose."""

    up: Tensor
    down: Tensor
    scale: float
    is_embedding: bool

    @property
    def shape(self) -> Shape:
        return self.up.shape[0], self.down.size // self.down.shape[0]


class Adapter(NamedTuple):
    updates: dict[str, Update]  # by the key of the weight
    replacements: dict[str, Tensor]  # whole weights that were trained beside them
    fan_in_fan_out: bool


def _config(dump: Dump) -> dict[str, Any]:
    source = dump.only_file.sibling(_CONFIG) if dump.only_file else dump.side_files.get(_CONFIG)
    if source is None:
        raise FormatError(f"it has no {_CONFIG}, which holds the scale")
    config = parse_json(read_header(source, 0, source.size))
    if config.get("peft_type") != "LORA":
        raise FormatError(f"it is of the kind {config.get('peft_type')}; only LoRA can be merged")
    if used := next((name for name in _NOT_MERGED if config.get(name)), None):
        raise FormatError(f"it uses {used}, which cannot be merged here")
    if str(start := config.get("init_lora_weights")).startswith(
        ("pissa", "olora", "corda", "loftq")
    ):
        raise FormatError(f"{start} changed the base weights; convert it to a plain LoRA with peft")
    return config


def _setting(config: dict[str, Any], patterns: str, default: str, module: str) -> float:
    for pattern, value in (config.get(patterns) or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", module):
            return float(value)
    return float(config[default])


def read_adapter(dump: Dump) -> Adapter:
    config = _config(dump)
    factors: dict[tuple[str, bool], dict[str, Tensor]] = {}
    replacements = {}
    for key, item in dump.items.items():
        if item.error:
            raise FormatError(item.error)
        if (found := _KEY.fullmatch(key)) is None or not isinstance(item.leaf, Tensor):
            if key.startswith("adapter_model/") or dump.only_file:
                raise FormatError(f"{key} is not a weight of a LoRA")
        elif factor := _FACTOR.fullmatch(found[1]):
            factors.setdefault((factor[1], bool(factor[2])), {})[factor[3]] = item.leaf
        elif "lora_" in found[1]:
            raise FormatError(f"{key} is of a kind that cannot be merged here")
        else:
            replacements[found[1].replace(".base_layer.", ".")] = item.leaf
    if not factors:
        raise FormatError("it holds no LoRA weights")
    updates = {}
    for (module, is_embedding), both in factors.items():
        rank = _setting(config, "rank_pattern", "r", module)
        if len(both) != 2 or not both["A"].shape[0] == both["B"].size // both["B"].shape[0] == rank:
            raise FormatError(f"{module} lacks a factor, or has another rank than {_CONFIG} says")
        alpha = _setting(config, "alpha_pattern", "lora_alpha", module)
        scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
        updates[f"{module}.weight"] = Update(both["B"], both["A"], scale, is_embedding)
    return Adapter(updates, replacements, bool(config.get("fan_in_fan_out")))


class _Product(views.BoxedTensor):
    def __init__(self, left: Tensor, right: Tensor, scale: float) -> None:
        super().__init__((left.shape[0], right.shape[1]), "float32")
        self._left, self._right, self._scale = left, right, scale

    def read_box(self, first: Shape, extents: Shape) -> Array:
        rank = self._left.shape[1]
        boxes = ((first[0], 0), (extents[0], rank)), ((0, first[1]), (rank, extents[1]))
        left, right = (
            factor.element_type.decode(factor.read_box(*box)).astype(np.float32)
            for factor, box in zip((self._left, self._right), boxes, strict=True)
        )
        return left @ right * np.float32(self._scale)


class Merged(Tensor):
    """The base plus the update, rounded once."""

    def __init__(self, base: Tensor, update: Update, is_transposed: bool, element: DType) -> None:
        super().__init__(base.shape, element)
        rank = update.down.shape[0]
        up = views.reshape(update.up, (update.shape[0], rank))
        down = views.reshape(update.down, (rank, update.shape[1]))
        factors = (views.transpose(down), views.transpose(up)) if is_transposed else (up, down)
        self.base, self.update, self.change = base, update, _Product(*factors, update.scale)
        self.seek_cost = base.seek_cost

    def read(self, start: int, stop: int) -> Array:
        return encoded(
            self.base.values(start, stop) + self.change.read(start, stop), self.element_type
        )

    def largest_change(self) -> float:
        """No element of the update is larger."""
        rank = self.update.down.shape[0]
        up, down = (f.values(0, f.size).astype(np.float32) for f in self.update[:2])
        norms = (
            np.linalg.norm(up.reshape(-1, rank), axis=1),
            np.linalg.norm(down.reshape(rank, -1), axis=0),
        )
        return float(abs(self.update.scale) * norms[0].max() * norms[1].max())

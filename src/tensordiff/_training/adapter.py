"""A LoRA adapter as peft saves it."""

from __future__ import annotations

import math
import re
from functools import lru_cache
from typing import Any, NamedTuple

from tensordiff._base.errors import FormatError
from tensordiff._conventions import peft
from tensordiff._conventions.checkpoints import COPY_FOR_RESUMING
from tensordiff._conventions.configs import ADAPTER_CONFIG
from tensordiff._formats.interface import parse_json, read_header
from tensordiff._model.dump import Dump
from tensordiff._tensor import views
from tensordiff._tensor.boxes import Shape
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import Tensor

from .merged import Product

_OF_A_STATE_DICT = re.compile(r"[^/]+/(base_model\.[^/]+|[^/]+\.(weight|bias))")
_KEY = re.compile(r"(?:adapter_model/)?base_model\.model\.(.*)")
_FACTOR = re.compile(r"(.*?)((?:\.base_layer)*)\.lora_(embedding_)?([AB])(?:\.weight)?")
# With its `bias` setting, peft also saves biases under the names that its wrappers give them.
_WRAPPER = re.compile(r"(\.base_layer|\.modules_to_save)+\.")
_UNTRAINED_COPY = ".original_module."
_KEPT_FACTORS = 4  # A and B of the two parameters that hold a layer's experts


class Factors(NamedTuple):
    up: Tensor  # B
    down: Tensor  # A
    is_embedding: bool


class _RecentFactors:
    """Keeps the last few factors in memory, since each expert's columns lie all over its B."""

    def __init__(self) -> None:
        self.stored = lru_cache(_KEPT_FACTORS)(_stored)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


def _stored(factor: Tensor) -> Array:
    return factor.read(0, factor.size).reshape(factor.shape)


class _ExpertsColumns(views.BoxedTensor):
    """One expert's B. peft lays B out as [out, rank, expert]."""

    def __init__(self, up: Tensor, expert: int, experts: int, recent: _RecentFactors) -> None:
        super().__init__((up.shape[0], up.shape[1] // experts), up.element_type)
        self._up, self._columns, self._recent = up, slice(expert, None, experts), recent

    def read_box(self, first: Shape, extents: Shape) -> Array:
        box = tuple(slice(at, at + extent) for at, extent in zip(first, extents, strict=True))
        return self._recent.stored(self._up)[:, self._columns][box].copy()


class Adapter:
    def __init__(self, dump: Dump) -> None:
        self.config = _config(dump)
        # By module. One whose parameters were targeted has factors for each, the innermost first.
        self.factors: dict[str, list[Factors]] = {}
        self.replacements: dict[str, Tensor] = {}  # whole weights that were saved beside them
        self.other_weights: list[str] = []  # in other files, as LLaVA saves its projector
        self._recent = _RecentFactors()
        found: dict[tuple[str, int, bool], dict[str, Tensor]] = {}
        for key, item in dump.items.items():
            if item.error:
                raise FormatError(item.error)
            if (named := _KEY.fullmatch(key)) is None or not isinstance(item.leaf, Tensor):
                if key.startswith("adapter_model/") or dump.only_file:
                    raise FormatError(f"{key} is not a weight of a LoRA")
                if _OF_A_STATE_DICT.fullmatch(key) and not COPY_FOR_RESUMING.fullmatch(key):
                    self.other_weights.append(key)
            elif factor := _FACTOR.fullmatch(named[1]):
                module, nesting, embedding, letter = factor.groups()
                found.setdefault((module, -len(nesting), bool(embedding)), {})[letter] = item.leaf
            elif "lora_" in named[1]:
                raise FormatError(f"{key} is of a kind that cannot be merged here")
            elif _UNTRAINED_COPY not in named[1]:
                self.replacements[_WRAPPER.sub(".", named[1])] = item.leaf
        if not found:
            raise FormatError("it holds no LoRA weights")
        for (module, _, is_embedding), both in sorted(found.items()):
            if len(both) != 2:
                raise FormatError(f"{module} lacks one of its two factors")
            self.factors.setdefault(module, []).append(Factors(both["B"], both["A"], is_embedding))

    def targeted_parameters(self, module: str) -> set[str]:
        """The names that `target_parameters` would select, if the module had such parameters."""
        targets = self.config.get("target_parameters") or ()
        names = ((target, target.rpartition(".")[2]) for target in targets)
        return {name for target, name in names if f".{module}.{name}".endswith(f".{target}")}

    @property
    def ends_the_tie(self) -> bool:
        """Whether peft trained a copy of the head or of the embedding, apart from the other."""
        copied = tuple(self.config.get("modules_to_save") or ())
        ends = (
            name.removesuffix(".weight") for name in self.replacements if peft.may_be_tied(name)
        )
        is_copied = any(module.endswith(copied) for module in ends)
        return is_copied and not self.config.get("ensure_weight_tying")

    def update(self, target: str, factors: Factors) -> Product:
        """`scale * B @ A`. The config's patterns know the module or parameter as `target`."""
        rank, scale = self._rank_and_scale(target, factors, experts=1)
        up = views.reshape(factors.up, (factors.up.shape[0], rank))
        return Product(up, views.reshape(factors.down, (rank, factors.down.size // rank)), scale)

    def updates_of_experts(self, target: str, factors: Factors, experts: int) -> list[Product]:
        rank, scale = self._rank_and_scale(target, factors, experts)
        return [
            Product(
                _ExpertsColumns(factors.up, expert, experts, self._recent),
                views.narrow(factors.down, 0, expert * rank, (expert + 1) * rank),
                scale,
            )
            for expert in range(experts)
        ]

    def _rank_and_scale(self, target: str, factors: Factors, experts: int) -> tuple[int, float]:
        rank = int(self._setting("rank_pattern", "r", target))
        stored = factors.down.shape[0], factors.up.size // max(factors.up.shape[0], 1)
        if rank < 1 or stored != (rank * experts,) * 2:
            of_each = f" for each of {experts} experts" if experts > 1 else ""
            raise FormatError(
                f"{target} has the rank {stored[0]}, and {ADAPTER_CONFIG} says {rank}{of_each}"
            )
        alpha = self._setting("alpha_pattern", "lora_alpha", target)
        return rank, alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

    def _setting(self, patterns: str, default: str, target: str) -> float:
        for pattern, value in (self.config.get(patterns) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", target):
                return float(value)
        return float(self.config[default])


def _config(dump: Dump) -> dict[str, Any]:
    file = dump.only_file
    source = file.sibling(ADAPTER_CONFIG) if file else dump.side_files.get(ADAPTER_CONFIG)
    if source is None:
        raise FormatError(f"it has no {ADAPTER_CONFIG}, which holds the scale")
    config = parse_json(read_header(source, 0, source.size))
    if config.get("peft_type") != "LORA":
        raise FormatError(f"its peft_type is {config.get('peft_type')}; only LoRA can be merged")
    if used := next((name for name in peft.NOT_PLAIN_LORA if config.get(name)), None):
        raise FormatError(f"it uses {used}, which cannot be merged here")
    _check_start(str(config.get("init_lora_weights")))
    return config


def _check_start(start: str) -> None:
    """Some initialisations move a part of each base weight into the adapter."""
    name = start.lower().partition("_niter_")[0]
    if name in peft.STARTS_THAT_KEEP_THE_BASE:
        return
    does = "changes" if name in peft.STARTS_THAT_CHANGE_THE_BASE else "may change"
    advice = (
        "give the base as it was after that step as EXPECTED, and set init_lora_weights to true"
        f" in a copy of {ADAPTER_CONFIG}"
    )
    if name in peft.STARTS_THAT_PEFT_CONVERTS:
        advice = "save it as a plain LoRA, with peft's path_initial_model_for_weight_conversion"
    raise FormatError(f"it was initialised by {start}, which {does} the base's weights; {advice}")

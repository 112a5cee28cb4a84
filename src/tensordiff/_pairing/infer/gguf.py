"""A Hugging Face model against its GGUF: llama.cpp's names and transforms are required."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tensordiff._base.errors import require
from tensordiff._base.phrases import counted, some
from tensordiff._conventions import llama_cpp
from tensordiff._conventions.modules import SAME_MODULE
from tensordiff._model.dump import Dump, Item, Transform
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice, Staged
from tensordiff._pairing.members import Members, Sides
from tensordiff._pairing.request import Request
from tensordiff._quantized.configs import Configs
from tensordiff._tensor import dtypes, views
from tensordiff._tensor.tensor import ArrayTensor, Tensor


def gguf_fields(members: Members, dump: Dump) -> dict[str, Item]:
    """The plain values of a side's GGUF files."""
    files = {name for name, file in dump.files.items() if file.format == "GGUF"}
    return {
        key: item
        for key, item in (members.items() if files else ())
        if isinstance(item, Item) and item.file in files and not item.error
        if not isinstance(item.leaf, Tensor)
    }


def pair_gguf(sides: Sides, request: Request) -> Staged[Sides]:
    if not request.options.auto_pair:
        return Staged(sides)
    in_expected = gguf_fields(sides.expected, request.expected)
    in_actual = gguf_fields(sides.actual, request.actual)
    if bool(in_expected) == bool(in_actual):
        return Staged(sides)
    expected, actual = dict(sides.expected), dict(sides.actual)
    if in_expected:
        conversion = _Conversion(expected, actual, request.actual, in_expected)
    else:
        conversion = _Conversion(actual, expected, request.expected, in_actual)
    notices = list(conversion.run())
    return Staged(replace(sides, expected=expected, actual=actual), notices)


class _Conversion:
    """Gives the GGUF's tensors the source's keys, and the source's tensors the GGUF's layout."""

    def __init__(
        self, gguf: Members, source: Members, dump: Dump, fields: Mapping[str, Item]
    ) -> None:
        self._gguf, self._source, self._fields = gguf, source, fields
        named = [key for key, item in fields.items() if item.inner == llama_cpp.ARCHITECTURE]
        self._prefix = named[0].removesuffix(llama_cpp.ARCHITECTURE) if len(named) == 1 else ""
        self._architecture = str(fields[named[0]].leaf) if len(named) == 1 else ""
        self._file = next(iter(dump.files), None)
        config = Configs(dump).beside(self._file)
        config = {**config, **config.get("text_config", {})}
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        self._rope = rope.get("full_attention", rope)
        self._config = {**config, **self._rope}

    def run(self) -> Iterator[Notice]:
        gguf, architecture = require("gguf", "gguf"), self._architecture
        known = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
        if architecture not in known:
            yield Notice(
                Code.UNKNOWN_CONVERSION,
                f"the gguf package has no names for the architecture {architecture!r}",
            )
            return
        layers = {n for key in self._gguf for n in re.findall(r"blk\.(\d{1,4})\.", key)}
        table = gguf.get_tensor_name_map(known[architecture], max(map(int, layers), default=0) + 1)
        yield from self._pair_tensors(table)
        if architecture not in llama_cpp.CHECKED:
            yield Notice(
                Code.UNKNOWN_CONVERSION,
                f"the transforms that llama.cpp needs for {architecture} were not checked",
            )
        if self._config:
            yield from self._pair_fields()
        else:
            yield Notice(
                Code.UNKNOWN_CONVERSION,
                "there is no config.json, so rope base, norm eps and heads were not checked",
            )

    def _pair_tensors(self, table: Any) -> Iterator[Notice]:
        def name_of(name: str) -> str | None:
            for stem in ("", "model.", "transformer."):
                if found := table.get_name(stem + name, try_suffixes=(".weight", ".bias")):
                    return self._prefix + found
            return None

        stored, paired = dict(self._gguf), 0
        experts: dict[str, set[int]] = {}
        for key, item in list(self._source.items()):
            if (
                not (isinstance(item, Item) and isinstance(item.leaf, Tensor))
                or item.owner is not None
            ):
                continue
            name = item.inner or key
            name = name if key == item.key else key  # a rename of the user's
            for its_key, part, target, index in _parts_of(key, name, item, name_of):
                found = stored.get(target or "")
                if not (target and isinstance(found, Item)) or (
                    its_key in stored and its_key != target
                ):
                    continue
                if index is not None:
                    if not (
                        isinstance(found.leaf, Tensor) and index < (found.leaf.shape or (0,))[0]
                    ):
                        continue
                    experts.setdefault(target, set()).add(index)
                    found = found.after(
                        Transform("part", f"expert {index}"), views.select(found.leaf, 0, index)
                    )
                if its_key != key:
                    self._split_source(key, item, name, name_of)
                self._gguf.pop(target, None)
                self._gguf[its_key], self._source[its_key] = (
                    found,
                    self._as_gguf_needs(part, target, found),
                )
                paired += 1
        for target, taken in experts.items():
            self._keep_other_experts(target, stored[target], taken)
        yield Notice(
            Code.INFERRED,
            f"--auto-pair paired {counted(paired, 'tensor')} by GGUF's {self._architecture} names",
        )

    def _split_source(
        self, key: str, item: Item, name: str, name_of: Callable[[str], str | None]
    ) -> None:
        """All halves of a fused tensor stay, so that one without a partner is reported."""
        if self._source.pop(key, None):
            self._source.update(
                (its_key, part) for its_key, part, _, _ in _parts_of(key, name, item, name_of)
            )

    def _keep_other_experts(self, key: str, stacked: Any, taken: set[int]) -> None:
        for index in sorted(set(range(stacked.leaf.shape[0])) - taken):
            part = views.select(stacked.leaf, 0, index)
            self._gguf[f"{key}[{index}]"] = stacked.after(
                Transform("part", f"expert {index}"), part
            )

    def _as_gguf_needs(self, item: Item, target: str, found: Item) -> Item:
        tensor, architecture = item.leaf, self._architecture
        if not isinstance(tensor, Tensor) or not tensor.shape:
            return item
        if architecture in llama_cpp.INTERLEAVES_Q_AND_K and (
            role := re.search(r"\.attn_([qk])\.", target)
        ):
            heads = self._heads(role[1])
            # Meta's own checkpoints, with `wq` and `wk`, are interleaved already.
            if heads and tensor.shape[0] % (2 * heads) == 0 and "_proj" in item.key:
                order = views.regrouping(tensor.shape[0], [heads, 2, -1, 1])
                return item.after(
                    Transform("required", "interleaved, as llama.cpp needs"),
                    views.Reordered(tensor, 0, order),
                )
        if architecture in llama_cpp.ADDS_1_TO_NORMS and item.key.endswith("norm.weight"):
            plus_1 = views.recast(tensor, dtypes.named("float32"), offset=1.0)
            return item.after(Transform("required", "plus 1, as llama.cpp needs"), plus_1)
        if architecture in llama_cpp.TRANSPOSES_CONV1D and re.search(
            r"\.c_(attn|proj|fc)\.weight$", item.key
        ):
            return item.after(
                Transform("required", "transposed, as llama.cpp needs"), views.transpose(tensor)
            )
        return item

    def _field(self, name: str) -> Any:
        item = self._fields.get(f"{self._prefix}{self._architecture}.{name}")
        return item and item.leaf

    def _heads(self, role: str) -> int | None:
        query = self._config.get("num_attention_heads") or self._field("attention.head_count")
        shared = self._config.get("num_key_value_heads") or self._field("attention.head_count_kv")
        heads = query if role == "q" else shared or query
        return heads if type(heads) is int and heads > 0 else None

    def _pair_fields(self) -> Iterator[Notice]:
        """Each becomes an entry, with the config's value on the source's side."""
        # What llama.cpp takes where a field is absent.
        defaults = {
            "rope.freq_base": 10_000.0,
            "attention.head_count_kv": self._field("attention.head_count"),
        }
        gguf_file, absent = next(iter(self._fields.values())).file, []
        for field, names in llama_cpp.FIELDS.items():
            name = next(
                (name for name in names if type(self._config.get(name)) in (int, float)), None
            )
            key = f"{self._prefix}{self._architecture}.{field}"
            if name is None:
                continue
            if key not in self._fields and defaults.get(field) is None:
                absent.append(name)
                continue
            item = self._gguf.setdefault(
                key, Item(f"{key} (absent)", defaults.get(field), gguf_file)
            )
            value = self._config[name]
            if isinstance(item, Item) and type(item.leaf) is float:
                value = item.leaf if np.float32(value) == np.float32(item.leaf) else float(value)
            self._source[key] = Item(f"config.json: {name}", value, self._file)

        if absent:
            yield Notice(
                Code.UNKNOWN_CONVERSION,
                f"the GGUF has no field to check against the config's {some(absent)}",
            )
        if self._architecture == "llama" and self._config.get("rope_type") == "llama3":
            key = f"{self._prefix}rope_freqs.weight"
            self._source[key] = Item(
                "config.json: rope_scaling", _llama3_rope_factors(self._config), self._file
            )


def _parts_of(
    key: str, name: str, item: Item, name_of: Callable[[str], str | None]
) -> Iterator[tuple[str, Item, str | None, int | None]]:
    """Each part's key and item, GGUF's name for it, and its place among stacked experts."""
    if not (expert := llama_cpp.EXPERT.fullmatch(name)):
        yield key, item, name_of(name), None
        return
    layer, index, role = (
        expert[1],
        expert[2] and int(expert[2]),
        SAME_MODULE.get(expert[3], expert[3]),
    )
    if role != "gate_up_proj" or not (isinstance(item.leaf, Tensor) and len(item.leaf.shape) == 3):
        yield (
            key,
            item,
            name_of(f"{layer}.mlp.experts.{role}.weight"),
            None if expert[2] is None else int(index),
        )
        return
    rows = item.leaf.shape[1]
    for half, span in (("gate_proj", (0, rows // 2)), ("up_proj", (rows // 2, rows))):
        part = item.after(Transform("part", half), views.narrow(item.leaf, 1, *span))
        yield (
            key.replace("gate_up_proj", half),
            part,
            name_of(f"{layer}.mlp.experts.{half}.weight"),
            None,
        )


def _llama3_rope_factors(config: Mapping[str, Any]) -> Tensor:
    """By how much Llama 3 slows each rotary frequency. A GGUF holds them as a tensor."""
    size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    wavelengths = 2 * math.pi * config.get("rope_theta", 1e4) ** (np.arange(0, size, 2) / size)
    low, high = config.get("low_freq_factor", 1.0), config.get("high_freq_factor", 4.0)
    turns = config.get("original_max_position_embeddings", 8192) / wavelengths
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return ArrayTensor((1 / ((1 - kept) / config.get("factor", 8.0) + kept)).astype(np.float32))

"""Takes a source's keys apart, into what the tables of names are looked up by."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import NamedTuple

from tensordiff._conventions.gguf import names
from tensordiff._model.dump import Item

from .settings import Settings


class SourceName(NamedTuple):
    module: str  # as the tables have it, such as `*.mlp.experts.#.up_proj`
    suffix: str
    layer: int | None = None
    expert: int | None = None
    is_draft: bool = False  # its layer serves multi-token prediction

    def in_gguf(self, target: str) -> str:
        block = "" if self.layer is None else f"blk.{self.layer}."
        return block + (target if names.WHOLE_NAME.fullmatch(target) else f"{target}.{self.suffix}")


def unwrapped(key: str, item: Item, in_gguf: Container[str]) -> str:
    """The key within the language model. A rename counts, unless it is to GGUF's own name."""
    name = (item.inner or item.key) if key == item.key or key in in_gguf else key
    return names.WRAPPERS.sub("", name, count=1)


def source_names(
    source: Mapping[str, Item], in_gguf: Container[str], settings: Settings
) -> dict[str, SourceName]:
    bare = {key: unwrapped(key, item, in_gguf) for key, item in source.items()}
    numbers = [int(match[1]) for name in bare.values() if (match := names.LAYER.fullmatch(name))]
    layers = settings.layers or max(numbers, default=-1) + 1
    drafts = range(layers, layers + settings.draft_layers)
    return {key: _taken_apart(name, drafts) for key, name in bare.items()}


def _taken_apart(name: str, drafts: range) -> SourceName:
    stem, _, last = name.rpartition(".")
    module, suffix = (stem, names.SUFFIXES[last]) if last in names.SUFFIXES else (name, "weight")
    if match := names.DRAFT_LAYER.fullmatch(module):
        layer, is_draft = drafts.start + int(match[1] or 0), True
    elif match := names.LAYER.fullmatch(module):
        layer, is_draft = int(match[1]), int(match[1]) in drafts
    else:
        return SourceName(module, suffix)
    if expert := names.NUMBERED_EXPERT.fullmatch(match[2]):
        return SourceName(f"*.{expert[1]}.#{expert[3]}", suffix, layer, int(expert[2]), is_draft)
    return SourceName(f"*.{match[2]}", suffix, layer, None, is_draft)

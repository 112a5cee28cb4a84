"""The layers that a config leaves alone by a part of their name, as transformers reads it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase

from .declared import Declared
from .layers import block_of, starts_and_ends_of, starts_like, tail_of

_LISTS = ("modules_to_not_convert", "ignored_layers", "llm_int8_skip_modules")


class Skipped:
    def __init__(self, declared: Declared) -> None:
        settings = declared.settings
        self._lists = {name.rstrip("."): key for key in _LISTS for name in settings.names(key)}
        dynamic = settings.table("dynamic")  # GPTQModel's
        self._not_dynamic = [each.removeprefix("-:") for each in dynamic if each.startswith("-:")]
        self._blocks = declared.model.get("num_hidden_layers")

    def naming(self, layer: str) -> Iterator[tuple[str, str]]:
        """Each setting that surely stands for the layer, with its entry."""
        names = sorted(starts_and_ends_of(layer) & self._lists.keys()) if self._lists else ()
        return ((self._lists[name], name) for name in names)

    def may_name(self, layer: str) -> bool:
        block = block_of(layer)
        if block is not None and type(self._blocks) is int and block >= self._blocks:
            return True  # it is for multi-token prediction, and most loaders pass it over
        is_listed = any(_may_stand_for(name, layer) for name in self._lists)
        return is_listed or any(starts_like(layer, pattern) for pattern in self._not_dynamic)


def _may_stand_for(name: str, layer: str) -> bool:
    """As whole parts of it, as a pattern, or as the name that its block has in memory."""
    with suppress(re.error):
        if re.match(rf"(?:{name})(\.|$)", layer):
            return True
    parts = name if block_of(name) is None else tail_of(name)
    return fnmatchcase(f".{layer}.", f"*.{parts}.*")

"""The layers that a config leaves alone by a part of their name, as transformers reads it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase

from .declared import Declared
from .layers import block_of, may_be_renamed, starts_and_ends_of, starts_like, tail_of

_LISTS = ("modules_to_not_convert", "ignored_layers", "llm_int8_skip_modules")
_OF_THE_LANGUAGE_MODEL = re.compile(r"((model|language_model)\.){1,2}layers\.\d")


class Skipped:
    def __init__(self, declared: Declared) -> None:
        settings = declared.settings
        self._lists = {name.rstrip("."): key for key in _LISTS for name in settings.names(key)}
        dynamic = settings.table("dynamic")  # GPTQModel's
        self._not_dynamic = [each.removeprefix("-:") for each in dynamic if each.startswith("-:")]
        self._layers = declared.layers
        text_config = declared.model.get("text_config")
        language = text_config if isinstance(text_config, dict) else declared.model
        self._blocks = language.get("num_hidden_layers")

    def naming(self, layer: str) -> Iterator[tuple[str, str]]:
        """Each setting that surely stands for the layer, with its entry."""
        names = sorted(starts_and_ends_of(layer) & self._lists.keys()) if self._lists else ()
        return ((self._lists[name], name) for name in names)

    def may_name(self, layer: str) -> bool:
        return (
            self._predicts_further_tokens(layer)
            or any(self._may_stand_for(name, layer) for name in self._lists)
            or any(starts_like(layer, pattern) for pattern in self._not_dynamic)
        )

    def _predicts_further_tokens(self, layer: str) -> bool:
        """Such blocks follow the language model's last, and most loaders pass them over."""
        block = block_of(layer) if _OF_THE_LANGUAGE_MODEL.match(layer) else None
        return block is not None and type(self._blocks) is int and block >= self._blocks

    def _may_stand_for(self, name: str, layer: str) -> bool:
        """As whole parts of it, as a pattern, or as the name that its block has in memory."""
        with suppress(re.error):
            if re.match(rf"(?:{name})(\.|$)", layer):
                return True
        is_of_memory = block_of(name) is not None and not self._layers.has_module(name)
        parts = tail_of(name) if is_of_memory and may_be_renamed(name, layer) else name
        return fnmatchcase(f".{layer}.", f"*.{parts}.*")

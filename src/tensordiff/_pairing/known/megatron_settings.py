"""What a Megatron checkpoint's args, or a config.json on either side, declare."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tensordiff._conventions import megatron
from tensordiff._model.dump import Item
from tensordiff._pairing.members import first_item
from tensordiff._pairing.model_config import language_config

from .side import Side


class QueryGroup(NamedTuple):
    """The rows of one group in a fused weight: those of its queries, its key and its value."""

    queries: int
    key: int
    value: int


class Settings:
    def __init__(self, own: Side, other: Side) -> None:
        self._own, self._other = own, other
        self._keys = {m["name"]: k for k in own.members if (m := megatron.ARGUMENT.fullmatch(k))}
        self._args: dict[str, Any] = {
            name: first_item(own.members[key]).leaf for name, key in self._keys.items()
        }
        if self._args.get("group_query_attention") is False:  # then its count is a stale default
            self._keys.pop("num_query_groups", None)
            self._args["num_query_groups"] = self._args.get("num_attention_heads")
        config = language_config(other.dump) or language_config(own.dump)
        rope = config.get("rope_parameters")
        self._config = {**config, **rope} if isinstance(rope, dict) else config

    def count(self, *names: str) -> int | None:
        """The first that is a positive whole number, from the args or else from the config."""
        values = (table.get(name) for table in (self._args, self._config) for name in names)
        return next((value for value in values if type(value) is int and value > 0), None)

    @property
    def query_group(self) -> QueryGroup | None:
        heads, width = self.count("num_attention_heads"), self.count("hidden_size")
        groups = self.count("num_query_groups", "num_key_value_heads") or heads
        size = self.count("kv_channels", "head_dim") or (heads and width and width // heads)
        if not (heads and groups and size) or heads % groups:
            return None
        return QueryGroup(heads // groups * size, size, size)

    @property
    def ties_the_head(self) -> bool:
        return self._config.get("tie_word_embeddings") is True

    def is_padding(self, rows: int, tokens: int, ranks: int) -> bool:
        """Whether Megatron makes just so many rows for a vocabulary of that size."""
        multiple = self.count("make_vocab_size_divisible_by") or megatron.VOCABULARY_MULTIPLE
        multiple *= self.count("tensor_model_parallel_size") or ranks
        has_more_tokens = (self.count("vocab_size") or 0) > tokens
        return tokens < rows == -(-tokens // multiple) * multiple and not has_more_tokens

    def pair_with_the_config(self) -> None:
        """Each of the args that the config has a word for becomes an entry with that value."""
        config = {"rope_interleaved": False, **self._config} if self._config else {}
        for name, in_config in megatron.SETTINGS.items():
            value, key = config.get(in_config), self._keys.get(name)
            declared = self._args.get(name)
            if key and isinstance(value, int | float) and isinstance(declared, int | float):
                is_same = np.float32(value) == np.float32(declared)
                item = Item(f"config.json: {in_config}", declared if is_same else value, None)
                self._other.members.setdefault(key, item)

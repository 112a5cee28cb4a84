"""The layers of a checkpoint, and the ways in which a config names them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cached_property, lru_cache

from tensordiff._base.errors import FormatError

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
_OF_ANOTHER_TOWER = re.compile(r"vision|visual|image|audio|speech")


def layer_of(key: str) -> str:
    """The module that holds a tensor, without the file or the containers around it."""
    return key.rpartition("/")[2].rpartition(".")[0]


def role_of(layer: str) -> str:
    """What the same layer of every block has in common."""
    return _NUMBER.sub("#", layer)


def is_class(target: str) -> bool:
    """Such as `Linear`. The tensors do not show a module's class."""
    return target.isidentifier() and target[0].isupper()


def matches(layer: str, target: str) -> bool:
    """As compressed-tensors reads a target: a whole name, or `re:` and a pattern for its start."""
    return starts_like(layer, target[3:]) if target.startswith("re:") else layer == target


def starts_like(layer: str, pattern: str) -> bool:
    return _compiled(pattern).match(layer) is not None


@lru_cache(maxsize=4096)
def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise FormatError(f"its config's pattern {pattern!r} is not valid: {error}") from None


class Layers:
    """A config names modules as they are in memory. transformers saves some under other names."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._keys = keys

    @cached_property
    def _names(self) -> set[str]:
        return {layer_of(key) for key in self._keys}

    @cached_property
    def _modules(self) -> set[str]:
        return {part for layer in self._names for part in starts_and_ends_of(layer)}

    def has_module(self, name: str) -> bool:
        """Whether a layer's name starts or ends with these parts."""
        return name in self._modules

    def may_be(self, layer: str, target: str) -> bool:
        """Also where the target names no layer of the files, and ends as this one does."""
        if target.startswith("re:") or target in self._names:
            return matches(layer, target)
        return tail_of(layer) == tail_of(target) and may_be_renamed(target, layer)

    def is_idle(self, target: str) -> bool:
        if target.startswith("re:"):
            return not any(matches(layer, target) for layer in self._names)
        return target not in self._names


def may_be_renamed(name: str, layer: str) -> bool:
    """Saving never moves a block between the language model and a tower for images or sound."""
    if block_of(name) is None:
        return True
    return bool(_OF_ANOTHER_TOWER.search(name)) == bool(_OF_ANOTHER_TOWER.search(layer))


def starts_and_ends_of(layer: str) -> set[str]:
    """`a`, `a.b`, `a.b.c`, `b.c` and `c`, for `a.b.c`."""
    parts = layer.split(".")
    return {".".join(cut) for at in range(len(parts)) for cut in (parts[: at + 1], parts[at:])}


def block_of(layer: str) -> int | None:
    number = _NUMBER.search(layer)
    return int(number[0][:9]) if number else None


def tail_of(name: str) -> str:
    """From the number of its block on; without one, its last part."""
    number = _NUMBER.search(name)
    return name[number.start() :] if number else name.rpartition(".")[2]

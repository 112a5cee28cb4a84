"""The list of everything that an input holds. A verdict needs an account of all of it."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from enum import Enum

from tensordiff._base.records import NamedTuple


class Kind(Enum):
    FILE = "file"
    KEY = "key"
    METADATA = "metadata key"
    PROGRAM = "program"
    REPLICAS = "replicated key"  # its copies on the other ranks
    RESULT = "result"  # a key under which a recorded model returned a value


class Inventory:
    """Loading fills it. Later stages name its things in their notices, and never change it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.listed: dict[Kind, dict[str, None]] = {kind: {} for kind in Kind}

    def add(self, kind: Kind, names: Iterable[str]) -> None:
        self.listed[kind].update(dict.fromkeys(names))

    def opened(self, file: str) -> None:
        """From now on, what the file holds is listed in its place."""
        self.listed[Kind.FILE].pop(file, None)

    def things(self, kind: Kind, names: Iterable[str]) -> Things:
        return Things(self, kind, tuple(names))

    def all_of(self, kind: Kind) -> Things:
        return self.things(kind, self.listed[kind])


class Things(NamedTuple):
    """Some things of one kind in one input."""

    inventory: Inventory
    kind: Kind
    names: Collection[str]

"""What a file or folder holds, once its readers have run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Symbol(str):
    """An object known only by its description, such as `torch.float32` or an enum member."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


class Fault(NamedTuple):
    """Stands where something could not be read, so that it is reported and never dropped."""

    cause: str
    covers: str | None = None  # for a whole file, the prefix that its keys would have had


class Annotated(NamedTuple):
    """An object's data, and the attributes that describe it: its class, a module's settings."""

    data: Any
    attributes: dict[Any, Any]
    label: str


class Item(NamedTuple):
    """One leaf: a Tensor, a plain value or a Fault."""

    key: str  # as the dump has it, before any renaming
    leaf: Any
    file: str | None
    inner: str = ""  # the key counted from the start of its file's contents
    owner: str | None = None  # for an attribute, the key of the object that it describes
    transforms: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Skipped:
    file: str
    why: str


@dataclass
class Dump:
    name: str
    items: dict[str, Item] = field(default_factory=dict)
    raw_globs: set[str] = field(default_factory=set)  # those of --raw that matched something
    ordered: bool = False  # the items are in the order in which they were made
    skipped: list[Skipped] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    metadata: dict[str, str] = field(default_factory=dict)  # shown when it differs, never judged
    branches: dict[str, str] = field(default_factory=dict)  # what kind of container a key is
    roots: dict[str, Any] = field(default_factory=dict)  # each file's nested contents
    # Raises if a remote file has changed. Local files are checked at every read.
    recheck: Callable[[], None] | None = None

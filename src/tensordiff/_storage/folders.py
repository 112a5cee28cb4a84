"""What a search of a local or remote folder finds."""

from __future__ import annotations

from collections.abc import Callable

from tensordiff._base.records import NamedTuple
from tensordiff._outcome.codes import Code
from tensordiff._tensor.source import Source

NOT_ENTERED = "a folder of git or a cache, not entered"


class Found(NamedTuple):
    """A file, or why it cannot be opened. With a `code`, that is no error."""

    relative: str
    source: Source | None
    problem: str = ""
    code: Code | None = None


class Located(NamedTuple):
    """One file, or all below a folder. `recheck` raises if a remote one has changed since."""

    found: Source | list[Found]
    recheck: Callable[[], None] | None = None

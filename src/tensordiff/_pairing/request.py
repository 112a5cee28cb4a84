"""What every stage of the pairing may consult."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .._core.dump import Dump
from .._core.notices import Caution
from .._core.options import Options
from .config import Rule


class Request(NamedTuple):
    expected: Dump
    actual: Dump
    options: Options
    rules: Sequence[Rule]
    adapter: Dump | None = None


def idle(places: Sequence[str], used: set[str]) -> list[Caution]:
    """A word for each rule or flag that had no effect."""
    return [Caution(f"{place} matches no key") for place in places if place not in used]

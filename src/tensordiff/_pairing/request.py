"""What every stage of the pairing may consult."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensordiff._model.dump import Dump
from tensordiff._options.config import Rule
from tensordiff._options.options import Options
from tensordiff._outcome.notices import Caution


class Request(NamedTuple):
    expected: Dump
    actual: Dump
    options: Options
    rules: Sequence[Rule]
    adapter: Dump | None = None


def idle(places: Sequence[str], used: set[str]) -> list[Caution]:
    """A word for each rule or flag that had no effect."""
    return [Caution(f"{place} matches no key") for place in places if place not in used]

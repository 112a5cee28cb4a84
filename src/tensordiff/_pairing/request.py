"""What every stage of the pairing may consult."""

from __future__ import annotations

from collections.abc import Sequence

from tensordiff._base.records import NamedTuple
from tensordiff._base.urls import redacted
from tensordiff._model.dump import Dump
from tensordiff._options.config import Rule
from tensordiff._options.options import Options
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice

from .members import Match, items_of


class Request(NamedTuple):
    expected: Dump
    actual: Dump
    options: Options
    rules: Sequence[Rule]
    adapter: Dump | None = None

    @property
    def dumps(self) -> tuple[Dump, Dump]:
        return self.expected, self.actual

    def left_out(self, code: Code, why: str, matches: Sequence[Match]) -> Notice:
        """The notice that a stage owes for taking these matches out."""
        in_expected = (item for m in matches if m.expected for item in items_of(m.expected))
        in_actual = (item for m in matches if m.actual for item in items_of(m.actual))
        things = (*self.expected.things_in(in_expected), *self.actual.things_in(in_actual))
        return Notice(code, why, count=len(matches), settles=things)


def idle(places: Sequence[str], used: set[str]) -> list[Notice]:
    """A word for each rule or flag that had no effect."""
    unused = (place for place in places if place not in used)
    return [Notice(Code.IDLE_OPTION, f"{redacted(place)} matches no key") for place in unused]

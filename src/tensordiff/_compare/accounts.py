"""What became of the keys that the judge was given, as notices for the verdict."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from tensordiff._base.phrases import counted
from tensordiff._model.dump import Dump
from tensordiff._model.pair import Pair
from tensordiff._model.results import Entry, Side
from tensordiff._outcome.codes import Code, Fate
from tensordiff._outcome.notices import Notice
from tensordiff._pairing.request import Request

from .case import Case


class Accounts:
    def __init__(self, request: Request) -> None:
        self._dumps = request.dumps
        self._pairs = defaultdict[tuple[Code, str], list[Pair]](list)
        self.elements_judged = [0.0, 0.0]  # of each side, as its files hold them
        self.knows_all_sizes = True

    def add(self, pair: Pair, case: Case) -> None:
        """`case` is that of the pair's worst copy."""
        self.set_aside(pair, _code_of(case))
        if case.printed and not case.printed.has_extents:
            self.knows_all_sizes = False
        elif (ruling := case.ruling) and (tensors := pair.tensors):
            in_expected, in_actual = pair.stands_for or (tensors[0].size, tensors[0].size)
            self.elements_judged[0] += in_expected * ruling.share
            self.elements_judged[1] += in_actual * ruling.share

    def set_aside(self, pair: Pair, code: Code, why: str = "") -> None:
        self._pairs[code, why].append(pair)

    def notices(self) -> Iterator[Notice]:
        """Asked for once. It lets go of the pairs."""
        while self._pairs:
            code, why = next(iter(self._pairs))
            pairs = self._pairs.pop((code, why))
            copies = [copy for pair in pairs for copy in pair.copies]
            sides = (
                [copy.expected for copy in copies if copy.expected],
                [copy.actual for copy in copies if copy.actual],
            )
            keys, results = zip(*map(Dump.things_in, self._dumps, sides), strict=True)
            # A port may return more than its reference, and never less.
            settles = (*keys, *(results[1:] if code is Code.LONE_VALUE else results))
            is_harmless = code.fate is Fate.HARMLESS_DIFFERENCE
            named = tuple(pair.key for pair in pairs) if is_harmless else ()
            yield Notice(code, why, keys=named, count=len(pairs), settles=settles)


def _code_of(case: Case) -> Code:
    if case.error:
        return Code.UNREADABLE
    if case.failed:
        return Code.DIFFERS
    if case.status in ("equal", "close"):
        return Code.AGREES
    return Code.ALLOWED if case.pair.is_allowed_alone else Code.LONE_VALUE


def trouble_in(entries: Sequence[Entry], both_hold_tensors: bool) -> list[Notice]:
    """An unreadable entry, or a comparison that has compared nothing."""
    if causes := list(dict.fromkeys(entry.error for entry in entries if entry.error)):
        more = f" (and {counted(len(causes) - 1, 'more error')})" if causes[1:] else ""
        return [Notice(Code.TROUBLE, causes[0] + more)]
    if any(entry.failed for entry in entries):
        return []
    if not any(entry.expected and entry.actual for entry in entries):
        return [Notice(Code.TROUBLE, "nothing to compare: no selected key is on both sides")]
    tensors = [e for e in entries if _has_elements(e.expected) or _has_elements(e.actual)]
    if both_hold_tensors and tensors and not any(e.expected and e.actual for e in tensors):
        text = "no tensor was compared: both sides hold some, but none under the same key"
        return [Notice(Code.TROUBLE, text)]
    return []


def _has_elements(side: Side | None) -> bool:
    return side is not None and side.shape is not None and 0 not in side.shape

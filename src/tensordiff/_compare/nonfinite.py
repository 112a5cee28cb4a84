"""NaN and infinity that both sides share. They agree, but they show nothing."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from tensordiff._base.phrases import counted, some
from tensordiff._model.results import Entry
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice

from .case import Case


def shares_nan(entry: Entry) -> bool:
    if "values" in entry.reasons or not (entry.expected and entry.actual):
        return False
    if entry.stats:
        return bool(entry.stats.expected_nan and entry.stats.actual_nan)
    value = entry.expected.value
    return any(part != part for part in (value if isinstance(value, list) else [value]))


def has_no_finite_pair(case: Case, entry: Entry) -> bool:
    """A plain infinity, or an object's setting of NaN, is a choice and not a result."""
    if entry.failed or not (entry.expected and entry.actual):
        return False
    if stats := entry.stats:
        return 0 < stats.count <= stats.expected_nan + stats.expected_inf
    value = entry.expected.value
    parts = value if isinstance(value, list) else [value]
    return bool(parts) and all(part != part for part in parts) and case.pair.items[0].owner is None


def ruined_in_both(cases: Sequence[Case]) -> set[str]:
    """The keys of the values of two runs in which both have NaN, or infinities that are no mask."""
    from tensordiff._activations.overflow import Counted, Ruin

    values = []
    for case in cases:
        if case.tally and case.pair.tensors:
            found = case.tally.nonfinite
            nan = min(found.expected_nan, found.actual_nan)
            inf = min(found.expected_inf, found.actual_inf)
            values.append(Counted(case.pair.key, case.pair.call, case.pair.tensors[1], nan, inf))
    ruin = Ruin(values)
    return {value.key for value in values if ruin.is_ruined(value)}


def fail_from_the_overflow(cases: Sequence[Case], ruined: Collection[str]) -> None:
    """Under --no-equal-nan, NaN that follows from an earlier infinity is a fault from there on."""
    at, first = next((at, case) for at, case in enumerate(cases) if case.has_diverged)
    if first.pair.policy.equal_nan or first.pair.key not in ruined:
        return
    for case in cases[:at]:
        if case.pair.key in ruined and not case.pair.policy.equal_nan:
            case.status, case.failed, case.reasons = "different", True, ("values",)


class NonFinitePairs:
    def __init__(self) -> None:
        self._wholly: list[str] = []
        self._partly: list[str] = []

    def look_at(self, case: Case, entry: Entry) -> None:
        if has_no_finite_pair(case, entry):
            self._wholly.append(entry.key)
        elif shares_nan(entry):
            self._partly.append(entry.key)

    def notices(self) -> Iterator[Notice]:
        if self._wholly:
            text = (
                f"no number was compared in {some(self._wholly)}, since both sides hold only NaN"
                " or infinity there; fix their cause, or --exclude them"
            )
            label = f"no finite values in {counted(len(self._wholly), 'entry', 'entries')}"
            yield Notice(Code.NO_FINITE_VALUES, text, keys=tuple(self._wholly), label=label)
        if self._partly:
            text = (
                f"NaN on both sides, taken as equal (--no-equal-nan fails it): {some(self._partly)}"
            )
            yield Notice(Code.NOTE, text)

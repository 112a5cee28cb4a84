"""The one function that decides whether a command passes."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from enum import StrEnum

from tensordiff._base.phrases import counted, some
from tensordiff._base.records import record

from .codes import Code, Fate
from .inventory import Inventory, Kind
from .notices import Notice, sentences


class Verdict(StrEnum):
    PASS = "pass"
    UNDECIDED = "undecided"
    FAIL = "fail"
    ERROR = "error"


_EXIT_CODES = {Verdict.PASS: 0, Verdict.FAIL: 1, Verdict.ERROR: 2, Verdict.UNDECIDED: 3}


_MOST_KEYS = 1000  # that a report lists for one notice


@record
class Undecided:
    """Something that matters and could not be judged. The text says what would decide it."""

    code: str
    key: str | None
    text: str


@record
class Outcome:
    """Only `decide` makes one."""

    verdict: Verdict
    notices: tuple[Notice, ...]
    strict: bool
    allows_undecided: bool

    @property
    def exit_code(self) -> int:
        is_allowed = self.verdict is Verdict.UNDECIDED and self.allows_undecided
        return 0 if is_allowed else _EXIT_CODES[self.verdict]

    @property
    def ok(self) -> bool:
        return self.exit_code == 0

    @property
    def trouble(self) -> str | None:
        return next((notice.text for notice in self.notices if notice.code is Code.TROUBLE), None)

    def with_fate(self, *fates: Fate) -> list[Notice]:
        return list(dict.fromkeys(each for each in self.notices if each.code.fate in fates))

    @property
    def remarks(self) -> list[Notice]:
        """The notices that tell of no problem."""
        of_problems = Fate.ERROR, Fate.DIFFERS, Fate.UNDECIDED, Fate.HARMLESS_DIFFERENCE
        return [notice for notice in self.notices if notice.code.fate not in of_problems]

    @property
    def undecided(self) -> tuple[Undecided, ...]:
        found = self.with_fate(Fate.UNDECIDED)
        return tuple(
            Undecided(notice.code.value, key, *sentences([notice]))
            for notice in found
            for key in notice.keys[:_MOST_KEYS] or [None]
        )

    def labels(self, *fates: Fate) -> tuple[str, ...]:
        return tuple(dict.fromkeys(each.label for each in self.with_fate(*fates) if each.label))

    @property
    def caveats(self) -> tuple[str, ...]:
        """The labels of notices that only inform, and yet belong in the verdict line."""
        labels = (each.label for each in self.notices if each.code.fate is None)
        return tuple(dict.fromkeys(filter(None, labels)))

    def with_trouble(self, cause: str) -> Outcome:
        return decide((), [Notice(Code.TROUBLE, cause), *self.notices], self.strict)


def decide(
    inventories: Iterable[Inventory],
    notices: Sequence[Notice],
    strict: bool = False,
    allow_undecided: bool = False,
) -> Outcome:
    """The worst fate of anything in the inputs. What no notice settles is undecided."""
    notices = [*notices, *_unaccounted(inventories, notices)]
    fates = {notice.code.fate for notice in notices}
    if Fate.ERROR in fates:
        verdict = Verdict.ERROR
    elif Fate.DIFFERS in fates or (strict and Fate.HARMLESS_DIFFERENCE in fates):
        verdict = Verdict.FAIL
    elif Fate.UNDECIDED in fates:
        verdict = Verdict.UNDECIDED
    else:
        verdict = Verdict.PASS
    # A report must not keep the inventories alive.
    return Outcome(
        verdict, tuple(replace(notice, settles=()) for notice in notices), strict, allow_undecided
    )


def trouble(cause: str) -> Outcome:
    """Of a command that could not run."""
    return decide((), [Notice(Code.TROUBLE, cause)])


def _unaccounted(inventories: Iterable[Inventory], notices: Sequence[Notice]) -> Iterator[Notice]:
    settled: dict[tuple[Inventory, Kind], list[Collection[str]]] = {}
    for notice in notices:
        if notice.code.fate is not None:
            for things in notice.settles:
                settled.setdefault((things.inventory, things.kind), []).append(things.names)
    for inventory in inventories:
        for kind, names in inventory.listed.items():
            known = set[str]().union(*settled.get((inventory, kind), ()))
            if left := [name for name in names if name not in known]:
                how_many = counted(len(left), kind.value)
                yield Notice(
                    Code.UNACCOUNTED,
                    f"tensordiff did not judge {how_many}: {some(left)}",
                    files=(inventory.name,),
                    keys=tuple(left),
                    label=f"{how_many} not judged",
                )

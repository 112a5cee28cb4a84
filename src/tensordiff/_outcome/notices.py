"""What a stage has to say beside its result. The report carries all of it to the user."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from tensordiff._base.phrases import some

Result = TypeVar("Result")
Kind = TypeVar("Kind")


@dataclass(frozen=True, slots=True)
class Caution:
    """Something that limits what the verdict means, and the files that it holds for."""

    text: str
    files: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Discrepancy(Caution):
    """A difference that fails only under --strict. `label` stands for it in the verdict line."""

    label: str = ""


@dataclass(frozen=True, slots=True)
class LeftOut:
    """Entries that were not compared."""

    why: str
    count: int


@dataclass(frozen=True, slots=True)
class Skipped:
    """A file in which no tensors were found."""

    file: str
    why: str


@dataclass(frozen=True, slots=True)
class Suggestion:
    """Arguments to add to the command."""

    text: str
    args: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class LooksSharded(Suggestion):
    """Until its arguments are added, some tensors are only pieces."""


@dataclass(frozen=True, slots=True)
class LooksQuantized(Suggestion):
    """Until its arguments are added, some tensors are only codes."""


Notice = Caution | LeftOut | Skipped | Suggestion


class Staged(NamedTuple, Generic[Result]):
    """What a stage returns."""

    result: Result
    notices: Sequence[Notice] = ()


def of_kind(kind: type[Kind], notices: Iterable[Notice]) -> tuple[Kind, ...]:
    return tuple(dict.fromkeys(notice for notice in notices if isinstance(notice, kind)))


def left_out_counts(notices: Iterable[Notice]) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for notice in notices:
        if isinstance(notice, LeftOut):
            counts[notice.why] += notice.count
    return dict(counts)


def warning_texts(notices: Iterable[Notice]) -> tuple[str, ...]:
    """One sentence for each caution. Those that differ only in their files share one."""
    places: dict[str, list[str]] = {}
    for caution in of_kind(Caution, notices):
        named = places.setdefault(caution.text, [])
        if caution.files:
            first, *others = caution.files
            named.append(f"{first} and {len(others):,} more" if others else first)
    return tuple(f"{some(named)}: {text}" if named else text for text, named in places.items())

"""What a stage has to say beside its result, and the fields under which a report tells it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import field
from typing import Generic, NamedTuple, TypeVar

from tensordiff._base.phrases import some
from tensordiff._base.records import record

from .codes import Code, Form
from .inventory import Things


@record
class Notice:
    """Its code says what it means for the verdict. Its text is for people alone."""

    code: Code
    text: str = ""
    files: tuple[str, ...] = ()  # those that it holds for
    keys: tuple[str, ...] = ()  # the entries that it is about
    label: str = ""  # a few words that stand for it in the verdict line
    count: int = 0  # of the entries that were left out
    args: tuple[str, ...] = ()  # to add to the command
    # The things in the inputs whose fate is that of the code.
    settles: tuple[Things, ...] = field(default=(), compare=False, repr=False)


Result = TypeVar("Result")


class Staged(NamedTuple, Generic[Result]):
    """What a stage returns."""

    result: Result
    notices: Sequence[Notice] = ()


@record
class Skipped:
    """A file in which no tensors were found."""

    file: str
    why: str


@record
class Suggestion:
    """Arguments to add to the command."""

    text: str
    args: tuple[str, ...]


def has_code(code: Code, notices: Iterable[Notice]) -> bool:
    return any(notice.code is code for notice in notices)


def in_form(form: Form, notices: Iterable[Notice]) -> list[Notice]:
    """Each once."""
    return list(dict.fromkeys(notice for notice in notices if notice.code.form is form))


def skipped_files(notices: Iterable[Notice]) -> tuple[Skipped, ...]:
    return tuple(Skipped(each.files[0], each.text) for each in in_form(Form.SKIPPED, notices))


def suggestions_in(notices: Iterable[Notice]) -> tuple[Suggestion, ...]:
    return tuple(Suggestion(each.text, each.args) for each in in_form(Form.SUGGESTION, notices))


def left_out_counts(notices: Iterable[Notice]) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for notice in notices:
        if notice.code.form is Form.LEFT_OUT and notice.count:
            counts[notice.text] += notice.count
    return dict(counts)


def warning_texts(notices: Iterable[Notice]) -> tuple[str, ...]:
    return sentences(in_form(Form.WARNING, notices))


def sentences(notices: Iterable[Notice]) -> tuple[str, ...]:
    """One for each notice. Those that differ only in their files share one."""
    places: dict[str, list[str]] = {}
    for notice in notices:
        named = places.setdefault(notice.text, [])
        if notice.files:
            first, *others = notice.files
            named.append(f"{first} and {len(others):,} more" if others else first)
    return tuple(f"{some(named)}: {text}" if named else text for text, named in places.items())

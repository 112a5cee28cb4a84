"""What is wrong in a comparison, in the order in which a reader should see it.

Every renderer goes through this list. One that has no layout of its own for a topic shows the
title and the texts.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from enum import Enum, auto

from tensordiff._base.phrases import counted
from tensordiff._base.records import NamedTuple
from tensordiff._model.calls import Call
from tensordiff._model.comparison import Comparison
from tensordiff._model.results import STATUSES, Entry
from tensordiff._outcome.codes import Code, Fate
from tensordiff._outcome.notices import sentences, warning_texts

from . import describe, summary
from .side_files import side_file_texts
from .text import shell


class Topic(Enum):
    UNREADABLE = auto()
    CAUSE = auto()
    CHANGED_VALUES = auto()
    DIVERGENCE = auto()
    DIFFERENT_TENSORS = auto()
    MISSING = auto()
    UNEXPECTED = auto()
    SIDE_FILES = auto()
    OTHER_DIFFERENCES = auto()
    UNDECIDED = auto()
    HARMLESS = auto()
    NOT_ACCEPTED = auto()


class Problem(NamedTuple):
    topic: Topic
    title: str
    entries: Sequence[Entry] = ()
    texts: Sequence[str] = ()
    counts: bool = True  # against a pass; what the user has allowed is only shown


def problems(report: Comparison) -> list[Problem]:
    found = (*_of_entries(report), *_beside_entries(report))
    ranked = sorted(found, key=lambda problem: problem.topic.value)
    return [problem for problem in ranked if problem.entries or problem.texts]


def _of_entries(report: Comparison) -> Iterator[Problem]:
    by_status: dict[str, list[Entry]] = {status: [] for status in STATUSES}
    for entry in report.entries:
        by_status[entry.status].append(entry)
    errors = list(dict.fromkeys(entry.error or "" for entry in by_status["error"]))
    yield Problem(
        Topic.UNREADABLE, "Errors", by_status["error"], errors or [*filter(None, [report.trouble])]
    )
    values = [entry for entry in by_status["different"] if describe.is_plain(entry)]
    if report.divergences:  # all else that a model computed is their echo
        yield _divergences(report, by_status["different"] + by_status["missing"])
        told = {found.key for found in report.divergences}
        values = [entry for entry in values if entry.key not in told and not Call.of_key(entry.key)]
    else:
        tensors = [entry for entry in by_status["different"] if not describe.is_plain(entry)]
        yield Problem(Topic.DIFFERENT_TENSORS, "Different tensors", tensors)
    yield Problem(Topic.CHANGED_VALUES, "Changed values", values)
    yield _one_sided(report, Topic.MISSING, "Missing from actual", by_status["missing"])
    yield _one_sided(report, Topic.UNEXPECTED, "Unexpected in actual", by_status["unexpected"])


def _divergences(report: Comparison, failing: Sequence[Entry]) -> Problem:
    by_key = {entry.key: entry for entry in failing}
    entries = [by_key[found.key] for found in report.divergences]
    if not (report.trace and report.trace.replayed):
        title = f"First divergence: {entries[0].key}"
        return Problem(Topic.DIVERGENCE, title, entries, summary.divergence_text(report))
    title = f"Fed the same inputs, {counted(len(entries), 'module differs', 'modules differ')}"
    texts = [
        "; ".join([summary.module_name(found), *(finding.text for finding in found.findings)])
        for found in report.divergences
    ]
    return Problem(Topic.DIVERGENCE, title, entries, texts)


def _one_sided(report: Comparison, topic: Topic, title: str, entries: list[Entry]) -> Problem:
    if report.trace and report.trace.aligned:  # the others are to be expected, and only counted
        first = report.first_divergence and report.first_divergence.key
        entries = [entry for entry in entries if entry.failed and entry.key != first]
    fails = any(entry.failed for entry in entries)
    return Problem(
        topic, f"{title}: {len(entries):,}{'' if fails else ' (allowed)'}", entries, counts=fails
    )


def _beside_entries(report: Comparison) -> Iterator[Problem]:
    outcome = report._outcome
    has_failed = report.verdict in ("fail", "error")
    yield Problem(Topic.CAUSE, "Likely cause", texts=report.causes, counts=has_failed)
    yield Problem(Topic.SIDE_FILES, "Side files that differ", texts=side_file_texts(report))
    yield Problem(
        Topic.OTHER_DIFFERENCES,
        "Other differences",
        texts=warning_texts(outcome.with_fate(Fate.DIFFERS)),
    )
    yield Problem(
        Topic.UNDECIDED,
        "Could not be judged",
        texts=sentences(outcome.with_fate(Fate.UNDECIDED)),
        counts=not outcome.allows_undecided,
    )
    yield Problem(
        Topic.NOT_ACCEPTED,
        "Not accepted",
        texts=[
            f"{each.text}: {shell(each.args)}"
            for each in outcome.notices
            if each.code is Code.NOT_ACCEPTED
        ],
    )
    if report.strict:
        harmless = sentences(outcome.with_fate(Fate.HARMLESS_DIFFERENCE))
        yield Problem(Topic.HARMLESS, "Harmless differences, which --strict fails", texts=harmless)

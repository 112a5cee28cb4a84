"""The problems as cards of the HTML page. Each leads to its worst entries."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from tensordiff._base.phrases import counted
from tensordiff._base.records import NamedTuple
from tensordiff._model.comparison import Comparison
from tensordiff._model.results import Entry
from tensordiff._outcome.codes import Fate

from . import describe, summary
from .folding import fold
from .groups import grouped, headline, rule_for
from .problems import Problem, Topic, problems
from .sources import Quote, quotes

_CAUSES = 6  # cards for one problem
_LINKS = 3  # on one card
_TEXTS = 200

WRONG = "What is wrong"
UNDECIDED = "What could not be judged"
_ALLOWED = "What was allowed"
_REMARKS = "Worth knowing"


class Card(NamedTuple):
    title: str
    links: Sequence[tuple[str, str]] = ()  # a pattern of keys, and the worst of those
    more: int = 0  # entries that no link stands for
    texts: Sequence[str] = ()
    rule: Sequence[str] = ()
    quotes: Sequence[Quote] = ()


def error_of(entry: Entry) -> float:
    """Relative. What cannot be measured, such as a new NaN or another shape, is the worst."""
    stats = entry.stats
    if stats is None or (stats.nonfinite_mismatched and entry.failed):
        return math.inf if entry.failed else 0.0
    error = entry.trace.error if entry.trace else stats.rel_l2
    if error is None:
        return math.inf if stats.mismatched is None else stats.mismatched / max(stats.count, 1)
    return math.inf if math.isnan(error) else error


def has_new_nan(entry: Entry) -> bool:
    return bool(entry.failed and entry.stats and entry.stats.nonfinite_mismatched)


def undecided_keys(report: Comparison) -> set[str]:
    """Of the entries that do not fail, and that a doubt names."""
    named = {key for notice in report._outcome.with_fate(Fate.UNDECIDED) for key in notice.keys}
    return {entry.key for entry in report.entries if entry.key in named and not entry.failed}


def worst_first(entries: Sequence[Entry]) -> list[Entry]:
    return sorted(
        entries, key=lambda e: (e.failed, has_new_nan(e), bool(e.stats), error_of(e)), reverse=True
    )


def _card(
    title: str, entries: Sequence[Entry], texts: Sequence[str] = (), rule: Sequence[str] = ()
) -> Card:
    ranks = {entry.key: at for at, entry in enumerate(worst_first(entries))}
    patterns = sorted(
        ((min(keys, key=ranks.__getitem__), name, keys) for name, keys in fold(ranks).items()),
        key=lambda each: ranks[each[0]],
    )
    links = [(name, worst) for worst, name, _ in patterns[:_LINKS]]
    return Card(title, links, sum(len(keys) for *_, keys in patterns[_LINKS:]), texts, rule)


def _divergences(report: Comparison) -> Iterator[Card]:
    entries = {entry.key: entry for entry in report.entries}
    is_replay = bool(report.trace and report.trace.replayed)
    for found in report.divergences[:_CAUSES]:
        entry = entries[found.key]
        texts = [finding.text for finding in entry.findings]
        texts.append(
            summary.replayed_text(found) if is_replay else " ".join(summary.divergence_text(report))
        )
        title = f"Faulty module: {summary.module_name(found)}" if is_replay else "First divergence"
        yield _card(
            title,
            [entry],
            [*filter(None, texts), *([describe.drift_text(entry.trace)] if entry.trace else [])],
        )._replace(quotes=quotes(found))
    if rest := [entries[found.key] for found in report.divergences[_CAUSES:]]:
        yield _card(counted(len(rest), "more faulty module"), rest)


def _of_tensors(report: Comparison, tensors: Sequence[Entry]) -> Iterator[Card]:
    yield from _new_nan(tensors)
    tensors = [entry for entry in tensors if not has_new_nan(entry)]
    if curves := [entry for entry in tensors if entry.curve]:  # they are drawn below the cards
        yield _card(counted(len(curves), "curve differs", "curves differ"), curves)
    tensors = [entry for entry in tensors if not entry.curve]
    if unexplained := [entry for entry in tensors if not entry.findings]:
        worst = worst_first(unexplained)[0]
        figures = "; ".join(describe.details(worst, with_advice=False)[:2])
        title = (
            f"{counted(len(unexplained), 'tensor differs', 'tensors differ')}, with no known cause"
        )
        yield _card(title, unexplained, [f"The worst: {figures}"])
    groups = grouped([entry for entry in tensors if entry.findings])
    for group in groups[:_CAUSES]:
        yield _card(headline(group, report), group.entries, rule=rule_for(group, report))
    if rest := [entry for group in groups[_CAUSES:] for entry in group.entries]:
        yield _card(f"{counted(len(rest), 'tensor')} with other causes", rest)


def _new_nan(entries: Sequence[Entry]) -> Iterator[Card]:
    if with_nan := list(filter(has_new_nan, entries)):
        yield _card(f"New NaN or infinity in {counted(len(with_nan), 'tensor')}", with_nan)


def sections(report: Comparison) -> dict[str, list[Card]]:
    """The cards under each heading. Only a report that fails says that something is wrong."""
    found: dict[str, list[Card]] = {WRONG: [], UNDECIDED: [], _REMARKS: [], _ALLOWED: []}
    for problem in problems(report):
        if problem.topic is Topic.UNDECIDED:
            heading = UNDECIDED
        elif not problem.counts and problem.topic is not Topic.CAUSE:
            heading = _ALLOWED
        else:
            heading = WRONG if report.verdict in ("fail", "error") else _REMARKS
        found[heading] += _cards(problem, report)
    return {heading: cards for heading, cards in found.items() if cards}


def _cards(problem: Problem, report: Comparison) -> Iterator[Card]:
    failing = [entry for entry in problem.entries if entry.failed]
    match problem.topic:
        case Topic.UNREADABLE if failing:
            title = f"{counted(len(failing), 'entry', 'entries')} could not be read"
            yield _card(title, failing, problem.texts[:_LINKS])
        case Topic.DIVERGENCE:
            yield from _divergences(report)
            yield from _new_nan(report.entries)
        case Topic.CHANGED_VALUES:
            texts = [f"{entry.key}: {describe.types_text(entry)}" for entry in failing[:_LINKS]]
            yield _card(counted(len(failing), "changed value"), failing, texts)
        case Topic.DIFFERENT_TENSORS:
            yield from _of_tensors(report, failing)
        case Topic.MISSING | Topic.UNEXPECTED:
            where = "missing from actual" if problem.topic is Topic.MISSING else "only in actual"
            causes = [finding.text for entry in failing for finding in entry.findings]
            entries = failing or problem.entries
            yield _card(f"{counted(len(entries), 'key')} {where}", entries, causes[:1])
        case Topic.UNDECIDED:
            keys = undecided_keys(report)
            yield _card("", [e for e in report.entries if e.key in keys], _texts_of(problem))
        case Topic.NOT_ACCEPTED:  # it bears on the whole page, so it stands beside the verdict
            pass
        case _:
            yield Card(problem.title, texts=_texts_of(problem))


def _texts_of(problem: Problem) -> list[str]:
    more = len(problem.texts) - _TEXTS
    return [*problem.texts[:_TEXTS], *([f"Not shown: {more:,} more."] if more > 0 else [])]

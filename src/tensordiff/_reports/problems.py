"""Every kind of thing that is wrong, in the order in which a reviewer should see it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensordiff._base.phrases import counted
from tensordiff._model.results import Entry, Report

from . import describe, summary
from .folding import fold
from .groups import grouped, headline, rule_for

_CAUSES, _LINKS = 6, 3


class Problem(NamedTuple):
    title: str
    links: Sequence[tuple[str, str]] = ()  # a pattern of keys, and the worst of those
    more: int = 0  # entries that no link stands for
    texts: Sequence[str] = ()
    rule: Sequence[str] = ()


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


def worst_first(entries: Sequence[Entry]) -> list[Entry]:
    return sorted(
        entries, key=lambda e: (e.failed, has_new_nan(e), bool(e.stats), error_of(e)), reverse=True
    )


def _problem(
    title: str, entries: Sequence[Entry], texts: Sequence[str] = (), rule: Sequence[str] = ()
) -> Problem:
    ranks = {entry.key: at for at, entry in enumerate(worst_first(entries))}
    patterns = sorted(
        ((min(keys, key=ranks.__getitem__), name, keys) for name, keys in fold(ranks).items()),
        key=lambda each: ranks[each[0]],
    )
    links = [(name, worst) for worst, name, _ in patterns[:_LINKS]]
    return Problem(title, links, sum(len(keys) for *_, keys in patterns[_LINKS:]), texts, rule)


def _divergences(report: Report) -> Iterator[Problem]:
    entries = {entry.key: entry for entry in report.entries}
    is_replay = bool(report.trace and report.trace.replayed)
    for found in report.divergences[:_CAUSES]:
        entry = entries[found.key]
        texts = [finding.text for finding in entry.findings]
        texts.append(
            summary.replayed_text(found) if is_replay else " ".join(summary.divergence_text(report))
        )
        title = f"Faulty module: {summary.module_name(found)}" if is_replay else "First divergence"
        yield _problem(
            title,
            [entry],
            [*filter(None, texts), *([describe.drift_text(entry.trace)] if entry.trace else [])],
        )
    if rest := [entries[found.key] for found in report.divergences[_CAUSES:]]:
        yield _problem(counted(len(rest), "more faulty module"), rest)


def _of_tensors(report: Report, tensors: list[Entry]) -> Iterator[Problem]:
    if unexplained := [entry for entry in tensors if not entry.findings]:
        worst = worst_first(unexplained)[0]
        figures = "; ".join(describe.details(worst, with_advice=False)[:2])
        title = (
            f"{counted(len(unexplained), 'tensor differs', 'tensors differ')}, with no known cause"
        )
        yield _problem(title, unexplained, [f"The worst: {figures}"])
    groups = grouped([entry for entry in tensors if entry.findings])
    for group in groups[:_CAUSES]:
        yield _problem(headline(group, report), group.entries, rule=rule_for(group, report))
    if rest := [entry for group in groups[_CAUSES:] for entry in group.entries]:
        yield _problem(f"{counted(len(rest), 'tensor')} with other causes", rest)


def problems(report: Report) -> Iterator[Problem]:
    failing = [entry for entry in report.entries if entry.failed]
    if errors := [entry for entry in failing if entry.error]:
        texts = list(dict.fromkeys(entry.error or "" for entry in errors))
        yield _problem(
            f"{counted(len(errors), 'entry', 'entries')} could not be read", errors, texts[:_LINKS]
        )
    yield from (Problem("Likely cause", texts=[text]) for text in report.causes)
    yield from _divergences(report)
    if with_nan := list(filter(has_new_nan, failing)):
        yield _problem(f"New NaN or infinity in {counted(len(with_nan), 'tensor')}", with_nan)
    for status, title in (("missing", "missing from actual"), ("unexpected", "only in actual")):
        if lone := [entry for entry in failing if entry.status == status]:
            yield _problem(
                f"{counted(len(lone), 'key')} {title}",
                lone,
                list(dict.fromkeys(f.text for e in lone for f in e.findings))[:1],
            )
    different = [
        entry for entry in failing if entry.status == "different" and not has_new_nan(entry)
    ]
    if values := list(filter(describe.is_plain, different)):
        texts = [f"{entry.key}: {describe.types_text(entry)}" for entry in values[:_LINKS]]
        yield _problem(counted(len(values), "changed value"), values, texts)
    if not report.divergences:  # after a divergence they are its echoes
        yield from _of_tensors(
            report, [entry for entry in different if not describe.is_plain(entry)]
        )
    if texts := summary.side_file_texts(report):
        yield Problem(
            "Side files differ" + ("" if report.strict else " (fails only with --strict)"),
            texts=texts[: _LINKS * 2],
        )

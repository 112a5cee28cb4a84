"""A summary that fits a pull request comment."""

from __future__ import annotations

import re
from collections.abc import Iterator

from tensordiff._base.phrases import some
from tensordiff._model.comparison import Comparison
from tensordiff._model.results import Entry

from . import describe, summary
from .groups import grouped, headline, ranked
from .problems import Topic, problems
from .schemes import scheme_texts
from .sources import quotes
from .text import number, safe, shell

# With every text cut at 200 characters, these keep the whole below GitHub's 65,536.
_ROWS, _ITEMS, _SETTINGS, _CHARACTERS = 25, 8, 30, 200


def _cut(text: str) -> str:
    text, half = safe(text), _CHARACTERS // 2
    return text if len(text) <= _CHARACTERS else f"{text[:half]}...{text[-half:]}"


def _code(text: str) -> str:
    """A code span, in which nothing is markup, a link or a mention."""
    if re.search(r"[`|<]", text) or not text.strip():
        return _text(text)
    return f"`{_cut(text)}`"


def _text(text: str) -> str:
    # Character references are never read as markup, nor as the edge of a table cell.
    marked = r"[\\`*\[\]<>|&~$@#!]|(?<![^\W_])_|_(?![^\W_])|:(?=//|\w+:)|(?<=www)\."
    return re.sub(marked, lambda found: f"&#{ord(found[0])};", _cut(text))


def _row(entry: Entry) -> str:
    stats = entry.stats
    figures = ["", "", ""]
    if stats:
        figures = [
            "(estimated)"
            if stats.mismatched is None
            else f"{stats.mismatched:,} of {stats.count:,}",
            number(stats.max_abs),
            number(stats.rel_l2),
        ]
    what = _text(entry.error) if entry.error else _code(describe.types_text(entry))
    return f"| {' | '.join([_code(entry.key), entry.status, what, *figures])} |"


def _listed(title: str, items: list[str], most: int = _ITEMS) -> list[str]:
    more = [f"- and {len(items) - most:,} more"] if len(items) > most else []
    return [f"**{title}**", "", *(f"- {item}" for item in items[:most]), *more] if items else []


def _lines_at_fault(report: Comparison) -> Iterator[list[str]]:
    """Each once, since every layer of a model runs the same lines."""
    distinct = dict.fromkeys(tuple(quotes(found)) for found in report.divergences)
    for heading, code in (quote for each in list(distinct)[:_ITEMS] for quote in each):
        yield [_text(heading), *(["", f"    {safe(code)}"] if code else [])]


def _blocks(report: Comparison) -> Iterator[list[str]]:
    yield [f"### tensordiff {_text(summary.verdict(report))}"]
    yield [f"Expected {_code(report.expected)}, actual {_code(report.actual)}."]
    for problem in problems(report):
        if problem.topic is Topic.DIVERGENCE and not (report.trace and report.trace.replayed):
            yield [
                f"**First divergence:** {_code(problem.entries[0].key)}",
                "",
                *map(_text, problem.texts),
            ]
        elif problem.topic is Topic.DIVERGENCE or not problem.entries:  # the table has the others
            most = _SETTINGS if problem.topic is Topic.SIDE_FILES else _ITEMS
            yield _listed(problem.title, [_text(text) for text in problem.texts], most)
    yield from _lines_at_fault(report)
    groups = grouped([entry for entry in report.entries if entry.findings])
    causes = [
        f"{_text(headline(group, report))} ({some([_code(p) for p in group.patterns], 2)})"
        for group in groups[:_ITEMS]
    ]
    yield _listed("Causes", causes + [""] * (len(groups) - _ITEMS))
    failing = [entry for entry in report.entries if entry.failed]
    if not report.divergences:
        failing = sorted(ranked(failing), key=lambda e: not (e.error or describe.is_plain(e)))
    if failing:
        header = "| Key | Status | Type or value | Failing | Max abs | Rel L2 |"
        yield [header, "|---|---|---|--:|--:|--:|", *map(_row, failing[:_ROWS])]
    if len(failing) > _ROWS:
        yield [f"Not shown: {len(failing) - _ROWS:,} more that fail."]
    with_logits = [
        f"{_code(e.key)}: {describe.logits_text(e.logits)}" for e in report.entries if e.logits
    ]
    yield _listed("Logits", with_logits)
    yield _listed("Within their quantization", [_text(text) for text in scheme_texts(report, 1)])

    yield _listed("Notes", [_text(text) for text in summary.cautions(report)])
    for suggestion in summary.next_steps(report):
        yield [f"Next, {_text(suggestion.text)}:", "", f"    {safe(shell(suggestion.args))[:4000]}"]
    closing = [*summary.coverage(report).sentences(), summary.harmless(report, _CHARACTERS)]
    yield [_text(text) for text in closing if text]


def render(report: Comparison) -> str:
    return "\n\n".join("\n".join(block) for block in _blocks(report) if block) + "\n"

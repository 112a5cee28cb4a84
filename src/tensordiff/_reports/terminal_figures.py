"""The tables and charts of the terminal report."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from tensordiff._base.phrases import counted
from tensordiff._model.comparison import Comparison
from tensordiff._model.results import Entry, Prediction, Token

from . import describe
from .text import Line, distinct, number, prose, safe

_CHART_ROWS = 6


def figures(entry: Entry) -> list[str]:
    """The statistics of an entry that is not equal."""
    stats = entry.stats
    if not stats or stats.max_abs is None or entry.status == "equal":
        return []
    return [
        f"mean {' -> '.join(distinct(stats.expected_mean, stats.actual_mean))},"
        f" mean rel diff {number(stats.mean_rel)}, cosine {number(stats.cosine, 6)}",
        f"|diff| min {number(stats.min_abs)}, mean {number(stats.mean_abs)},"
        f" std {number(stats.std_abs)}, max {number(stats.max_abs)}, sum {number(stats.sum_abs)}",
    ]


def ranking(entries: Sequence[Entry], styles: Mapping[str, str]) -> list[Line]:
    def row(status: str, cells: Sequence[str], key: str) -> str:
        return f"{status:<10}{''.join(f'{cell:>9}' for cell in cells)}  {key}"

    lines = [Line(row("status", ("max abs", "mean rel", "rel L2"), "key"), "bold")]
    for entry in entries:
        stats = entry.stats
        values = (stats.max_abs, stats.mean_rel, stats.rel_l2) if stats else (None, None, None)
        notes = [s.encoding for s in (entry.expected, entry.actual) if s and s.encoding]
        notes += [reason for reason in entry.reasons if reason == "shape"]
        notes += [finding.kind for finding in entry.findings]
        key = entry.key + (f"  ({', '.join(dict.fromkeys(notes))})" if notes else "")
        lines.append(
            Line(row(entry.status, list(map(number, values)), key), styles.get(entry.status, ""))
        )
    return lines


def depth_chart(report: Comparison, width: int) -> list[Line]:
    """Each column is the largest median row error in a run of entries, on a log scale."""
    traced = [(entry, entry.trace.error) for entry in report.entries if entry.trace]
    errors = [error for _, error in traced if 0 < error < math.inf]
    if not errors or not (report.trace and report.trace.ordered):
        return []
    top = math.ceil(math.log10(max(errors)))
    bottom = max(math.floor(math.log10(min(errors))), top - 2 * _CHART_ROWS)
    step = 0.5 if top - bottom <= _CHART_ROWS / 2 else math.ceil((top - bottom) / _CHART_ROWS)
    count = min(len(traced), width - 12)
    columns = [
        traced[len(traced) * at // count : len(traced) * (at + 1) // count] for at in range(count)
    ]
    heights = [max(error for _, error in column) for column in columns]
    marks = ["█" if any(entry.failed for entry, _ in column) else "░" for column in columns]
    lines = [Line("Median row error against depth (░ within noise, █ diverged)", "bold")]
    for row in range(max(round((top - bottom) / step), 1)):
        level = top - (row + 1) * step
        bars = "".join(
            mark if h > 10**level else " " for mark, h in zip(marks, heights, strict=True)
        )
        if bars.strip():
            lines.append(Line(f"  {'>' + number(10**level, 1):>7} |{bars}"))
    lines.append(Line(f"  {'':>7} +{'-' * count}"))
    first = report.first_divergence
    for at, column in enumerate(columns):
        if first and any(entry.key == first.key for entry, _ in column):
            label = "^ first divergence" if at < count - 18 or at < 17 else "first divergence ^"
            lines.append(Line(" " * (11 + at - label.index("^")) + label, "red"))
    return lines


def logits(entry: Entry, width: int, brief: bool, with_worst: bool) -> list[Line]:
    found = entry.logits
    if found is None:
        return []
    lines = [Line(f"Logits: {entry.key} ({counted(found.positions, 'position')})", "bold")]
    lines += prose(describe.logits_text(found), width, 2)
    if not brief or found.last.expected_top[0].text is not None:
        lines += _tokens(found.last, "the last position")
    if with_worst and found.worst.position != found.last.position:
        lines += _tokens(found.worst, "the largest KL")
    return lines


def token_text(token: Token) -> str:
    return f"#{token.id}" if token.text is None else safe(repr(token.text))


def _tokens(prediction: Prediction, why: str) -> list[Line]:
    def cell(token: Token) -> str:
        text = token_text(token)
        return (
            f"{text if len(text) <= 10 else text[:8] + '..':<10} {number(token.probability, 2):<7}"
        )

    titles = "expected top", "actual top", "expected bottom", "actual bottom"
    return [
        Line(f"  tokens and probabilities at {list(prediction.position)}, {why}:"),
        Line("  " + "".join(f"{title:<19}" for title in titles), "dim"),
        *(
            Line("  " + " ".join(map(cell, tokens)))
            for tokens in zip(*prediction.columns, strict=True)
        ),
    ]

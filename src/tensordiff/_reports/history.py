"""A run's history for a terminal."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from tensordiff._model.history import Course, FamilyHistory, History

from . import history_summary as summary
from .folding import fold
from .text import VERDICT_STYLES, Line, number, prose

_BARS = "▁▂▃▄▅▆▇█"
_DECADES = 2  # from the lowest bar to the highest
_COLUMNS = 24  # the most bars in a row
_ROWS = 14  # of the chart, without --all
_TEXTS = 8  # under one title, without --all
Changes = list[float | None]


def severity(change: float | None) -> float:
    return -1.0 if change is None else math.inf if math.isnan(change) else change


def _folded(entries: Sequence[Course]) -> dict[str, Changes]:
    """Like tensors of all layers as one row, with the largest change at each step."""
    by_key = {entry.key: entry.rel_l2 for entry in entries}
    return {
        pattern: [
            max(step, key=severity) for step in zip(*(by_key[key] for key in members), strict=True)
        ]
        for pattern, members in fold(by_key).items()
    }


def _sparkline(changes: Changes) -> str:
    stride = -(-len(changes) // _COLUMNS)
    changes = [
        max(changes[at : at + stride], key=severity) for at in range(0, len(changes), stride)
    ]
    peak = max((change for change in changes if change and change < math.inf), default=1.0)

    def bar(change: float | None) -> str:
        if not change or math.isnan(change):
            return " " if change is None else "!" if change else "·"
        height = 1 + math.log10(min(change / peak, 1)) / _DECADES
        return _BARS[max(round(height * (len(_BARS) - 1)), 0)]

    return "".join(map(bar, changes))


def render(history: History, everything: bool, width: int) -> list[Line]:
    sections = [
        _heading(history, width),
        *_problems(history, everything, width),
        *(prose(text, width, style="yellow") for text in summary.never_moved(history)),
        *(_chart(family, history, everything) for family in history.families),
        _listed("Notes", "bold yellow", summary.notes(history), everything, width),
    ]
    lines = [line for section in sections if section for line in (*section, Line())]
    lines += [line for text in summary.coverage(history) for line in prose(text, width)]
    # The verdict is never wrapped, so that `tail -1` has it whole.
    return [*lines, Line(summary.verdict(history), VERDICT_STYLES[history.outcome.verdict])]


def _heading(history: History, width: int) -> list[Line]:
    first, last = history.checkpoints[0], summary.described(history.checkpoints[-1], history)
    whole = f"from {first} to {last}"
    texts = [whole] if len(whole) <= width else [f"from {first}", f"to   {last}"]
    return [Line(text, "dim") for text in texts]


def _problems(history: History, everything: bool, width: int) -> Iterator[list[Line]]:
    for problem in summary.problems(history):
        style = "bold red" if problem.fails else "bold yellow"
        yield _listed(problem.title, style, problem.texts, everything, width)


def _listed(
    title: str, style: str, texts: Sequence[str], everything: bool, width: int
) -> list[Line]:
    shown = texts if everything else texts[:_TEXTS]
    lines = [line for text in shown for line in prose(text, width, 2)]
    return [Line(title, style), *lines, *_more(len(texts) - len(shown))] if lines else []


def _more(count: int) -> list[Line]:
    return [Line(f"  ... and {count:,} more (--all lists everything)", "dim")] if count else []


def _chart(family: FamilyHistory, history: History, everything: bool) -> list[Line]:
    """Of the main family, and of any other in which something fails. What fails comes first."""
    is_main = family is history.families[0]
    if len(family.checkpoints) < 2 or not (is_main or everything or family.failing_keys):
        return []
    if everything:
        rows = [(entry.key, list(entry.rel_l2)) for entry in family.entries]
    else:
        moved = [entry for entry in family.entries if entry.is_weight and entry.has_moved]
        failing = family.failing_keys
        rows = _largest_first([entry for entry in moved if entry.key in failing])
        rows += _largest_first([entry for entry in moved if entry.key not in failing])
    shown = rows if everything else rows[:_ROWS]
    lines = [
        Line(f"  {_sparkline(changes)} {number(max(changes, key=severity), 2):>8}  {pattern}")
        for pattern, changes in shown
    ]
    title = "Relative change at each step (log scale), and the largest"
    heading = Line(title if is_main else f"The same in {family.name}", "bold")
    return [heading, *lines, *_more(len(rows) - len(shown))] if lines else []


def _largest_first(entries: Sequence[Course]) -> list[tuple[str, Changes]]:
    return sorted(_folded(entries).items(), key=lambda row: -max(map(severity, row[1])))

"""A run's history for a terminal."""

from __future__ import annotations

import math
import posixpath
from collections.abc import Iterator, Sequence

from tensordiff._base.phrases import counted, some
from tensordiff._model.history import Course, History

from .folding import fold
from .text import Line, number, prose

_BARS, _ROWS, _COLUMNS, _DECADES = "▁▂▃▄▅▆▇█", 14, 24, 2
Changes = list[float | None]


def severity(change: float | None) -> float:
    return -1.0 if change is None else math.inf if math.isnan(change) else change


def folded(entries: Sequence[Course]) -> dict[str, Changes]:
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


def findings(history: History) -> Iterator[tuple[str, bool]]:
    """Each with whether it fails."""
    if found := history.first_anomaly:
        what = {
            "nonfinite": "has new NaN or infinity",
            "lost": "is gone, or has another shape",
            "jump": f"moved {number(found.factor)} times as far as it usually does"
            if found.factor != math.inf
            else "moved by over half of its size, and otherwise not at all",
        }[found.kind]
        more = (
            f" {counted(found.others, 'other tensor')} went wrong there too."
            if found.others
            else ""
        )
        yield f"First anomaly, at {found.checkpoint}: {found.key} {what}.{more}", True
    never = [entry.key for entry in history.entries if entry.unchanged and entry.is_weight]
    for lead, names, fails in (
        ("Frozen, but moved", history.moved_though_frozen, True),
        ("Not frozen, but never moved", history.still_though_trained, True),
        ("Never moved", [] if history.still_though_trained else never, False),
    ):
        if names:
            yield f"{lead} ({len(names):,}): {some(list(fold(names)), 5)}", fails


def verdict(history: History) -> str:
    weights = [entry for entry in history.entries if entry.is_weight]
    still, found = sum(entry.unchanged for entry in weights), history.first_anomaly
    moved = f"{len(weights) - still:,} of {counted(len(weights), 'weight')} moved"
    parts = [f"{counted(len(history.checkpoints), 'checkpoint')}, {moved}"]
    parts.append(
        f"first anomaly at {posixpath.basename(found.checkpoint.rstrip('/'))}"
        if found
        else "no anomaly"
    )
    if against := len(history.moved_though_frozen) + len(history.still_though_trained):
        parts.append(f"{against:,} against --frozen")
    return f"{'PASS' if history.ok else 'FAIL'}: {'; '.join(parts)}"


def render(history: History, everything: bool, width: int) -> list[Line]:
    lines = prose(f"from {history.checkpoints[0]} to {history.checkpoints[-1]}", width, style="dim")
    for text, fails in findings(history):
        lines += [Line(), *prose(text, width, style="bold red" if fails else "yellow")]
    if everything:
        rows = [(entry.key, list(entry.rel_l2)) for entry in history.entries]
    else:
        rows = list(folded([e for e in history.entries if e.is_weight and not e.unchanged]).items())
        rows.sort(key=lambda row: -max(map(severity, row[1])))
    shown = len(rows) if everything else _ROWS
    if rows:
        lines += [Line(), Line("Relative change at each step (log scale), and the largest", "bold")]
    for pattern, changes in rows[:shown]:
        lines.append(
            Line(f"  {_sparkline(changes)} {number(max(changes, key=severity), 2):>8}  {pattern}")
        )
    if len(rows) > shown:
        lines.append(Line(f"  ... and {len(rows) - shown:,} more (--all lists everything)", "dim"))
    if history.warnings:
        lines += [Line(), Line("Notes", "bold yellow")]
        lines += [
            line
            for text in history.warnings[: None if everything else 4]
            for line in prose(text, width, 2)
        ]
    return [*lines, Line(), Line(verdict(history), "bold green" if history.ok else "bold red")]

"""A run's history as one page."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tensordiff._model.history import Anomaly, Course, FamilyHistory, History

from . import history_summary as summary
from . import model_map
from .folding import fold
from .history import severity
from .html import short, table_of
from .model_map import Grid, Mark
from .page import cut, filled
from .text import number

_LINKS = 6  # from one problem to the table
_LONGEST_DETAIL = 4000  # characters
_LONGEST_LABEL = 8  # characters above a column


class _Row(NamedTuple):
    """An entry of any family."""

    name: str  # its key, after its family's name unless that is the main one
    entry: Course
    family: FamilyHistory
    anomalies: list[Anomaly]
    fails: bool

    @property
    def largest(self) -> float:
        return max([0.0, *map(severity, self.entry.rel_l2)])


def render(history: History) -> str:
    rows = [row for family in history.families for row in _rows(family, history)]
    places = {row.name: place for place, row in enumerate(rows)}
    ranked = sorted(rows, key=lambda r: (r.fails, r.entry.is_weight, r.largest), reverse=True)
    cells = ([rank, places[row.name], *_cells(row)] for rank, row in enumerate(ranked))
    weights = [row for row in rows if row.entry.is_weight]
    return filled(
        "history.html",
        run=history,
        outcome=history.outcome.verdict.value,
        verdict=summary.verdict(history),
        coverage=summary.coverage(history),
        problems=[(each, _links(each, history, places)) for each in summary.problems(history)],
        notes=[*summary.never_moved(history), *summary.notes(history)],
        steps=[
            (family, _by_step(family, [row for row in weights if row.family is family]))
            for family in history.families
            if not family.is_stray
        ],
        grid=model_map.by_layer(
            Mark(row.name, row.largest, row.fails)
            for row in weights
            if row.family is history.families[0]
        ),
        table=table_of(cells, len(rows), ("Largest", "Last")),
    )


def _name(key: str, family: FamilyHistory | None, history: History) -> str:
    return key if family is None or family is history.families[0] else f"{family.name}: {key}"


def _rows(family: FamilyHistory, history: History) -> Iterator[_Row]:
    anomalies: dict[str, list[Anomaly]] = {}
    for anomaly in family.anomalies:
        anomalies.setdefault(anomaly.key, []).append(anomaly)
    failing = family.failing_keys
    for entry in family.entries:
        name = _name(entry.key, family, history)
        yield _Row(name, entry, family, anomalies.get(entry.key, []), entry.key in failing)


def _cells(row: _Row) -> list[Any]:
    """In the order in which the page's script takes them."""
    entry = row.entry
    steps = zip(row.family.checkpoints[1:], entry.rel_l2, strict=True)
    changes = ", ".join(f"{summary.short_name(name)}: {number(each, 2)}" for name, each in steps)
    texts = [
        f"At {summary.short_name(anomaly.checkpoint)}, it {summary.what_happened(anomaly)}."
        for anomaly in row.anomalies
    ]
    status = "unchanged" if entry.unchanged else "moved" if entry.has_moved else "not compared"
    last = entry.rel_l2[-1] if entry.rel_l2 else None
    details = [*map(cut, texts), changes[:_LONGEST_DETAIL]]
    return [cut(row.name), status, "", int(row.fails), details, short(row.largest), short(last)]


def _links(problem: summary.Problem, history: History, places: dict[str, int]) -> list[str]:
    """A plain number has no row to lead to."""
    names = (_name(key, problem.family, history) for key in problem.keys)
    return [name for name in names if name in places][:_LINKS]


def _by_step(family: FamilyHistory, weights: list[_Row]) -> Grid | None:
    """Checkpoints across, and like tensors of all layers down."""
    by_key = {row.entry.key: row for row in weights}
    marks = [
        (pattern, step, mark)
        for pattern, keys in fold(by_key).items()
        for key in keys
        for step, mark in _marks(by_key[key])
    ]
    labels = {step: _label(name) for step, name in enumerate(family.checkpoints[1:])}
    return model_map.grid(marks, labels) if marks else None


def _marks(row: _Row) -> Iterator[tuple[int, Mark]]:
    failing_at = {anomaly.checkpoint for anomaly in row.anomalies}
    steps = zip(row.family.checkpoints[1:], row.entry.rel_l2, strict=True)
    for step, (checkpoint, change) in enumerate(steps):
        if change is not None or checkpoint in failing_at:
            error = math.inf if change is None else severity(change)
            yield step, Mark(row.name, error, checkpoint in failing_at)


def _label(checkpoint: str) -> str:
    """The end of its name, where the step usually is."""
    stem = re.sub(r"\.[a-z]\w*$", "", summary.short_name(checkpoint))
    return re.split("[-=]", stem)[-1][-_LONGEST_LABEL:]

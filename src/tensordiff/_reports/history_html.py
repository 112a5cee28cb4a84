"""A run's history as one page."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensordiff._model.history import Anomaly, AnomalyKind, Course, FamilyHistory, History
from tensordiff._outcome.codes import Fate

from . import history_summary as summary
from . import model_map
from .cards import UNDECIDED, WRONG, Card
from .folding import fold
from .history import severity
from .model_map import Grid, Mark, State
from .page import cut, filled
from .page_table import Contents, Row, table_of
from .text import number

_LINKS = 6  # from one problem to the table
_LONGEST_DETAIL = 4000  # characters
_STEP = re.compile(r"(?:step|iter|checkpoint|ckpt)[a-z]*[-_=]?(\d+)(?![\da-z])", re.IGNORECASE)
_WORD = re.compile(r"\d+(?:\.\d+)?|[^\W\d_]+|.", re.DOTALL)
_STATUSES: dict[AnomalyKind, str] = {
    "nonfinite": "NaN or inf",
    "lost": "lost",
    "zeroed": "zeroed",
    "fell_back": "fell back",
    "remade": "reinitialised",
    "jump": "jumped",
    "stalled": "stalled",
}


class _Tensor(NamedTuple):
    """An entry of any family."""

    name: str  # its key, after its family's name unless that is the main one
    entry: Course
    family: FamilyHistory
    anomalies: list[Anomaly]
    state: State

    def has(self, kind: AnomalyKind) -> bool:
        return any(anomaly.kind == kind for anomaly in self.anomalies)

    @property
    def status(self) -> str:
        """Its gravest anomaly, or else whether it moved."""
        if gravest := next((word for kind, word in _STATUSES.items() if self.has(kind)), None):
            return gravest
        if self.state == "fail":
            return "frozen, but moved" if self.entry.has_moved else "never moved"
        if self.state == "undecided":
            return "undecided"
        if self.entry.has_moved:
            return "moved"
        return "unchanged" if self.entry.unchanged else "not compared"

    @property
    def changes(self) -> list[float | None]:
        """A change covers the finite values, so the 0 from all NaN to all NaN measures nothing."""
        spoiled = [each.checkpoint for each in self.anomalies if each.kind == "nonfinite"]
        since = self.family.checkpoints.index(spoiled[0]) if spoiled else math.inf
        changes = enumerate(self.entry.rel_l2)
        return [None if step >= since and change == 0 else change for step, change in changes]

    @property
    def largest(self) -> float | None:
        if self.has("nonfinite"):
            return math.nan
        return max(self.entry.rel_l2, key=severity, default=None)

    @property
    def mark(self) -> Mark:
        if self.has("nonfinite") or self.has("lost"):
            return Mark(self.name, math.inf, self.state, self.status)
        return Mark(self.name, max(severity(self.largest), 0.0), self.state)


def render(history: History) -> str:
    tensors = [each for family in history.families for each in _tensors(family, history)]
    places = {each.name: place for place, each in enumerate(tensors)}
    labels = {id(family): _labels(family.checkpoints) for family in history.families}
    shown = [each for each in tensors if each.entry.is_weight or each.state == "fail"]
    steps = [
        (family, _by_step([each for each in shown if each.family is family], labels[id(family)]))
        for family in history.families
        if not family.is_stray
    ]
    by_layer = model_map.by_layer(
        each.mark for each in shown if each.family is history.families[0] and each.entry.is_weight
    )
    grids = filter(None, [*(grid for _, grid in steps), by_layer])
    sections = _sections(history, tensors)

    def contents(row: Row) -> Contents:
        tensor = tensors[row.place]
        return _contents(tensor, labels[id(tensor.family)])

    ranked = sorted(tensors, key=_gravity, reverse=True)
    return filled(
        "history.html",
        run=history,
        outcome=history.outcome.verdict.value,
        verdict=summary.verdict(history),
        coverage=summary.coverage(history),
        sections=sections,
        notes=[*summary.never_moved(history), *summary.notes(history)],
        steps=steps,
        grid=by_layer,
        table=table_of(
            [Row(t.name, places[t.name], t.status, t.state == "fail") for t in ranked],
            contents,
            ("Largest change", "Last change"),
            linked=[key for cards in sections.values() for card in cards for _, key in card.links],
            drawn=[mark.key for grid in grids for mark in grid.marks],
        ),
    )


def _gravity(tensor: _Tensor) -> tuple[bool, bool, bool, float]:
    state = tensor.state
    return state == "fail", state == "undecided", tensor.entry.is_weight, tensor.mark.error


def _name(key: str, family: FamilyHistory | None, history: History) -> str:
    return key if family is None or family is history.families[0] else f"{family.name}: {key}"


def _tensors(family: FamilyHistory, history: History) -> Iterator[_Tensor]:
    anomalies: dict[str, list[Anomaly]] = {}
    for anomaly in family.anomalies:
        anomalies.setdefault(anomaly.key, []).append(anomaly)
    doubts = history.outcome.with_fate(Fate.UNDECIDED)
    states: dict[str, State] = {key: "undecided" for notice in doubts for key in notice.keys}
    states.update((key, "fail") for key in family.failing_keys)
    for entry in family.entries:
        name, state = _name(entry.key, family, history), states.get(entry.key, "pass")
        yield _Tensor(name, entry, family, anomalies.get(entry.key, []), state)


def _contents(tensor: _Tensor, labels: Sequence[str]) -> Contents:
    texts = [
        cut(f"At {summary.short_name(anomaly.checkpoint)}, it {summary.what_happened(anomaly)}.")
        for anomaly in tensor.anomalies
    ]
    if changes := tensor.changes:
        steps = zip(labels[1:], changes, strict=True)
        listed = ", ".join(f"{cut(label)}: {number(change, 2)}" for label, change in steps)
        more = " ..." if len(listed) > _LONGEST_DETAIL else ""
        texts.append(f"Change at {listed[:_LONGEST_DETAIL]}{more}")
    return Contents("", texts, [tensor.largest, changes[-1] if changes else None])


def _sections(history: History, tensors: Sequence[_Tensor]) -> dict[str, list[Card]]:
    with_a_row = {each.name for each in tensors}  # a plain number has none
    sections: dict[str, list[Card]] = {}
    for problem in summary.problems(history):
        if problem.fails:
            heading, title = WRONG, problem.title
            names = [_name(key, problem.family, history) for key in problem.keys]
        else:
            heading, title = UNDECIDED, ""
            names = [each.name for each in tensors if each.state == "undecided"]
        links = [(name, name) for name in dict.fromkeys(names) if name in with_a_row]
        card = Card(title, links[:_LINKS], len(links[_LINKS:]), problem.texts)
        sections.setdefault(heading, []).append(card)
    return sections


def _by_step(tensors: Sequence[_Tensor], labels: Sequence[str]) -> Grid | None:
    """Checkpoints across, and like tensors of all layers down."""
    by_name = {each.name: each for each in tensors}
    marks = [
        (pattern, place, mark)
        for pattern, names in fold(by_name).items()
        for name in names
        for place, mark in _marks(by_name[name])
    ]
    if not marks:
        return None
    # The first checkpoint has no change, so it has a column only for an anomaly.
    first = min(1, *(place for _, place, _ in marks))
    return model_map.grid(marks, dict(list(enumerate(labels))[first:]))


def _marks(tensor: _Tensor) -> Iterator[tuple[int, Mark]]:
    """By the place of the checkpoint. After its anomaly, a tensor is never shown as sound."""
    kinds = {anomaly.checkpoint: anomaly.kind for anomaly in tensor.anomalies}
    state: State = "pass" if kinds else tensor.state
    steps = zip(tensor.family.checkpoints, [None, *tensor.changes], strict=True)
    for place, (checkpoint, change) in enumerate(steps):
        if kind := kinds.get(checkpoint):
            if change is None or kind == "nonfinite":
                yield place, Mark(tensor.name, math.inf, "fail", _STATUSES[kind])
            else:
                yield place, Mark(tensor.name, severity(change), "fail")
            state = "earlier"
        elif state == "earlier":
            yield place, Mark(tensor.name, 0.0, state, f"failed before; change {number(change)}")
        elif change is not None:
            is_still_frozen = state == "fail" and change == 0 and tensor.entry.has_moved
            yield place, Mark(tensor.name, severity(change), "pass" if is_still_frozen else state)


def _labels(checkpoints: Sequence[str]) -> list[str]:
    """Each one's training step, or else the words of its path that the others do not share."""
    if len(set(checkpoints)) == 1:
        return [summary.short_name(name) for name in checkpoints]
    own = _own_words(checkpoints)
    steps = [_STEP.findall(summary.short_name(name)) for name in checkpoints]
    labels = [found[-1] if found else words for found, words in zip(steps, own, strict=True)]
    return labels if len(set(labels)) == len(labels) else own


def _own_words(paths: Sequence[str]) -> list[str]:
    words = [_WORD.findall(path) for path in paths]
    start = _shared(words)
    end = _shared([each[start:][::-1] for each in words])
    # A Trainer's final model has no name but that of the folder in which the others lie.
    return ["".join(each[start : len(each) - end]).strip("/") or "final" for each in words]


def _shared(lists: Sequence[Sequence[str]]) -> int:
    """How many words all begin with."""
    columns = enumerate(zip(*lists, strict=False))
    return next((at for at, words in columns if len(set(words)) > 1), min(map(len, lists)))

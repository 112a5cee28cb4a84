"""How each tensor moved along a run: frozen data that formats nothing."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from tensordiff._base.as_json import as_json
from tensordiff._outcome.codes import Code, Form
from tensordiff._outcome.notices import in_form, left_out_counts, warning_texts
from tensordiff._outcome.verdict import Outcome

SCHEMA_VERSION = 1

# From the gravest. docs/training.md defines them.
AnomalyKind = Literal["nonfinite", "lost", "zeroed", "fell_back", "remade", "jump", "stalled"]


@dataclass(frozen=True, slots=True)
class Course:
    key: str
    rel_l2: tuple[float | None, ...]  # for each step; None where the two cannot be compared
    unchanged: bool
    is_weight: bool  # a float tensor of the model, and not of the optimizer or the trainer

    @property
    def has_moved(self) -> bool:
        """A tensor that was never compared has neither moved nor stayed."""
        return not self.unchanged and any(change is not None for change in self.rel_l2)


@dataclass(frozen=True, slots=True)
class Anomaly:
    checkpoint: str
    key: str
    kind: AnomalyKind
    factor: float | None = None  # of a jump, over the tensor's largest other change
    others: int = 0  # tensors with an anomaly at the same checkpoint
    earlier: str | None = None  # the checkpoint to which it fell back, or since which it stalled
    scale: float | None = None  # its size over its size before, where that is the anomaly


@dataclass(frozen=True, slots=True)
class FamilyHistory:
    """Of the checkpoints of one model. Its anomalies are in the order of the run."""

    name: str
    checkpoints: tuple[str, ...]
    entries: tuple[Course, ...]
    anomalies: tuple[Anomaly, ...]
    moved_though_frozen: tuple[str, ...]
    still_though_trained: tuple[str, ...]
    # It is one checkpoint of no known place, after the one of its family that is nearest to it.
    is_stray: bool = False

    @property
    def failing_keys(self) -> set[str]:
        of_the_gate = (*self.moved_though_frozen, *self.still_though_trained)
        return {*of_the_gate, *(anomaly.key for anomaly in self.anomalies)}


@dataclass(frozen=True, slots=True)
class History:
    families: tuple[FamilyHistory, ...]  # the main one first
    anomalies: tuple[Anomaly, ...]  # of all families, the earliest and gravest first
    outcome: Outcome

    @property
    def checkpoints(self) -> tuple[str, ...]:
        return self.families[0].checkpoints

    @property
    def moved_though_frozen(self) -> tuple[str, ...]:
        return _each_once(family.moved_though_frozen for family in self.families)

    @property
    def still_though_trained(self) -> tuple[str, ...]:
        return _each_once(family.still_though_trained for family in self.families)

    @property
    def left_out(self) -> dict[str, int]:
        """How many things, for each reason. A key that is in every checkpoint counts once."""
        notices = in_form(Form.LEFT_OUT, self.outcome.notices)
        counts = left_out_counts(notices)
        return counts | {why: len(names) for why, names in self.not_selected.items()}

    @property
    def not_selected(self) -> dict[str, tuple[str, ...]]:
        """The keys and files that the user has left out, for each reason."""
        found: dict[str, list[tuple[str, ...]]] = {}
        for notice in self.outcome.notices:
            if notice.code is Code.NOT_SELECTED:
                found.setdefault(notice.text, []).append(notice.keys)
        return {why: _each_once(lists) for why, lists in found.items()}

    def to_dict(self) -> dict[str, Any]:
        main, *others = self.families
        document = {
            "schema_version": SCHEMA_VERSION,
            "ok": self.outcome.ok,
            "verdict": self.outcome.verdict.value,
            "checkpoints": main.checkpoints,
            "entries": main.entries,
            "other_families": [
                {"name": each.name, "checkpoints": each.checkpoints, "entries": each.entries}
                for each in others
            ],
            "first_anomaly": self.anomalies[0] if self.anomalies else None,
            "anomalies": self.anomalies,
            "moved_though_frozen": self.moved_though_frozen,
            "still_though_trained": self.still_though_trained,
            "undecided": self.outcome.undecided,
            "left_out": self.left_out,
            "warnings": warning_texts(self.outcome.notices),
        }
        return as_json(document)


def _each_once(lists: Iterable[Iterable[str]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(key for keys in lists for key in keys))

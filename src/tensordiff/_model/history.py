"""How each tensor moved along a run: frozen data that formats nothing."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from tensordiff._base.as_json import as_json
from tensordiff._outcome.notices import warning_texts
from tensordiff._outcome.verdict import Outcome

SCHEMA_VERSION = 1


@dataclass(frozen=True, slots=True)
class Course:
    key: str
    rel_l2: tuple[float | None, ...]  # for each step; None where the two cannot be compared
    unchanged: bool
    is_weight: bool  # a float tensor that is not the optimizer's


@dataclass(frozen=True, slots=True)
class Anomaly:
    checkpoint: str
    key: str
    kind: Literal["nonfinite", "jump", "lost"]
    factor: float | None = None  # of a jump, over the tensor's largest earlier change
    others: int = 0  # tensors with an anomaly at the same checkpoint


@dataclass(frozen=True, slots=True)
class History:
    checkpoints: tuple[str, ...]
    entries: tuple[Course, ...]
    first_anomaly: Anomaly | None
    moved_though_frozen: tuple[str, ...]
    still_though_trained: tuple[str, ...]
    outcome: Outcome

    @property
    def ok(self) -> bool:
        return self.outcome.ok

    @property
    def warnings(self) -> tuple[str, ...]:
        return warning_texts(self.outcome.notices)

    def to_dict(self) -> dict[str, Any]:
        names = (
            *("ok", "checkpoints", "entries", "first_anomaly"),
            *("moved_though_frozen", "still_though_trained", "warnings"),
        )
        return {"schema_version": SCHEMA_VERSION} | {n: as_json(getattr(self, n)) for n in names}

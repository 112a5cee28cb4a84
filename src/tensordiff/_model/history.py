"""How each tensor moved along a run: frozen data that formats nothing."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from tensordiff._base.as_json import as_json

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
    moved_though_frozen: tuple[str, ...] = ()
    still_though_trained: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return not (self.first_anomaly or self.moved_though_frozen or self.still_though_trained)

    def to_dict(self) -> dict[str, Any]:
        return {"schema_version": SCHEMA_VERSION, "ok": self.ok, **as_json(self)}

"""The figures of two curves or two completions, in words."""

from __future__ import annotations

from tensordiff._base.phrases import counted
from tensordiff._model.partings import Candidates, Curve
from tensordiff._model.results import Entry

from .text import number, percent


def parting_texts(entry: Entry) -> list[str]:
    if entry.status == "equal":
        return []
    if entry.curve:
        return [_curve_text(entry.curve)]
    return [_candidates_text(entry.candidates)] if entry.candidates else []


def _curve_text(curve: Curve) -> str:
    widest = f"{number(100 * curve.largest_gap)}%" if curve.largest_gap < 10 else "over 1,000%"
    if curve.parts_at is None:
        return f"they never diverge; the widest gap is {widest}"
    apart = counted(curve.steps_apart, curve._unit)
    return f"apart from {curve._unit} {curve.parts_at} on, at {apart} and by up to {widest}"


def _candidates_text(found: Candidates) -> str:
    def limit(value: float | None) -> str:
        return "" if value is None else f" (limit {number(value)})"

    return (
        f"the shared candidates differ by {number(found.median, 2)} in the median"
        f"{limit(found.median_limit)}, and by {number(found.worst, 2)} at position"
        f" {found.worst_position}{limit(found.worst_limit)}; KL at most {number(found.kl_max, 2)},"
        f" top-1 agreement {percent(found.top1_agreement)}"
    )

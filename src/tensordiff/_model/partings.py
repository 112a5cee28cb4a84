"""Where two training curves or two generated texts part: frozen data that formats nothing."""

from __future__ import annotations

from tensordiff._base.records import record


@record
class Curve:
    """Two series, over the steps that both have."""

    steps: int
    steps_apart: int
    parts_at: float | None  # the first of those steps
    largest_gap: float  # relative to expected
    _unit: str = "step"
    _points: tuple[tuple[float, float, float], ...] = ()  # to draw: step, expected and actual


@record
class Candidates:
    """Two completions, up to where their texts part. Differences are of log-probabilities."""

    positions: int
    parts_at: int | None
    near_tie: bool | None  # None unless they part
    median: float  # over the positions, of the mean difference on their shared candidates
    worst: float
    worst_position: int
    kl_max: float  # on the shared candidates, with all other tokens as one
    top1_agreement: float
    median_limit: float | None = None  # None where the user has given the limits
    worst_limit: float | None = None

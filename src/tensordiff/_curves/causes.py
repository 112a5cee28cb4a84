"""What holds for all the steps after two series part: a ratio, an offset, or a delay."""

from __future__ import annotations

import numpy as np

from tensordiff._base.phrases import counted
from tensordiff._model.results import Finding
from tensordiff._tensor.dtypes import Array

from .gaps import Gaps

_FEWEST_STEPS = 3
_UNEXPLAINED = 0.05  # share of the gap that a cause may leave, at the worst step
_MOST_DELAY = 3  # logged steps


def step_text(step: float, unit: str) -> str:
    return f"{unit} {step}"  # with no commas, so that it can be searched for in the log


def cause_of_parting(gaps: Gaps) -> Finding | None:
    return _new_nonfinite(gaps) or _delay(gaps) or _ratio_or_offset(gaps)


def _ratio_or_offset(gaps: Gaps) -> Finding | None:
    first = gaps.first
    expected, actual = gaps.expected[first:], gaps.actual[first:]
    if len(expected) < _FEWEST_STEPS:
        return None
    ratio = float(np.median((actual / expected)[expected != 0])) if expected.any() else 1.0
    offset = float(np.median(actual - expected))
    allowed = gaps.roundings[0][first:] * max(abs(ratio), 1) + gaps.roundings[1][first:]
    allowed += _UNEXPLAINED * np.abs(actual - expected)
    by_ratio = _excess(actual - expected * ratio, allowed)
    by_offset = _excess(actual - expected - offset, allowed)
    if min(by_ratio, by_offset) > 1 or not offset:
        return None
    since = f"from {step_text(gaps.step_at(first), gaps.unit)} on: actual = expected"
    if by_ratio <= by_offset + 1e-6:  # a constant fits both ways
        digits = 4 if abs(ratio - 1) > 0.01 else 7
        return Finding("scaled", f"scaled {since} * {ratio:.{digits}g}")
    return Finding("offset", f"offset {since} {'-' if offset < 0 else '+'} {abs(offset):.4g}")


def _excess(residuals: Array, allowed: Array) -> float:
    shares = np.where(residuals == 0, 0.0, np.abs(residuals) / allowed)
    return float(np.nan_to_num(shares, nan=np.inf).max())


def _new_nonfinite(gaps: Gaps) -> Finding | None:
    is_new = gaps.is_apart & ~(np.isfinite(gaps.expected) & np.isfinite(gaps.actual))
    if not is_new.any():
        return None
    at = int(is_new.argmax())
    is_expected = np.isfinite(gaps.actual[at])
    side, value = ("expected", gaps.expected[at]) if is_expected else ("actual", gaps.actual[at])
    return Finding("nonfinite", f"{side} is {value} at {step_text(gaps.step_at(at), gaps.unit)}")


def _delay(gaps: Gaps) -> Finding | None:
    """One side has each value some steps later, as when one counts from 0 and one from 1."""
    rounding = gaps.roundings[0].max() + gaps.roundings[1].max()
    sides = ("later", gaps.expected, gaps.actual), ("earlier", gaps.actual, gaps.expected)
    for delay in range(1, _MOST_DELAY + 1):
        if gaps.is_apart[delay:-delay].sum() < _FEWEST_STEPS:
            break
        for when, leading, trailing in sides:
            if (np.abs(trailing[delay:] - leading[:-delay]) <= gaps.noise[delay:] + rounding).all():
                steps = counted(int(gaps.step_at(delay) - gaps.step_at(0)), gaps.unit)
                return Finding("shifted", f"shifted: actual has the same values, {steps} {when}")
    return None

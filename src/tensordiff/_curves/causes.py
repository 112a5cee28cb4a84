"""What holds for all the steps after two series part: a ratio, an offset, or a delay."""

from __future__ import annotations

import numpy as np

from tensordiff._base.phrases import counted
from tensordiff._model.results import Finding
from tensordiff._tensor.dtypes import Array

from .gaps import Gaps

_FEWEST_STEPS = 3
# Shares of the gap that a cause may leave. A fault moves the weights too, so few stay exact.
_LEFT_IF_EXACT = 0.01  # at the worst step
_USUALLY_LEFT = 0.05  # in the median
_SELDOM_LEFT = 0.3  # at nine steps of ten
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
    rounding = gaps.roundings[0][first:] * max(abs(ratio), 1) + gaps.roundings[1][first:]
    by_ratio = _unexplained(expected * ratio, expected, actual, rounding)
    by_offset = _unexplained(expected + offset, expected, actual, rounding)
    is_a_ratio = by_ratio.mean() <= by_offset.mean() + 1e-9  # a constant fits both ways
    left = by_ratio if is_a_ratio else by_offset
    if not offset or np.median(left) > _USUALLY_LEFT or np.quantile(left, 0.9) > _SELDOM_LEFT:
        return None
    is_exact = left.max() <= _LEFT_IF_EXACT
    since = f"from {step_text(gaps.step_at(first), gaps.unit)} on: actual"
    since += " = expected" if is_exact else " is about expected"
    digits = 4 if is_exact else 3
    if is_a_ratio:
        digits += 0 if abs(ratio - 1) > 0.01 else 3
        return Finding("scaled", f"scaled {since} * {ratio:.{digits}g}")
    sign = "-" if offset < 0 else "+"
    return Finding("offset", f"offset {since} {sign} {abs(offset):.{digits}g}")


def _unexplained(fit: Array, expected: Array, actual: Array, rounding: Array) -> Array:
    """At each step, the share of the gap that the fit leaves."""
    left = np.maximum(np.abs(actual - fit) - rounding, 0.0)
    shares = np.where(left == 0, 0.0, left / np.abs(actual - expected))
    return np.fmin(shares, 1e6)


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

"""Every element must lie within a tolerance, and their errors must not lean one way."""

from __future__ import annotations

import math
from functools import lru_cache

from tensordiff._kernel.error_shape import error_by_gain, error_by_offset
from tensordiff._kernel.scale import ScaledBounds
from tensordiff._kernel.tally import Bounds, Tally
from tensordiff._model.results import Finding, Quantization, Tolerance
from tensordiff._outcome.notices import Notice
from tensordiff._scan.chunk import Maker, Measured
from tensordiff._tensor import dtypes

from .budget import scaled_bounds_for
from .criterion import Criterion, Ruling, Setting, Subject
from .zeroed import RuinCheck, Zeroed

# The gain or offset, relative to the tensor's size, that rounding can give.
_BIAS_OF_HALF = 0.505  # in eps: a tensor of one value is all rounded the same way, by half a step
_BIAS_OF_FLOAT32 = 3e-6  # sound gradients and softmaxes of three models showed up to 2.1e-6
_BIAS_OF_FLOAT64 = 1e-10


class Elements(Criterion):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._ruin = RuinCheck()

    def takes(self, subject: Subject) -> bool:
        return True

    def scaled_bounds(self, subject: Subject) -> ScaledBounds | None:
        if subject.budget.rounding is not None:
            return None
        return scaled_bounds_for(*subject.types, subject.pair.policy)

    def needs(self, subject: Subject) -> tuple[Maker, ...]:
        return (Zeroed,) if subject.budget.is_cast else ()

    def rule_on(self, subject: Subject, measured: Measured) -> Ruling:
        tally, bounds = measured.tally, measured.bounds or subject.bounds
        ruling = by_elements(tally, bounds)
        if ruling.passes and not tally.equal:
            if subject.pair.policy.has_own_limits:
                ruling = ruling._replace(findings=_below_atol(tally, bounds))
            elif bias := _bias(subject, tally, bounds):
                ruling = ruling._replace(passes=False, findings=(bias,))
        if subject.budget.is_cast:
            scheme = f"{subject.expected.dtype} to {subject.actual.dtype}"
            ruling = ruling._replace(quantization=Quantization(scheme))
            return self._ruin.amend(ruling, subject, measured)
        return ruling

    def notices(self) -> list[Notice]:
        return list(self._ruin.notices())


class OwnTolerance(Elements):
    """A rule that gives a key its tolerance outranks every flag."""

    def takes(self, subject: Subject) -> bool:
        return subject.pair.has_own_tolerance


def by_elements(tally: Tally, bounds: Bounds) -> Ruling:
    return _plain_ruling(not tally.mismatched, bounds)


@lru_cache(maxsize=1024)
def _plain_ruling(passes: bool, bounds: Bounds) -> Ruling:
    return Ruling(passes, tolerance=Tolerance(bounds.rtol, bounds.atol))


def _below_atol(tally: Tally, bounds: Bounds) -> tuple[Finding, ...]:
    """Says so if the user's atol is larger than the values, which rtol alone would fail."""
    if not (tally.moments and tally.moments.excess and tally.peak <= bounds.atol):
        return ()
    how = "passes" if tally.moments.actual_rms else "actual is all zeros, and passes"
    return (Finding("below_atol", f"{how} only because the values lie below atol {bounds.atol:g}"),)


def _bias(subject: Subject, tally: Tally, bounds: Bounds) -> Finding | None:
    """A gain or an offset that is more than rounding and chance can give."""
    moments, types = tally.moments, subject.types
    if not (moments and moments.expected_rms and types[0].inexact and types[1].inexact):
        return None
    by_chance = (bounds.atol + bounds.rtol * tally.peak) / math.sqrt(moments.pairs)
    allowed = _bias_of_rounding(dtypes.coarser(*types).eps) * moments.expected_rms + by_chance
    by_gain, by_offset = error_by_gain(moments), error_by_offset(moments)
    if max(by_gain, by_offset) <= allowed:
        return None
    why = (
        "; each element is within tolerance, but rounding errors would not all have the same"
        " direction"
    )
    if by_gain >= by_offset:
        gain = moments.cosine * moments.actual_rms / moments.expected_rms - 1
        return Finding("scaled", f"scaled: actual = expected * (1 {_signed(gain)}){why}")
    shift = moments.actual_mean - moments.expected_mean
    return Finding("offset", f"offset: actual = expected {_signed(shift)}{why}")


def _bias_of_rounding(eps: float) -> float:
    if eps < 1e-15:
        return _BIAS_OF_FLOAT64
    return max(_BIAS_OF_FLOAT32, _BIAS_OF_HALF * eps)


def _signed(number: float) -> str:
    return f"{'-' if number < 0 else '+'} {abs(number):.2g}"

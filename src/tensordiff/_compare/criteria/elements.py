"""Every element must lie within a tolerance."""

from __future__ import annotations

from functools import lru_cache

from tensordiff._kernel.tally import Bounds, Tally
from tensordiff._model.results import Finding, Tolerance
from tensordiff._options.options import Policy
from tensordiff._scan.chunk import Measured
from tensordiff._tensor import dtypes
from tensordiff._tensor.dtypes import DType

from .criterion import Criterion, Subject, Verdict

# (rtol, atol) by the float's precision, which a complex type shares with its parts.
_DEFAULTS = {2.0**-23: (1.3e-6, 1e-5), 2.0**-10: (1e-3, 1e-5), 2.0**-7: (1.6e-2, 1e-5)}


class Elements(Criterion):
    def takes(self, subject: Subject) -> bool:
        return True

    def verdict(self, subject: Subject, measured: Measured) -> Verdict:
        return by_elements(measured.tally, subject.bounds)


class OwnTolerance(Elements):
    """A rule that gives a key its tolerance outranks every flag."""

    def takes(self, subject: Subject) -> bool:
        return subject.pair.has_own_tolerance


def by_elements(tally: Tally, bounds: Bounds) -> Verdict:
    verdict = _plain_verdict(not tally.mismatched, bounds)
    if verdict.passes and tally.moments and tally.moments.excess and tally.peak <= bounds.atol:
        # It would fail on its relative tolerance alone.
        how = "passes" if tally.moments.actual_rms else "actual is all zeros, and passes"
        text = f"{how} only because the values lie below atol {bounds.atol:g}"
        return verdict._replace(findings=(Finding("below_atol", text),))
    return verdict


@lru_cache(maxsize=1024)
def _plain_verdict(passes: bool, bounds: Bounds) -> Verdict:
    return Verdict(passes, Tolerance(bounds.rtol, bounds.atol))


@lru_cache(maxsize=1024)
def bounds_for(expected: DType, actual: DType, policy: Policy) -> Bounds:
    if not (expected.numeric and actual.numeric):
        return Bounds(0.0, 0.0, policy.equal_nan)
    coarser = dtypes.coarser(expected, actual)
    if not coarser.inexact:
        return Bounds(0.0, float(policy.int_atol))
    if not (expected.inexact and actual.inexact):
        rtol, atol = 0.0, float(policy.int_atol)  # an integer is exact, whatever it is held against
    elif coarser.eps < 1e-15:
        rtol, atol = 1e-7, 1e-7
    else:
        rtol, atol = _DEFAULTS.get(coarser.eps, (0.0, 0.0))
    return Bounds(
        rtol if policy.rtol is None else policy.rtol,
        atol if policy.atol is None else policy.atol,
        policy.equal_nan,
    )

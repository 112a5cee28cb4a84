"""Every element must lie within a tolerance."""

from __future__ import annotations

from functools import lru_cache

from tensordiff._kernel.tally import Bounds, Tally
from tensordiff._model.results import Finding, Quantization, Tolerance
from tensordiff._scan.chunk import Measured

from .criterion import Criterion, Ruling, Subject


class Elements(Criterion):
    def takes(self, subject: Subject) -> bool:
        return True

    def rule_on(self, subject: Subject, measured: Measured) -> Ruling:
        if subject.budget.rounding is None:
            return by_elements(measured.tally, subject.bounds)
        ruling = _plain_ruling(not measured.tally.mismatched, subject.bounds)
        if subject.budget.is_cast:
            scheme = f"{subject.expected.dtype} to {subject.actual.dtype}"
            return ruling._replace(quantization=Quantization(scheme))
        return ruling


class OwnTolerance(Elements):
    """A rule that gives a key its tolerance outranks every flag."""

    def takes(self, subject: Subject) -> bool:
        return subject.pair.has_own_tolerance


def by_elements(tally: Tally, bounds: Bounds) -> Ruling:
    ruling = _plain_ruling(not tally.mismatched, bounds)
    if ruling.passes and tally.moments and tally.moments.excess and tally.peak <= bounds.atol:
        # It would fail on its relative tolerance alone.
        how = "passes" if tally.moments.actual_rms else "actual is all zeros, and passes"
        text = f"{how} only because the values lie below atol {bounds.atol:g}"
        return ruling._replace(findings=(Finding("below_atol", text),))
    return ruling


@lru_cache(maxsize=1024)
def _plain_ruling(passes: bool, bounds: Bounds) -> Ruling:
    return Ruling(passes, tolerance=Tolerance(bounds.rtol, bounds.atol))

"""A float tensor is judged as a whole, from its values or from its fingerprint."""

from __future__ import annotations

from tensordiff._model.results import NormLimits
from tensordiff._scan.chunk import Measured

from .criterion import Criterion, Ruling, Subject


def _has_gates(subject: Subject) -> bool:
    if not subject.pair.policy.has_norm_gates:
        return False
    return subject.expected.element_type.inexact and subject.actual.element_type.inexact


class NormGates(Criterion):
    """--max-rel-l2 and --min-cosine."""

    def takes(self, subject: Subject) -> bool:
        return _has_gates(subject)

    def rule_on(self, subject: Subject, measured: Measured) -> Ruling:
        policy, distance = subject.pair.policy, measured.distance
        passes = distance.nonfinite_agree
        if policy.max_rel_l2 is not None:
            passes &= distance.rel_l2 <= policy.max_rel_l2
        if policy.min_cosine is not None:
            passes &= distance.cosine >= policy.min_cosine
        return Ruling(passes, "norms", norm_limits=NormLimits(policy.max_rel_l2, policy.min_cosine))


class OwnNormGates(NormGates):
    """A rule that gives a key these gates outranks every flag."""

    def takes(self, subject: Subject) -> bool:
        return subject.pair.has_own_tolerance and _has_gates(subject)


class SameBits(Criterion):
    """A fingerprint has no elements to hold to a tolerance."""

    def takes(self, subject: Subject) -> bool:
        return subject.has_fingerprint and not _has_gates(subject)

    def rule_on(self, subject: Subject, measured: Measured) -> Ruling:
        return Ruling(measured.tally.equal and measured.distance.nonfinite_agree, "bits")

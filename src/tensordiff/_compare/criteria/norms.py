"""--max-rel-l2 and --min-cosine: a float tensor is judged as a whole."""

from __future__ import annotations

from tensordiff._model.results import NormLimits
from tensordiff._scan.chunk import Measured

from .criterion import Criterion, Subject, Verdict


class NormGates(Criterion):
    def takes(self, subject: Subject) -> bool:
        types = subject.expected.element_type, subject.actual.element_type
        return subject.pair.policy.has_norm_gates and all(element.inexact for element in types)

    def verdict(self, subject: Subject, measured: Measured) -> Verdict:
        policy, tally = subject.pair.policy, measured.tally
        passes = not tally.nonfinite.mismatched
        if tally.moments and policy.max_rel_l2 is not None:
            passes &= tally.moments.rel_l2 <= policy.max_rel_l2
        if tally.moments and policy.min_cosine is not None:
            passes &= tally.moments.similarity >= policy.min_cosine
        return Verdict(passes, norm_limits=NormLimits(policy.max_rel_l2, policy.min_cosine))


class OwnNormGates(NormGates):
    """A rule that gives a key these gates outranks every flag."""

    def takes(self, subject: Subject) -> bool:
        return subject.pair.has_own_tolerance and super().takes(subject)

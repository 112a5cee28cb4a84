"""A pair with how it was judged, and the entry that reports it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING

from tensordiff._kernel.spread import Spread
from tensordiff._kernel.tally import Bounds, Tally, Witness
from tensordiff._model.pair import Pair
from tensordiff._model.partings import Candidates, Curve
from tensordiff._model.results import Element, Entry, Finding, Logits, LogProbs, Stats, Status
from tensordiff._model.sides import side_of
from tensordiff._tensor.boxes import Shape, unravel
from tensordiff._tensor.printed import lacks_a_dtype

from .criteria.criterion import Ruling

if TYPE_CHECKING:
    from .criteria.printed_pair import PrintedPair

_NO_ERRORS = (0.0,) * 8  # the figures of `Stats` from `max_abs` to `rel_l2`


@dataclass(slots=True, eq=False, repr=False)
class Case:
    """Its status is final. Explanations add findings and means."""

    pair: Pair
    status: Status
    failed: bool
    reasons: tuple[str, ...] = ()
    error: str | None = None
    findings: tuple[Finding, ...] = ()
    # Only where values were read:
    bounds: Bounds | None = None
    tally: Tally | None = None
    ruling: Ruling | None = None
    logits: Logits | None = None
    log_probs: LogProbs | None = None
    spreads: tuple[Spread, ...] = ()
    means: tuple[float | None, float | None] = (None, None)
    offers_tolerance: bool = False
    estimate: Stats | None = None  # in place of a tally, against a fingerprint
    printed: PrintedPair | None = None

    @property
    def has_diverged(self) -> bool:
        """A one-sided key has no sure place in the order of a trace, unless it is required."""
        if self.ruling and not self.ruling.can_diverge and self.reasons == ("values",):
            return False
        return self.status == "different" or (self.pair.is_required and self.status == "missing")


def entry_of(case: Case) -> Entry:
    pair, ruling, stats = case.pair, case.ruling, case.estimate
    expected = pair.expected and side_of(pair.expected, case.means[0])
    if case.tally and case.bounds and expected and expected.shape is not None:
        stats = _stats_of(case.tally, expected.shape, case.bounds)
    actual = pair.actual and side_of(pair.actual, case.means[1])
    if expected and actual and (tensors := pair.tensors) and "dtype" not in case.reasons:
        if lacks_a_dtype(tensors[1]):  # it has been held to its partner's
            actual = replace(actual, dtype=expected.dtype)
        elif lacks_a_dtype(tensors[0]):
            expected = replace(expected, dtype=actual.dtype)
    by_token, parting = ruling and ruling.by_token, ruling and ruling.parting
    return Entry(
        key=pair.key,
        status=case.status,
        failed=case.failed,
        expected=expected,
        actual=actual,
        reasons=case.reasons,
        tolerance=ruling and ruling.tolerance,
        stats=stats,
        findings=case.findings,
        error=case.error,
        logits=case.logits,
        log_probs=case.log_probs,
        trace=ruling and ruling.drift,
        quantization=ruling and ruling.quantization,
        norm_limits=ruling and ruling.norm_limits,
        curve=parting if isinstance(parting, Curve) else None,
        candidates=parting if isinstance(parting, Candidates) else None,
        _offers_tolerance=case.offers_tolerance,
        _expected_rms=_expected_rms(case),
        _basis=ruling.basis if ruling else "elements",
        _by_token=() if by_token is None else tuple((int(at), e) for at, e in by_token.T.tolist()),
    )


def _expected_rms(case: Case) -> float | None:
    if not (case.tally and (tensors := case.pair.tensors)):
        return None
    if not (tensors[0].element_type.inexact and tensors[1].element_type.inexact):
        return None
    return case.tally.moments.expected_rms if case.tally.moments else 0.0


def _element(witness: Witness, shape: Shape) -> Element:
    return Element(_index(witness.position, shape), witness.expected, witness.actual)


_index = lru_cache(maxsize=256)(unravel)  # equal tensors of one shape then share theirs


def _stats_of(tally: Tally, shape: Shape, bounds: Bounds) -> Stats:
    first = tally.first_mismatch and _element(tally.first_mismatch, shape)
    nonfinite, moments = tally.nonfinite, tally.moments
    counts = tally.pairs, tally.mismatched, *nonfinite[:4]  # each side's NaN, then infinities
    if moments is None:
        return Stats(
            *counts, worst=first, first_mismatch=first, nonfinite_mismatched=nonfinite.mismatched
        )
    worst, excess = _element(moments.worst, shape), moments.excess
    if tally.equal and not moments.max_abs:
        means = moments.expected_mean, moments.actual_mean
        return Stats(*counts, worst, first, *_NO_ERRORS, 1.0, *means, 0.0, nonfinite.mismatched)
    return Stats(
        *counts,
        worst=worst,
        first_mismatch=first,
        max_abs=moments.max_abs,
        min_abs=moments.min_abs,
        mean_abs=moments.mean_abs,
        std_abs=moments.std_abs,
        sum_abs=moments.sum_abs,
        max_rel=moments.max_rel,
        mean_rel=moments.sum_rel / moments.pairs,
        rel_l2=moments.rel_l2,
        cosine=moments.similarity,
        expected_mean=moments.expected_mean,
        actual_mean=moments.actual_mean,
        # The subtraction that gave the excess may have rounded down.
        passing_atol=math.nextafter(excess, math.inf) if excess and bounds.rtol else excess,
        nonfinite_mismatched=nonfinite.mismatched,
    )

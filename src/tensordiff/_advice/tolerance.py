"""Which failures may be offered a wider tolerance."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensordiff._activations.tokens import is_of_a_parameter
from tensordiff._compare.case import Case
from tensordiff._kernel.error_shape import is_even, is_systematic
from tensordiff._kernel.tally import Moments
from tensordiff._tensor import dtypes

# The rounding of a few steps in bfloat16, whatever type the result was saved in.
_LARGEST_NOISE = 0.02
# Too few elements cannot show whether an error is spread evenly, so theirs must be tiny.
_FEW_ELEMENTS = 16
_LARGEST_NOISE_IN_FEW = 1e-4
_NOISE_OF_WEIGHTS = 2e-5  # relative; they are copied, or at most summed in float32
_LARGEST_NOISE_IN_LOGITS = 0.5  # nats; a softmax ignores how large the logits are
_ROUNDED_UP = 1.02  # the offer is shown with three digits


def mark_tolerance_offers(cases: Sequence[Case]) -> None:
    """A flag holds for every key, so none is offered that would let a real fault pass too."""
    if {"missing", "unexpected"} <= {case.status for case in cases}:
        return  # it would also hold for the pairs that are still to be found
    offers, least_hiding = [], math.inf
    for case in cases:
        tally, ruling = case.tally, case.ruling
        if not (tally and tally.moments and ruling and ruling.tolerance) or ruling.passes:
            continue
        if tally.nonfinite.mismatched:
            continue
        if not tally.mismatched:
            return  # it failed for a gain or an offset, which no tolerance of the user's looks for
        if _looks_like_rounding(case, tally.moments):
            offers.append((case, tally.moments.excess))
        else:
            least_hiding = min(least_hiding, tally.moments.excess)
    for case, atol in offers:
        case.offers_tolerance = atol * _ROUNDED_UP < least_hiding


def _looks_like_rounding(case: Case, moments: Moments) -> bool:
    tensors = case.pair.tensors
    if case.ruling and case.ruling.quantization:
        return False  # a cast already has all the tolerance that rounding needs
    if not tensors or any(finding.kind not in ("cast", "rank") for finding in case.findings):
        return False
    if case.printed and case.printed.is_cut:
        return False  # its corners say little of the rest
    if case.logits and moments.excess > _LARGEST_NOISE_IN_LOGITS:
        return False
    coarser = dtypes.coarser(tensors[0].element_type, tensors[1].element_type)
    if not coarser.inexact:
        # The last step of 8-bit codes. In a mask, an index or a count, 1 is the whole meaning.
        are_codes = coarser.bits == 8 and moments.expected_rms >= 8
        return are_codes and moments.max_abs == 1 and not is_systematic(moments)
    if not moments.expected_rms or moments.excess > 0.25 * moments.expected_rms:
        return False
    if _is_a_weight(case.pair.key) and not case.findings and moments.rel_l2 > _NOISE_OF_WEIGHTS:
        return False  # a few steps of training look like noise too
    if moments.pairs >= _FEW_ELEMENTS and is_systematic(moments):
        return False
    if max(moments.max_rel, moments.rel_l2) <= min(4 * coarser.eps, _LARGEST_NOISE):
        return True
    largest = _LARGEST_NOISE if moments.pairs >= _FEW_ELEMENTS else _LARGEST_NOISE_IN_FEW
    # A large mean would make any fault look small.
    rms, mean = moments.expected_rms, moments.expected_mean
    deviation = rms * math.sqrt(max(1 - (mean / rms) ** 2, 0.0))
    is_small = moments.error_rms <= largest * deviation or moments.rel_l2 <= _LARGEST_NOISE_IN_FEW
    return is_small and is_even(moments)


def _is_a_weight(key: str) -> bool:
    return is_of_a_parameter(key) and not key.endswith(".grad")

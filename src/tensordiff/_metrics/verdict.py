"""Tolerances, and a finished tally as the figures of a report."""

from __future__ import annotations

import math
from functools import lru_cache

from .._core import dtypes
from .._core.dtypes import DType
from .._core.options import Policy
from .._core.results import Element, Stats
from .._core.tensor import Shape, unravel
from .tally import Bounds, Tally, Witness

# (rtol, atol) by the float's precision, which a complex type shares with its parts.
_DEFAULTS = {2.0**-23: (1.3e-6, 1e-5), 2.0**-10: (1e-3, 1e-5), 2.0**-7: (1.6e-2, 1e-5)}


@lru_cache(maxsize=1024)
def bounds_for(expected: DType, actual: DType, policy: Policy) -> Bounds:
    if not (expected.numeric and actual.numeric):
        return Bounds(0.0, 0.0, policy.equal_nan)
    coarser = dtypes.coarser(expected, actual)
    if not coarser.inexact:
        return Bounds(0.0, float(policy.int_atol))
    rtol, atol = (1e-7, 1e-7) if coarser.eps < 1e-15 else _DEFAULTS.get(coarser.eps, (0.0, 0.0))
    return Bounds(
        rtol if policy.rtol is None else policy.rtol,
        atol if policy.atol is None else policy.atol,
        policy.equal_nan,
    )


def _element(witness: Witness | None, shape: Shape) -> Element | None:
    if witness is None:
        return None
    return Element(unravel(witness.position, shape), witness.expected, witness.actual)


def stats_of(tally: Tally, shape: Shape, bounds: Bounds) -> Stats:
    *odd, odd_mismatched = tally.nonfinite
    counts = tally.pairs, tally.mismatched, odd[0], odd[1], odd[2], odd[3]
    first, moments = _element(tally.first_mismatch, shape), tally.moments
    if moments is None:
        return Stats(*counts, first, first, nonfinite_mismatched=odd_mismatched)
    same, excess = not moments.max_abs, moments.excess
    if moments.expected_rms:
        rel_l2 = moments.error_rms / moments.expected_rms
    else:
        rel_l2 = 0.0 if same else math.inf
    return Stats(
        *counts,
        _element(moments.worst, shape),
        first,
        moments.max_abs,
        moments.min_abs,
        moments.mean_abs,
        moments.std_abs,
        moments.sum_abs,
        moments.max_rel,
        moments.sum_rel / moments.pairs,
        rel_l2,
        1.0 if same else min(max(moments.cosine, -1.0), 1.0),
        moments.expected_mean,
        moments.actual_mean,
        # The subtraction that gave the excess may have rounded down.
        math.nextafter(excess, math.inf) if excess and bounds.rtol else excess,
        odd_mismatched,
    )

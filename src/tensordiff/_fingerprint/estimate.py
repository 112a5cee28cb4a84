"""Measures the pairs in which a side is a fingerprint. They are not scanned, but summed."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensordiff._kernel.tally import Distance, Tally
from tensordiff._model.dump import Fault
from tensordiff._model.pair import Pair
from tensordiff._model.results import Finding, Stats
from tensordiff._scan.chunk import Measured
from tensordiff._scan.jobs import Workers
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.fingerprinted import Marks
from tensordiff._tensor.tensor import Tensor

from .measure import marks_of, spread_in, sums_in
from .signs import norm_by_signs
from .sketch import is_flat, norm_of

_UNEXPLAINED = 0.1  # of the difference, what a likely cause may leave
_SKETCH_NOISE = 1e-6  # relative; a sketch is stored in complex64, so it shows nothing smaller


class Estimate(NamedTuple):
    """What the scan would have measured, as far as two sets of marks can tell."""

    measured: Measured
    stats: Stats | None  # None where the shapes differ
    cause: Finding | None  # the likeliest, should the pair fail
    is_joined: bool = False  # so the digest could not be used
    may_be_too_small: bool = False  # the distance, and by any amount


class _Marked:
    """A tensor with its marks."""

    def __init__(self, tensor: Tensor, marks: Marks) -> None:
        self.tensor, self.marks, self.spread = tensor, marks, spread_in(marks)
        self.norm = math.hypot(self.spread.mean, self.spread.std) * math.sqrt(self.spread.finite)
        self.identity = tensor.shape, tensor.dtype, marks.checks

    def distance(self, sketch: Array) -> float:
        with np.errstate(all="ignore"):
            return norm_of(self.marks.sketch - sketch, self.tensor.shape)


def estimates(pairs: Sequence[Pair], workers: Workers) -> Iterator[Estimate | Fault]:
    tensors = [tensor for pair in pairs for tensor in pair.tensors or ()]
    sides = [
        _Marked(tensor, marks) if isinstance(marks, Marks) else marks
        for tensor, marks in zip(tensors, marks_of(tensors, workers), strict=True)
    ]
    both = list(zip(pairs, sides[::2], sides[1::2], strict=True))
    keys_by_content = {
        side.identity: pair.key for pair, side, _ in both if isinstance(side, _Marked)
    }
    for pair, expected, actual in both:
        if isinstance(expected, Fault):
            yield Fault(f"{pair.key}: {expected.cause}")
        elif isinstance(actual, Fault):
            yield Fault(f"{pair.key}: {actual.cause}")
        else:
            owner = keys_by_content.get(actual.identity)
            yield _estimate(pair, expected, actual, None if owner == pair.key else owner)


def _estimate(pair: Pair, expected: _Marked, actual: _Marked, owner: str | None) -> Estimate:
    """`owner` is another key whose expected values actual holds."""
    if expected.tensor.shape != actual.tensor.shape:
        return Estimate(Measured(Tally()), None, _transposed(expected, actual, expected.norm))
    is_joined = expected.marks.digest is None or actual.marks.digest is None
    distance, may_be_too_small = _distance_between(expected, actual)
    may_be_too_small |= expected.tensor.element_type.kind == "complex"  # its parts were added
    is_equal = expected.identity == actual.identity and expected.spread[:6] == actual.spread[:6]
    if is_joined:
        is_equal &= (
            expected.tensor.element_type.numeric
            and not _SKETCH_NOISE * expected.norm < distance < math.inf
        )
    else:
        is_equal &= expected.marks.digest == actual.marks.digest
    figures = _distance(
        expected, actual, 0.0 if is_equal else distance, is_equal, pair.policy.equal_nan
    )
    return Estimate(
        Measured(Tally(expected.tensor.size, equal=is_equal), estimate=figures),
        _stats(expected, actual, figures, is_equal),
        None if is_equal else _likely_cause(expected, actual, distance, owner),
        is_joined,
        may_be_too_small and not is_equal,
    )


def _distance_between(expected: _Marked, actual: _Marked) -> tuple[float, bool]:
    """The greatest that any of the marks show; and whether the truth may be far greater."""
    by_norms, noise = abs(expected.norm - actual.norm), _SKETCH_NOISE * expected.norm
    by_frequencies = actual.distance(expected.marks.sketch)
    with np.errstate(all="ignore"):
        if expected.marks.signed is not None and actual.marks.signed is not None:
            by_signs = norm_by_signs(actual.marks.signed - expected.marks.signed)
            found = [by_norms, by_signs, 0.0 if by_frequencies <= noise else by_frequencies]
            return _greatest(found), False
        is_sure = by_frequencies <= noise or is_flat(actual.marks.sketch - expected.marks.sketch)
    return _greatest([by_norms, by_frequencies]), not is_sure


def _greatest(distances: list[float]) -> float:
    """Sums that have overflowed give NaN."""
    return math.inf if any(map(math.isnan, distances)) else max(distances)


def _distance(
    expected: _Marked, actual: _Marked, distance: float, is_equal: bool, equal_nan: bool
) -> Distance:
    if is_equal:
        return Distance(0.0, 1.0, nonfinite_agree=equal_nan or not expected.spread.nan)
    norms, radial = expected.norm * actual.norm, expected.norm - actual.norm
    return Distance(
        rel_l2=distance / expected.norm if expected.norm else math.inf if distance else 0.0,
        cosine=max(1 - (distance * distance - radial * radial) / norms / 2, -1.0) if norms else 0.0,
        # Where a NaN lies, no sum can tell.
        nonfinite_agree=expected.spread.finite == actual.spread.finite == expected.tensor.size,
    )


def _stats(expected: _Marked, actual: _Marked, figures: Distance, is_equal: bool) -> Stats:
    before, after, is_numeric = expected.spread, actual.spread, expected.tensor.element_type.numeric
    return Stats(
        count=expected.tensor.size,
        mismatched=0 if is_equal else None,
        expected_nan=before.nan,
        actual_nan=after.nan,
        expected_inf=before.inf,
        actual_inf=after.inf,
        worst=None,
        first_mismatch=None,
        rel_l2=figures.rel_l2 if is_numeric else None,
        cosine=figures.cosine if is_numeric else None,
        expected_mean=before.mean if before.finite else None,
        actual_mean=after.mean if after.finite else None,
        nonfinite_mismatched=abs(before.nan - after.nan) + abs(before.inf - after.inf),
        estimated=True,
    )


def _transposed(expected: _Marked, actual: _Marked, distance: float) -> Finding | None:
    shape = expected.tensor.shape
    if len(shape) == 2 and shape == actual.tensor.shape[::-1]:
        if actual.distance(sums_in(expected.marks).transposed().sketch) < _UNEXPLAINED * distance:
            return Finding("transposed", "likely transposed")
    return None


def _likely_cause(
    expected: _Marked, actual: _Marked, distance: float, owner: str | None
) -> Finding | None:
    if actual.spread.nan > expected.spread.nan or actual.spread.inf > expected.spread.inf:
        return Finding("nonfinite", "new NaN or inf in actual")
    if actual.spread.zeros == actual.tensor.size and expected.norm:
        return Finding("zeros", "actual is all zeros")
    if owner and actual.spread.std:
        return Finding("swapped", f"likely holds the expected values of {owner}")
    if transposed := _transposed(expected, actual, distance):
        return transposed
    for sign in (1, -1) if expected.norm else ():
        factor = sign * actual.norm / expected.norm
        if actual.distance(factor * expected.marks.sketch) < _UNEXPLAINED * distance:
            return Finding(
                "scaled", f"likely scaled by a constant: actual = expected * {factor:.4g}"
            )
    return None

"""The statistics of a run of element pairs, and how two runs merge."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tensordiff._base.records import NamedTuple

RELATIVE_FLOOR = 1e-6


class Bounds(NamedTuple):
    """When a pair of elements passes."""

    rtol: float
    atol: float
    equal_nan: bool = True


class Witness(NamedTuple):
    position: int  # in C order
    expected: Any
    actual: Any


class Moments(NamedTuple):
    """Figures over the pairs that are finite on both sides.

    Means, roots and a cosine are kept in place of sums of squares, which would overflow.
    """

    pairs: int
    worst: Witness
    expected_mean: float
    actual_mean: float
    expected_rms: float
    actual_rms: float
    cosine: float = 1.0
    max_abs: float = 0.0
    min_abs: float = 0.0
    sum_abs: float = 0.0
    std_abs: float = 0.0
    max_rel: float = 0.0
    sum_rel: float = 0.0
    excess: float = 0.0  # the largest |a - e| - rtol * |e|, or 0

    @property
    def mean_abs(self) -> float:
        return self.sum_abs / self.pairs

    @property
    def error_rms(self) -> float:
        return math.hypot(self.mean_abs, self.std_abs)

    @property
    def rel_l2(self) -> float:
        if self.expected_rms:
            return self.error_rms / self.expected_rms
        return math.inf if self.max_abs else 0.0

    @property
    def similarity(self) -> float:
        """The cosine as it is reported: exactly 1 for equal values."""
        return min(max(self.cosine, -1.0), 1.0) if self.max_abs else 1.0

    def merge(self, other: Moments) -> Moments:
        pairs = self.pairs + other.pairs
        mine, theirs = self.pairs / pairs, other.pairs / pairs
        my_root, their_root = math.sqrt(mine), math.sqrt(theirs)
        e1, e2 = self.expected_rms * my_root, other.expected_rms * their_root
        a1, a2 = self.actual_rms * my_root, other.actual_rms * their_root
        e, a = math.hypot(e1, e2), math.hypot(a1, a2)
        cosine = 0.0
        if e and a:
            cosine = self.cosine * (e1 / e) * (a1 / a) + other.cosine * (e2 / e) * (a2 / a)
        between = (self.mean_abs - other.mean_abs) * my_root * their_root
        i_am_worse = (self.max_abs, -self.worst.position) > (other.max_abs, -other.worst.position)
        return Moments(
            pairs=pairs,
            worst=self.worst if i_am_worse else other.worst,
            expected_mean=self.expected_mean * mine + other.expected_mean * theirs,
            actual_mean=self.actual_mean * mine + other.actual_mean * theirs,
            expected_rms=e,
            actual_rms=a,
            cosine=cosine,
            max_abs=max(self.max_abs, other.max_abs),
            min_abs=min(self.min_abs, other.min_abs),
            sum_abs=self.sum_abs + other.sum_abs,
            std_abs=math.hypot(self.std_abs * my_root, other.std_abs * their_root, between),
            max_rel=max(self.max_rel, other.max_rel),
            sum_rel=self.sum_rel + other.sum_rel,
            excess=max(self.excess, other.excess),
        )


class Distance(NamedTuple):
    """Of two whole tensors, over the pairs that are finite on both sides."""

    rel_l2: float
    cosine: float
    nonfinite_agree: bool  # each NaN and infinity is known to have its like on the other side


class NonFinite(NamedTuple):
    expected_nan: int = 0
    actual_nan: int = 0
    expected_inf: int = 0
    actual_inf: int = 0
    mismatched: int = 0


ALL_FINITE = NonFinite()


class Tally(NamedTuple):
    pairs: int = 0
    mismatched: int = 0
    equal: bool = True
    first_mismatch: Witness | None = None
    moments: Moments | None = None
    peak: float = 0.0  # the largest finite |expected|
    nonfinite: NonFinite = ALL_FINITE

    def merge(self, other: Tally) -> Tally:
        if not self.pairs:
            return other
        first, second = self.first_mismatch, other.first_mismatch
        if first is None or (second is not None and second.position < first.position):
            first = second
        moments, nonfinite = self.moments or other.moments, self.nonfinite
        if self.moments and other.moments:
            moments = self.moments.merge(other.moments)
        if other.nonfinite is not ALL_FINITE:
            nonfinite = NonFinite(*map(sum, zip(nonfinite, other.nonfinite, strict=True)))
        return Tally(
            pairs=self.pairs + other.pairs,
            mismatched=self.mismatched + other.mismatched,
            equal=self.equal and other.equal,
            first_mismatch=first,
            moments=moments,
            peak=max(self.peak, other.peak),
            nonfinite=nonfinite,
        )

    def moved(self, place: Callable[[int], int]) -> Tally:
        """With its positions translated, in a way that keeps their order."""
        first, moments = self.first_mismatch, self.moments
        if first:
            first = first._replace(position=place(first.position))
        if moments:
            worst = moments.worst._replace(position=place(moments.worst.position))
            moments = moments._replace(worst=worst)
        return self._replace(first_mismatch=first, moments=moments)

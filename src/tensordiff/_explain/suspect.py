"""A failing pair, as the diagnoses see it."""

from __future__ import annotations

import math
from typing import NamedTuple

from .._core import dtypes
from .._core.tensor import Tensor
from .._metrics.tally import Bounds, Tally


class Suspect(NamedTuple):
    expected: Tensor
    actual: Tensor
    bounds: Bounds
    tally: Tally | None  # None when the shapes differ

    @property
    def eps(self) -> float:
        return dtypes.coarser(self.expected._element, self.actual._element).eps

    @property
    def is_far(self) -> bool:
        """The failing elements are as far off as other values of the tensor would be."""
        if not (self.tally and self.tally.mismatched and (moments := self.tally.moments)):
            return False
        rms, mean = moments.expected_rms, abs(moments.expected_mean)
        spread = math.sqrt(max(rms - mean, 0.0)) * math.sqrt(rms + mean)
        among_failing = moments.error_rms * math.sqrt(moments.pairs / self.tally.mismatched)
        return among_failing >= 0.3 * spread

    def holds_values_of(self, other: Tally) -> bool:
        """Whether `actual` has the mean and size of `other`'s expected values.

        Rounding averages out over a tensor, so the test is tight enough to reject most
        unrelated tensors of the same distribution.
        """
        ours, theirs = self.tally and self.tally.moments, other.moments
        if not ours or not theirs or not theirs.expected_rms:
            return False
        rms = theirs.expected_rms
        noise = max(self.eps, self.bounds.rtol) * rms + self.bounds.atol
        slack = 3 * noise / math.sqrt(ours.pairs) + rms * (self.eps**2 / 4 + 1e-9)
        gaps = ours.actual_rms - rms, ours.actual_mean - theirs.expected_mean
        return max(map(abs, gaps)) <= slack

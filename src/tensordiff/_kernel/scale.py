"""An absolute tolerance that shrinks with the size of the expected tensor.

That size is known only once all is read. So a scan counts mismatches by a guess, and counts again
in the rare case that the guess was wrong and it matters.
"""

from __future__ import annotations

import math

import numpy as np

from tensordiff._base.records import NamedTuple

from .native import Values
from .tally import Bounds, Tally

_SAMPLE = 4096  # elements, which put the root mean square of a normal tensor within 1%


class ScaledBounds(NamedTuple):
    widest: Bounds  # for a tensor of size 1 or more
    least_atol: float  # the step between the smallest values of the dtype

    def at(self, size: float) -> Bounds:
        """The size is rounded to a power of two, so that a guess is usually exact."""
        if size >= 1:
            return self.widest
        scale = 2.0 ** round(math.log2(size)) if size else 0.0
        return self.widest._replace(atol=max(self.widest.atol * scale, self.least_atol))

    def guessed(self, expected: Values) -> Bounds:
        step = len(expected.stored) // _SAMPLE | 1  # odd, so as not to stay in one column
        sample = np.abs(expected.element_type.decode(expected.stored[::step])).astype(np.float64)
        finite = sample[np.isfinite(sample)]
        with np.errstate(over="ignore", under="ignore"):
            return self.at(math.sqrt(np.square(finite).mean()) if finite.size else 1.0)

    def fitted(self, tally: Tally) -> Bounds:
        """The size is the root mean square, or the peak if the whole is within rounding noise.

        Rounding is largest beside the largest values. By the root mean square alone, 45 of 101
        sound float32 gradients of MiniLM failed; none was off by more than 2.8e-6 as a whole.
        """
        if (moments := tally.moments) is None:
            return self.widest
        usual = self.at(moments.expected_rms)
        if moments.excess > usual.atol and moments.rel_l2 <= self.widest.atol:
            return self.at(tally.peak)
        return usual


def recounted(tally: Tally, counted_by: Bounds | None, wanted: Bounds) -> Tally | None:
    """The tally as `wanted` would give it, or None if only the values can tell."""
    if counted_by == wanted or tally.equal:
        return tally
    if tally.nonfinite.mismatched or (tally.moments and tally.moments.excess > wanted.atol):
        return None
    return tally._replace(mismatched=0, first_mismatch=None)

"""A failing pair, as the diagnoses see it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

import numpy as np

from tensordiff._kernel.error_shape import is_even
from tensordiff._kernel.tally import Bounds, Moments, Tally
from tensordiff._model.pair import RankMap
from tensordiff._model.results import Finding
from tensordiff._scan.task import Task, agree, probe_of
from tensordiff._tensor import dtypes
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import Tensor

from .chance import ENOUGH_BITS, Samples
from .evidence import Evidence, is_far

Kind = TypeVar("Kind", bound=Evidence)
Fit = Literal["exact", "noisy"]

# The relative error of 4-bit codes, with a margin. A cause may leave this much unexplained.
USUAL_NOISE = 0.16
# It must also account for most of the error that there was.
LEAST_GAIN = 4.0
_FEWEST_FOR_NOISE = 64
_SURELY_ENOUGH = 4096  # failing elements that a claim gets right; each is worth a bit or more
_NOT_PRINTED = Bounds(0.0, 0.0)


@dataclass(frozen=True, slots=True)
class Suspect:
    expected: Tensor
    actual: Tensor
    bounds: Bounds  # how closely a cause must explain the difference, to be exact
    tally: Tally | None  # None when the shapes differ
    rank_maps: tuple[RankMap, ...] = ()
    gathered: tuple[Evidence, ...] = ()
    is_quantized: bool = False  # it is judged by its steps, so noise is no failure
    are_distributions: bool = False  # logits or log-probabilities, over the last axis
    digits: Bounds = _NOT_PRINTED  # how far printing may have moved an element

    def evidence(self, kind: type[Kind], *args: Any, **keywords: Any) -> Kind:
        """From the scan if it is complete; or else from another, with an accumulator made so."""
        for found in self.gathered:
            if isinstance(found, kind) and found.complete:
                return found
        task = Task((self.expected, self.actual), self.bounds, (lambda: kind(*args, **keywords),))
        return task.measure().needed(kind)

    def with_actual(self, actual: Tensor, *evidence: type[Evidence]) -> Suspect:
        """What is left to explain once the first of two steps is undone. It reads both tensors."""
        measured = Task((self.expected, actual), self.bounds, evidence).measure()
        gathered = tuple(found for found in measured.accumulators if isinstance(found, Evidence))
        return replace(self, actual=actual, tally=measured.tally, gathered=gathered)

    def fit(
        self, actual: Tensor, expected: Tensor | None = None, bits_to_choose: float = 0.0
    ) -> Fit | None:
        """Whether this rearranged tensor is the expected one, and not by luck.

        `bits_to_choose` is log2 of the number of claims like this one, where they are many.
        """
        expected = expected or self.expected
        fit = self.match(actual, expected)
        if fit == "exact" and not self.is_beyond_chance(actual, expected, bits_to_choose):
            return None
        return fit

    def match(self, actual: Tensor, expected: Tensor) -> Fit | None:
        """As `fit`, but an exact match may be luck. If a probe matches, all is read."""
        if agree(expected, actual, self.bounds):
            return "exact"
        if expected.shape != actual.shape or not self.noise:
            return None
        task = Task((expected, actual), self.bounds)
        probe = task.measure_region(probe_of(expected.shape)).tally.moments
        if probe is None or probe.rel_l2 > 2.5 * self.noise:
            return None
        left = task.measure().tally
        is_noise = (
            left.moments
            and not left.nonfinite.mismatched
            and self._is_noise(left.moments, left.peak)
        )
        return "noisy" if is_noise and Samples.of(expected, actual).most_values_match() else None

    def is_beyond_chance(
        self, actual: Tensor, expected: Tensor, bits_to_choose: float = 0.0, given: int = 0
    ) -> bool:
        """Of a claim under which these two agree. It gets `given` elements right at no risk."""
        needed = ENOUGH_BITS + bits_to_choose
        if not expected.element_type.numeric:
            return True
        if self.tally is None:
            samples = Samples.of(expected, actual)
            bits = samples.bits_of_any_value()
            # Values that are all within the tolerance of each other match however many they are.
            return expected.size * bits >= needed and (bits >= 1 or not samples.errors.any())
        # What agreed before the claim says nothing for it.
        mended = self.tally.mismatched - given
        if mended >= max(needed, _SURELY_ENOUGH):
            return True
        samples = Samples.of(expected, actual)
        return mended * min(samples.bits_of_a_changed_value(), self._bits_gained(samples)) >= needed

    def _bits_gained(self, after: Samples) -> float:
        """A value that was off by two steps of its type is easily put right."""
        assert self.tally
        moments, resolution = self.tally.moments, float(np.median(after.resolutions))
        if not (moments and moments.error_rms and resolution and self.tally.mismatched):
            return math.inf
        before = moments.error_rms * math.sqrt(moments.pairs / self.tally.mismatched)
        return math.log2(max(before / resolution, 2.0))

    def halves_the_typical_error(self, actual: Tensor, expected: Tensor) -> bool:
        """A claim about every value must not rest on a few outliers."""
        before = Samples.of(self.expected, self.actual).typical_error()
        return 2 * Samples.of(expected, actual).typical_error() <= before

    def _is_noise(self, left: Moments, peak: float) -> bool:
        """Small, spread over the tensor, and nowhere out of proportion."""
        return (
            self.is_accounted_for(left.rel_l2)
            and is_even(left)
            and left.max_abs <= 6 * left.rel_l2 * peak
        )

    def is_accounted_for(self, left: float) -> bool:
        """Whether a cause that leaves this relative error has explained the difference."""
        before = self.tally.moments.rel_l2 if self.tally and self.tally.moments else math.inf
        return left <= self.noise and LEAST_GAIN * left <= before * (2 if self.is_quantized else 1)

    def found(self, fit: Fit, kind: str, text: str, rule: str | None = None) -> Finding:
        """Where noise is left and would still fail, no rule accepts the difference."""
        if fit == "exact" or self.is_quantized:
            return Finding(kind, text, rule)
        return Finding(kind, f"{text}, to within noise")

    @property
    def noise(self) -> float:
        """The largest relative error that a cause may leave."""
        are_floats = self.expected.element_type.inexact and self.actual.element_type.inexact
        if not are_floats or self.expected.size < _FEWEST_FOR_NOISE:
            return 0.0
        steps = [tensor.grid.coarseness for tensor in (self.expected, self.actual) if tensor.grid]
        return min(max(USUAL_NOISE, 1.5 * math.hypot(*steps)), 0.45)

    @property
    def eps(self) -> float:
        coarser = dtypes.coarser(self.expected.element_type, self.actual.element_type)
        return max(coarser.eps, self.digits.rtol)

    @property
    def is_far(self) -> bool:
        return self.tally is not None and is_far(self.tally)

    @property
    def may_be_rearranged(self) -> bool:
        """Its shapes agree, and actual may hold the expected values in other places."""
        return self.tally is not None and self.is_far and self.holds_values_of(self.tally)

    def holds_values_of(self, other: Tally) -> bool:
        """Whether `actual` has the mean and size of `other`'s expected values, but for noise."""
        own, of_other = self.tally and self.tally.moments, other.moments
        if not own or not of_other or not of_other.expected_rms:
            return False
        rms, share = of_other.expected_rms, max(self.eps, self.noise)
        noise = max(share, self.bounds.rtol) * rms + self.bounds.atol
        slack = 3 * noise / math.sqrt(own.pairs) + rms * (share**2 / 2 + 1e-9)
        gaps = own.actual_rms - rms, own.actual_mean - of_other.expected_mean
        return max(map(abs, gaps)) <= slack


def corner_of(matrix: Tensor, extents: tuple[int, int]) -> Array:
    """Its first rows and columns, in float64."""
    return matrix.element_type.decode(matrix.read_box((0, 0), extents)).astype(np.float64)

"""A failing pair, as the diagnoses see it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeVar

import numpy as np

from tensordiff._kernel.error_shape import is_even
from tensordiff._kernel.tally import Bounds, Moments, Tally
from tensordiff._model.pair import RankMap
from tensordiff._model.results import Finding
from tensordiff._scan.task import Task, agree
from tensordiff._tensor import dtypes
from tensordiff._tensor.boxes import Shape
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
_READ_AT_ONCE = 4096  # elements; a probe of so few would cost as much as all of them
_PROBE_MARGIN = 2.5  # a small part of a tensor may be so much noisier than the whole
_SQUARES_UNDERFLOW = 1e-140
_SURELY_ENOUGH = 4096  # failing elements that a claim gets right; each is worth a bit or more
_NOT_PRINTED = Bounds(0.0, 0.0)


@dataclass(frozen=True, eq=False, repr=False)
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
    _corners: dict[Shape, tuple[Array, Array]] = field(default_factory=dict, init=False)

    def corners(self, side: int) -> tuple[Array, Array]:
        """Both sides' first `side` places on each axis. The diagnoses share these, unchanged."""
        extents = tuple([min(extent, side) for extent in self.expected.shape])
        if extents not in self._corners:
            both = corner_of(self.expected, extents), corner_of(self.actual, extents)
            self._corners[extents] = both
        return self._corners[extents]

    def is_hopeless(self, error: float, size: float, count: int) -> bool:
        """A quick no to a `match`, from the norms of its error and its values in `count` places."""
        noise = self.noise if count * 2 > self.expected.size else _PROBE_MARGIN * self.noise
        # A corner of small values has the noise of the whole tensor all the same.
        moments = self.tally and self.tally.moments
        size = max(size, moments.expected_rms * math.sqrt(count)) if moments else size
        most = max(noise, self.bounds.rtol) * size + self.bounds.atol * math.sqrt(count)
        return size > _SQUARES_UNDERFLOW and 1.01 * most < error < math.inf

    @property
    def was_given_up(self) -> set[type[Evidence]]:
        """The kinds of evidence that the scan began to gather, and did not find worth it."""
        return {type(found) for found in self.gathered if not found.complete}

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
        if expected.shape != actual.shape:
            return None
        if not self.noise:
            return "exact" if agree(expected, actual, self.bounds) else None
        task = Task((expected, actual), self.bounds)
        if expected.size > _READ_AT_ONCE:
            probe = task.probe()
            if not probe.mismatched and task.passes(task.regions()):
                return "exact"
            if probe.moments is None or probe.moments.rel_l2 > _PROBE_MARGIN * self.noise:
                return None
        if not (left := task.measure().tally).mismatched:
            return "exact"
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

    @cached_property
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

    @cached_property
    def is_far(self) -> bool:
        return self.tally is not None and is_far(self.tally)

    @cached_property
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


def corner_of(tensor: Tensor, extents: Shape) -> Array:
    """Its first places on each axis, in float64."""
    return narrow_corner_of(tensor, extents).astype(np.float64)


def narrow_corner_of(tensor: Tensor, extents: Shape) -> Array:
    """The same, in the narrowest type that NumPy can compute with."""
    if extents[1:] == tensor.shape[1:]:
        return tensor.values(0, math.prod(extents)).reshape(extents)
    return tensor.element_type.decode(tensor.read_box((0,) * len(extents), extents))

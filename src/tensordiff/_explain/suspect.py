"""A failing pair, as the diagnoses see it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, TypeVar

from .._core import dtypes
from .._core.tensor import Tensor
from .._kernel.tally import Bounds, Tally
from .._pairing.pair import RankMap
from .._scan.task import Task, agree
from .evidence import Evidence, is_far

Kind = TypeVar("Kind", bound=Evidence)


@dataclass(frozen=True, slots=True)
class Suspect:
    expected: Tensor
    actual: Tensor
    bounds: Bounds  # how closely a cause must explain the difference
    tally: Tally | None  # None when the shapes differ
    rank_maps: tuple[RankMap, ...] = ()
    gathered: tuple[Evidence, ...] = ()

    def evidence(self, kind: type[Kind], *args: Any, **keywords: Any) -> Kind:
        """From the scan if it is complete; or else from another, with an accumulator made so."""
        for found in self.gathered:
            if isinstance(found, kind) and found.complete:
                return found
        task = Task((self.expected, self.actual), self.bounds, (lambda: kind(*args, **keywords),))
        return task.measure().needed(kind)

    def is_explained_by(self, actual: Tensor) -> bool:
        """Whether every element of this rearranged actual tensor passes. It reads both."""
        return agree(self.expected, actual, self.bounds)

    @property
    def eps(self) -> float:
        return dtypes.coarser(self.expected.element_type, self.actual.element_type).eps

    @property
    def is_far(self) -> bool:
        return self.tally is not None and is_far(self.tally)

    @property
    def may_be_rearranged(self) -> bool:
        """Its shapes agree, and actual may hold the expected values in other places."""
        return self.tally is not None and self.is_far and self.holds_values_of(self.tally)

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

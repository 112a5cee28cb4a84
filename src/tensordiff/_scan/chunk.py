"""What the scan hands to the accumulators, and what they promise in return."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Self, TypeVar

from tensordiff._base.records import NamedTuple
from tensordiff._kernel.native import Values
from tensordiff._kernel.tally import Bounds, Distance, Tally
from tensordiff._tensor.boxes import Box, Shape, ravel


class Chunk(NamedTuple):
    """A box of one tensor, or of a pair. Its arrays are valid only while it is being fed."""

    shape: Shape  # of the whole tensor
    box: Box
    sides: tuple[Values, ...]
    bounds: Bounds
    tally: Tally  # of this box; empty unless the task has bounds

    @property
    def start(self) -> int:
        return ravel(self.box.first, self.shape)


class Accumulator(ABC):
    """A measurement that is made in parts. Each region of a tensor gets its own; it is picklable.

    Regions merge in a fixed order, so the number of workers never changes a digit.
    """

    # Its chunks must be runs of the tensor that come in C order.
    in_order = False
    # Its chunks must also hold whole rows, as `row_length` counts them.
    whole_rows = False

    @abstractmethod
    def feed(self, chunk: Chunk) -> None: ...

    @abstractmethod
    def merge(self, later: Self) -> None: ...


Maker = Callable[[], Accumulator]
Kind = TypeVar("Kind", bound=Accumulator)


class Measured(NamedTuple):
    tally: Tally
    accumulators: tuple[Accumulator, ...] = ()
    estimate: Distance | None = None  # from a fingerprint, whose tally has no moments
    bounds: Bounds | None = None  # by which the tally counted; None if its regions differ in that

    @property
    def distance(self) -> Distance:
        if self.estimate:
            return self.estimate
        moments, agree = self.tally.moments, not self.tally.nonfinite.mismatched
        return (
            Distance(moments.rel_l2, moments.similarity, agree)
            if moments
            else Distance(0.0, 1.0, agree)
        )

    def of(self, kind: type[Kind]) -> Kind | None:
        return next((found for found in self.accumulators if isinstance(found, kind)), None)

    def needed(self, kind: type[Kind]) -> Kind:
        """An accumulator that the task asked for."""
        found = self.of(kind)
        assert found is not None
        return found

    def merge(self, later: Measured) -> Measured:
        for mine, theirs in zip(self.accumulators, later.accumulators, strict=True):
            mine.merge(theirs)
        bounds = self.bounds if self.bounds == later.bounds else None
        return Measured(self.tally.merge(later.tally), self.accumulators, bounds=bounds)

"""--adapter: a merged weight may differ by rounding, but must hold the update."""

from __future__ import annotations

from functools import partial
from typing import Any, Self

import numpy as np

from tensordiff._kernel.tally import Bounds
from tensordiff._model.results import Finding
from tensordiff._scan.chunk import Accumulator, Chunk, Maker, Measured
from tensordiff._tensor import dtypes
from tensordiff._tensor.tensor import Tensor

from .criterion import Criterion, Subject, Verdict
from .elements import by_elements

_MOST_LEFT = 0.4  # of the update, in the difference
_FEWEST_CHANGED = 8


class _Updates(Accumulator):
    """Of expected - base and actual - base: their products, and where the first is not 0."""

    in_order = True

    def __init__(self, base: Tensor, change: Tensor) -> None:
        self._base, self._change = base, change
        self.products, self.changed = np.zeros((2, 2)), 0
        self.fit = np.zeros(2)  # of actual's update to the true one, where rounding hides neither

    def feed(self, chunk: Chunk) -> None:
        element = chunk.sides[0].element_type
        base = self._base.values(chunk.start, chunk.start + chunk.box.size)
        base = element.decode(dtypes.encoded(base, element))
        with np.errstate(all="ignore"):
            updates = np.stack([side.decoded() - base for side in chunk.sides], dtype=np.float64)
            self.products += updates @ updates.T
        self.changed += int(np.count_nonzero(updates[0]))
        if not chunk.tally.equal:
            change = self._change.read(chunk.start, chunk.start + chunk.box.size)
            change[np.abs(change) < 2 * element.eps * np.abs(base)] = 0
            self.fit += np.nan_to_num(updates[1]) @ change, change @ change

    def merge(self, later: Self) -> None:
        self.products += later.products
        self.changed += later.changed
        self.fit += later.fit


class Merge(Criterion):
    def takes(self, subject: Subject) -> bool:
        options = self.setting.options
        has_tolerance = options.exact or options.rtol is not None or options.atol is not None
        return (
            options.adapter is not None
            and hasattr(subject.expected, "update")
            and not has_tolerance
        )

    def bounds(self, subject: Subject) -> Bounds:
        """The update and the sum may each have been rounded, in the coarsest of the types."""
        merged: Any = subject.expected
        eps = max(dtypes.coarser(merged.element_type, merged.base.element_type).eps, 2.0**-21)
        atol = eps * merged.largest_change() + (2.0**-24 if merged.dtype == "float16" else 0.0)
        return subject.bounds._replace(rtol=2 * eps, atol=atol)

    def needs(self, subject: Subject) -> tuple[Maker, ...]:
        merged: Any = subject.expected
        return (partial(_Updates, merged.base, merged.change),)

    def verdict(self, subject: Subject, measured: Measured) -> Verdict:
        verdict = by_elements(measured.tally, self.bounds(subject))._replace(findings=())
        merged: Any = subject.expected
        updates = measured.needed(_Updates)
        (ours, shared), (_, theirs) = updates.products.tolist()
        if updates.changed < _FEWEST_CHANGED or not ours > 0:
            text = f"the update is too small to show in {merged.dtype}"
            return verdict._replace(
                findings=(Finding("below_atol", text),) if verdict.passes else ()
            )
        factor = updates.fit[0] / updates.fit[1] if updates.fit[1] else 1.0
        left = max(ours + theirs - 2 * shared, 0.0)
        # Where the type changes on the way, the base's own rounding is in the difference too.
        most = _MOST_LEFT**2 * ours if merged.dtype == merged.base.dtype else max(theirs, 0.0)
        if verdict.passes and left <= most:
            return verdict
        if theirs <= 1e-4 * ours:
            finding = Finding("unmerged", "the adapter was left out: this is the base's weight")
        elif shared**2 > 0.3 * ours * theirs and abs(factor - 1) > 0.02:
            finding = Finding(
                "adapter_scale", f"merged with about {factor:.2g} times the adapter's scale"
            )
        else:
            return verdict._replace(passes=False)
        return verdict._replace(passes=False, findings=(finding,))

"""--adapter: whatever error its budget allows, a merged weight must hold the update."""

from __future__ import annotations

import math
from functools import partial
from typing import Self

import numpy as np

from tensordiff._base.phrases import counted, some
from tensordiff._model.results import Finding
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._scan.chunk import Accumulator, Chunk, Maker, Measured
from tensordiff._tensor import dtypes, views
from tensordiff._tensor.tensor import Tensor

from .criteria.budget import merge_in
from .criteria.criterion import Ruling, Subject

_MOST_LEFT = 0.4  # of the update's norm, in the difference
_FEWEST_CHANGED = 8  # elements; with fewer, rounding has swallowed the update
# Under the noise of a quantization, the update is measured as the factor that fits it to actual.
_STANDARD_ERRORS = 4.0  # by which that factor may miss 1
_LEAST_SLACK = 0.15  # on the factor; a quantizer that clips is not quite unbiased
_MOST_SLACK = 0.5  # past this, a factor of 0 could not be told from 1


class Updates(Accumulator):
    """Sums of each side's difference from the base, which is that side's update."""

    in_order = True

    def __init__(self, base: Tensor, change: Tensor, eps: float) -> None:
        """`change` is the true update, and `eps` that of the type in which it was added."""
        self._base, self._change, self._eps = base, change, eps
        self.products, self.changed = np.zeros((2, 2)), 0
        # Where rounding does not hide the change: its product with actual's update, its own
        # energy, and the variance that actual's errors give that product.
        self.fit = np.zeros(3)

    def feed(self, chunk: Chunk) -> None:
        element, span = chunk.sides[0].element_type, (chunk.start, chunk.start + chunk.box.size)
        base = element.decode(dtypes.encoded(self._base.values(*span), element))
        with np.errstate(all="ignore"):
            updates = np.stack([side.decoded() - base for side in chunk.sides], dtype=np.float64)
            self.products += updates @ updates.T
        self.changed += int(np.count_nonzero(updates[0]))
        if not chunk.tally.equal:
            change = self._change.read(*span)
            change = np.where(
                np.abs(change) < 2 * self._eps * np.abs(base), 0.0, change.astype(np.float64)
            )
            found = np.nan_to_num(updates[1])
            with np.errstate(all="ignore"):
                self.fit += (
                    found @ change,
                    change @ change,
                    (((found - change) * change) ** 2).sum(),
                )

    def merge(self, later: Self) -> None:
        self.products += later.products
        self.changed += later.changed
        self.fit += later.fit

    @property
    def factor(self) -> float:
        """By which the true update best fits actual's."""
        return float(self.fit[0] / self.fit[1]) if self.fit[1] else 1.0

    @property
    def standard_error(self) -> float:
        return float(math.sqrt(self.fit[2]) / self.fit[1]) if self.fit[1] else math.inf


class MergeCheck:
    """It runs beside whichever criterion judges the pair."""

    def __init__(self) -> None:
        self._unseen: list[str] = []

    def needs(self, subject: Subject, expected: Tensor) -> tuple[Maker, ...]:
        """`expected` has its axes as the scan will read them."""
        if subject.budget.rounding is None or (merged := merge_in(expected)) is None:
            return ()
        base, change = (views.rearranged_like(expected, t) for t in (merged.base, merged.change))
        eps = (
            merged.base.element_type.eps if subject.budget.is_quantized else merged.element_type.eps
        )
        return (partial(Updates, base, change, eps),)

    def amend(self, ruling: Ruling, subject: Subject, measured: Measured) -> Ruling:
        if (updates := measured.of(Updates)) is None:
            return ruling
        if subject.budget.is_quantized:
            return self._under_noise(ruling, subject, updates)
        return _under_rounding(ruling, subject, updates)

    def _under_noise(self, ruling: Ruling, subject: Subject, updates: Updates) -> Ruling:
        slack = max(_STANDARD_ERRORS * updates.standard_error, _LEAST_SLACK)
        if abs(updates.factor - 1) > slack:
            finding = _UNMERGED if abs(updates.factor) <= slack else _scaled(updates.factor)
            return ruling._replace(passes=False, findings=(finding,))
        if ruling.passes and slack > _MOST_SLACK and updates.changed:
            self._unseen.append(subject.pair.key)
        return ruling

    def notices(self) -> list[Notice]:
        if not self._unseen:
            return []
        text = (
            f"the adapter's update is too small to show under the quantization:"
            f" {some(self._unseen)}; compare the merged weights before they are quantized"
        )
        label = f"{counted(len(self._unseen), 'update')} too small to check"
        return [Notice(Code.UPDATE_TOO_SMALL, text, keys=tuple(self._unseen), label=label)]


_UNMERGED = Finding("unmerged", "the adapter was left out: this is the base's weight")


def _scaled(factor: float) -> Finding:
    return Finding("adapter_scale", f"merged with about {factor:.2g} times the adapter's scale")


def _under_rounding(ruling: Ruling, subject: Subject, updates: Updates) -> Ruling:
    merged = merge_in(subject.expected)
    assert merged
    (wanted, shared), (_, found) = updates.products.tolist()  # energies, and the product
    if updates.changed < _FEWEST_CHANGED or not wanted > 0:
        text = f"the update is too small to show in {merged.dtype}"
        return ruling._replace(findings=(Finding("below_atol", text),) if ruling.passes else ())
    # Where the type changes on the way, the base's own rounding is in the difference too.
    most_left = _MOST_LEFT**2 * wanted if merged.dtype == merged.base.dtype else found
    if ruling.passes and wanted + found - 2 * shared <= most_left:
        return ruling
    if found <= 1e-4 * wanted:
        return ruling._replace(passes=False, findings=(_UNMERGED,))
    is_mostly_the_update = shared**2 > 0.3 * wanted * found
    if is_mostly_the_update and abs(updates.factor - 1) > 0.02:
        return ruling._replace(passes=False, findings=(_scaled(updates.factor),))
    return ruling._replace(passes=False)

"""A pair with printed numbers is judged on what its digits and its gaps cannot explain.

It is no criterion of its own, so it holds under each of them:

1. Where a `...` left rows or columns out, both sides are cut down to those that were printed.
2. Each printed number is moved towards its partner, by no more than its rounding. The pair's
   criterion rules on what is left, so the rounding adds to whatever budget that has.
3. The statistics are those of the numbers as they were printed, at their true indices.
4. A pair that passes is undecided if it has gaps, or too few digits.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from tensordiff._base.phrases import counted, some
from tensordiff._kernel import reference
from tensordiff._kernel.native import Values
from tensordiff._kernel.pairs import tally_of
from tensordiff._kernel.tally import Bounds, Tally
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._scan.chunk import Accumulator, Chunk, Maker, Measured
from tensordiff._tensor import views
from tensordiff._tensor.boxes import Box, Shape, ravel, unravel
from tensordiff._tensor.strides import in_c_order
from tensordiff._tensor.tensor import Tensor

from .criterion import Ruling, Subject
from .printed_pair import ALMOST_ALL, PrintedPair

# A number says too little if its rounding is over this share of it: under about 2 digits.
_COARSE = 0.01
# Numbers that are the same to the last digit need only one digit: 1.5 may well be exactly that.
_COARSE_WHEN_SAME = 0.25
_FINER_THAN_FLOAT32 = 2.0**-24  # such digits name one value, as --exact needs


class AsPrinted(Accumulator):
    """The tally of the numbers before they were moved, and what their digits are worth."""

    def __init__(self, expected: Tensor, actual: Tensor, rounding: Tensor) -> None:
        self._tensors = expected, actual, rounding
        self.tally = Tally()
        self.nonzero = self.coarse = self.very_coarse = self.blurred = 0
        self.widest = 0.0  # of the roundings
        # Two printed numbers can be a whole unit apart only if a rounding boundary lies between.
        self.a_unit_apart, self.boundaries_by_chance = 0, 0.0

    def __getstate__(self) -> dict[str, object]:
        """It is pickled once it has been fed, and a table may be large."""
        return self.__dict__ | {"_tensors": ()}

    def feed(self, chunk: Chunk) -> None:
        *stored, half = (in_c_order(tensor.read_box(*chunk.box)) for tensor in self._tensors)
        place = partial(_place_in, chunk.shape, chunk.box)
        if not (is_shown := np.isfinite(half)).all():
            stored, half = [side[is_shown] for side in stored], half[is_shown]
            place = partial(_place_in, chunk.shape, chunk.box, kept=np.flatnonzero(is_shown))
        if not len(half):
            return
        expected, actual = map(Values, (t.element_type for t in self._tensors[:2]), stored)
        self.tally = self.tally.merge(tally_of(expected, actual, chunk.bounds).moved(place))
        if not (widest := float(half.max())):
            self.nonzero += len(half)
            return
        self.widest = max(self.widest, widest)
        e, a = (reference.widened(side.decoded()) for side in (expected, actual))
        size = np.maximum(np.abs(e), np.abs(a))
        size[~np.isfinite(size)] = 0
        tolerance, is_nonzero = chunk.bounds.atol + chunk.bounds.rtol * size, size > 0
        self.nonzero += int(np.count_nonzero(is_nonzero))
        if not (matters := is_nonzero & (half > tolerance)).any():
            return
        self.coarse += int(np.count_nonzero(matters & (half > _COARSE * size)))
        self.very_coarse += int(np.count_nonzero(matters & (half > _COARSE_WHEN_SAME * size)))
        self.blurred += int(np.count_nonzero(matters & (half > _FINER_THAN_FLOAT32 * size)))
        if all(tensor.is_printed for tensor in self._tensors[:2]):
            half, distance = half[matters], np.abs(a[matters] - e[matters])
            self.a_unit_apart += int(np.count_nonzero(distance > ALMOST_ALL * half))
            self.boundaries_by_chance += float((tolerance[matters] / half).sum())

    def merge(self, later: Self) -> None:
        self.tally = self.tally.merge(later.tally)
        self.nonzero += later.nonzero
        self.coarse += later.coarse
        self.very_coarse += later.very_coarse
        self.blurred += later.blurred
        self.widest = max(self.widest, later.widest)
        self.a_unit_apart += later.a_unit_apart
        self.boundaries_by_chance += later.boundaries_by_chance

    def has_too_few_digits(self, printed: PrintedPair, bounds: Bounds, by_elements: bool) -> bool:
        moments = self.tally.moments
        are_same = moments is None or moments.excess <= bounds.atol
        if are_same and printed.may_be_exact:
            return False
        if not self.nonzero:  # zeros on both sides, which hide whatever is below the last digit
            return self.widest > bounds.atol
        if are_same:
            return 2 * self.very_coarse > self.nonzero
        if printed.is_exact:
            return self.blurred > 0
        chance = self.boundaries_by_chance
        is_too_often = by_elements and self.a_unit_apart > chance + 3 * math.sqrt(chance)
        return is_too_often or 2 * self.coarse > self.nonzero


def _place_in(shape: Shape, box: Box, position: int, kept: np.ndarray | None = None) -> int:
    position = position if kept is None else int(kept[position])
    return ravel(Box(unravel(position, box.extents), ()).within(box).first, shape)


class _Partial(NamedTuple):
    shown: int
    size: int | None  # None if neither side gives its shape


class PrintedCheck:
    """One is made for each judge."""

    def __init__(self) -> None:
        self._partial: dict[str, _Partial] = {}
        self._coarse: dict[str, float] = {}
        self._with_other_ids: list[str] = []

    def needs(self, printed: PrintedPair, axes: Shape | None) -> tuple[Maker, ...]:
        tensors = (*printed.shown, printed.rounding)
        return (partial(AsPrinted, *(views.permute(t, axes) if axes else t for t in tensors)),)

    def amend(
        self, subject: Subject, ruling: Ruling, measured: Measured
    ) -> tuple[Ruling, Measured]:
        """The ruling with its true share, and the measurements with the tally to report."""
        key, printed, bounds = subject.pair.key, subject.printed, measured.bounds or subject.bounds
        assert printed
        found, judged = measured.needed(AsPrinted), measured.tally
        tally, size = found.tally, math.prod(printed.shape)
        first = judged.first_mismatch and printed.as_printed(judged.first_mismatch)
        moments = tally.moments
        if moments and judged.moments:  # a tolerance has to cover only what the digits do not
            moments = moments._replace(excess=judged.moments.excess)
        tally = tally._replace(mismatched=judged.mismatched, first_mismatch=first, moments=moments)
        if printed.is_cut and subject.treatment.as_logits:  # a gate needs whole distributions
            ruling = ruling._replace(passes=not tally.nonfinite.mismatched)
        if ruling.passes:
            if tally.pairs < size:
                self._partial[key] = _Partial(tally.pairs, size if printed.has_extents else None)
            if tally.pairs and found.has_too_few_digits(
                printed, bounds, ruling.basis == "elements"
            ):
                self._coarse[key] = found.widest
            elif subject.pair.policy.rtol is subject.pair.policy.atol is None:
                if ruling.basis == "elements" and not tally.equal and printed.has_other_ids():
                    self._with_other_ids.append(key)
        share = ruling.share * tally.pairs / size if size else ruling.share
        return ruling._replace(share=share), measured._replace(tally=tally.moved(printed.place))

    def notices(self) -> Iterator[Notice]:
        if keys := tuple(self._partial):
            text = (
                f"the text shows {_seen(list(self._partial.values()))} of {some(keys)}. Those"
                " agree, but the rest are unknown. Print all of them, with"
                " set_printoptions(threshold=sys.maxsize), or save the tensor"
            )
            label = f"{counted(len(keys), 'tensor')} only partly printed"
            yield Notice(Code.PARTLY_PRINTED, text, keys=keys, label=label)
        if keys := tuple(self._coarse):
            text = (
                f"the digits of {some(keys)} are too few to decide, since a number may"
                f" be off by {max(self._coarse.values()):.1g}; print more of them, as with %.9g"
            )
            label = f"{counted(len(keys), 'tensor')} printed with too few digits"
            yield Notice(Code.TOO_FEW_DIGITS, text, keys=keys, label=label)
        if keys := tuple(self._with_other_ids):
            text = (
                f"a column of whole numbers differs in {some(keys)}, by less than the tolerance"
                " for floats. If it holds ids or counts, that is a fault; if not, give --rtol"
            )
            yield Notice(Code.TEXT_DIFFERS, text, keys=keys, label="whole numbers differ")


def _seen(parts: list[_Partial]) -> str:
    shown, sizes = sum(part.shown for part in parts), [part.size for part in parts]
    if None in sizes:
        return f"only {shown:,} elements"
    size = sum(filter(None, sizes))
    percent = min(100 * shown / size, 99.0)
    return f"only {shown:,} of {size:,} elements ({percent:.2g}%)"

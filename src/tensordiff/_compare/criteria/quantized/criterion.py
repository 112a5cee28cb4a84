"""A weight passes when its codes are the nearest to its source, on steps as fine as its scheme's.

Only a declared calibration may choose other codes. docs/quantized.md gives the rules.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from tensordiff._base.phrases import counted, some
from tensordiff._model.results import Finding, Quantization
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._scan.chunk import Maker, Measured
from tensordiff._tensor import views
from tensordiff._tensor.boxes import Shape, unravel
from tensordiff._tensor.grid import Grid

from ..budget import Rounding
from ..criterion import Criterion, Ruling, Setting, Subject
from ..zeroed import RuinCheck, Zeroed
from . import rounding
from .evidence import Evidence, Standing, is_declared_calibrated, quantized_side
from .limits import OF_ROUNDING, STANDARD_ERRORS
from .samples import RUN, Measurements, Sampling
from .steps import Grids

_SMALLEST_MATRIX = 1 << 14  # weights


class Steps(Criterion):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._ruin = RuinCheck()
        self._keys: dict[Standing, dict[str, None]] = {standing: {} for standing in Standing}

    def takes(self, subject: Subject) -> bool:
        return subject.budget.is_quantized

    def axes(self, subject: Subject) -> Shape | None:
        count = len(subject.expected.shape)
        along = _leading_grid(subject).axis % count
        return None if along == count - 1 else (*(a for a in range(count) if a != along), along)

    def needs(self, subject: Subject) -> tuple[Maker, ...]:
        axes, cells = self.axes(subject), []
        for tensor in subject.expected, subject.actual:
            found = tensor.cells()
            cells.append(views.permute(found, axes) if found and axes else found)
        sampling = Sampling(
            _grids(subject),
            (cells[0], cells[1]),
            (subject.budget.rounding or Rounding()).plus(_error_of_factors(subject)),
            quantized_side(subject),
            line=subject.expected.shape[(axes or [-1])[-1]],
            size=subject.expected.size,
            matrices=_stacked_matrices(subject.expected.shape),
            is_calibrated=is_declared_calibrated(subject),
        )
        measurements = partial(Measurements, sampling, OF_ROUNDING.in_a_group)
        # A bias in int32 is on the steps of its layer's sums, so what rounds to 0 is nothing there.
        return (measurements, Zeroed) if _leading_grid(subject).bits else (measurements,)

    def rule_on(self, subject: Subject, measured: Measured) -> Ruling:
        evidence = Evidence(subject, measured)
        standing, limits = evidence.standing(), evidence.limits
        names = (grid.name for grid in subject.budget.grids if grid)
        figures = Quantization(
            scheme=" against ".join(dict.fromkeys(names)),
            error=evidence.steps.overall,
            limit=limits.overall,
            worst_group=evidence.worst[0],
            worst_group_limit=limits.in_a_group,
            misrounded=evidence.misrounded,
        )
        ruling = Ruling(standing is not Standing.FAULTY, "steps", quantization=figures)
        if standing is Standing.FAULTY:
            return self._with_causes(ruling, subject, evidence)
        ruling = self._ruin.amend(ruling, subject, measured)
        if ruling.passes:
            self._keys[standing][subject.pair.key] = None
        return ruling

    def _with_causes(self, ruling: Ruling, subject: Subject, evidence: Evidence) -> Ruling:
        if finding := rounding.other_rounding(evidence.sample):
            return ruling._replace(findings=(finding,))
        if place := evidence.only_fault():
            text = (
                "within its limits except in some groups, the worst at"
                f" {self._place(subject, *place)}"
            )
            return ruling._replace(findings=(Finding("localized", text),))
        return ruling._replace(last_resort=evidence.likeliest_cause())

    def _place(self, subject: Subject, start: int, length: int) -> str:
        shape, grid = subject.expected.shape, _leading_grid(subject)
        axes = self.axes(subject) or tuple(range(len(shape)))
        *leading, first = unravel(start, tuple(shape[axis] for axis in axes))
        if grid.order is None:
            along = f"{first}:{min(first + length, shape[axes[-1]])}"
        else:
            along = f"group {first // (grid.group or RUN)}"
        places = dict(zip(axes, [*map(str, leading), along], strict=True))
        return f"[{', '.join(places[axis] for axis in sorted(places))}]"

    def notices(self) -> list[Notice]:
        return [*self._doubts(), *self._ruin.notices()]

    def _doubts(self) -> Iterator[Notice]:
        if keys := tuple(self._keys[Standing.LOOKS_CALIBRATED]):
            text = (
                f"{some(keys)}: the weights moved further than rounding moves them, as in a"
                " calibration such as GPTQ, but the files declare none. If you know that the file"
                " was calibrated, give a rule with calibrated = true; if not, it was made from"
                " other weights, or from an earlier quantization of these"
            )
            label = (
                f"{counted(len(keys), 'tensor is', 'tensors are')} either calibrated or made from"
                " other weights"
            )
            yield Notice(Code.LOOKS_CALIBRATED, text, keys=keys, label=label)
        if keys := tuple(self._keys[Standing.TWO_ROUNDINGS]):
            text = (
                f"{some(keys)}: both sides use the same quantization scheme, and they differ."
                " Either their quantizers chose different scales, or their sources differ;"
                " compare each side with the source"
            )
            label = f"{counted(len(keys), 'tensor is', 'tensors are')} rounded otherwise"
            yield Notice(Code.TWO_ROUNDINGS, text, keys=keys, label=label)
        for standing, why in _WHY_UNCHECKED.items():
            if keys := tuple(self._keys[standing]):
                text = (
                    f"{counted(len(keys), 'tensor')} {why}, so a light fine-tune of the source"
                    " would pass too; compare the models' outputs to be sure"
                )
                label = "the source's exact revision was not checked"
                yield Notice(Code.REVISION_UNCHECKED, text, keys=keys, label=label)


_WHY_UNCHECKED = {
    Standing.CALIBRATED: "went through a calibration that moves weights",
    Standing.WITHIN_STEPS: "cannot be checked code by code",
}


def _error_of_factors(subject: Subject) -> Rounding:
    """A factor that the `rescaled` rule has undone may be an estimate from one quantized row."""
    if not subject.pair.is_rescaled:
        return Rounding()
    length = min(subject.expected.shape[-2:])
    return Rounding(STANDARD_ERRORS * _leading_grid(subject).coarseness / math.sqrt(length))


def _stacked_matrices(shape: Shape) -> int:
    """The last two axes of a convolution are too small to be one."""
    return math.prod(shape[:-2]) if math.prod(shape[-2:]) >= _SMALLEST_MATRIX else 1


def _leading_grid(subject: Subject) -> Grid:
    """The one along whose lines the pair is read."""
    grid = subject.actual.grid or subject.expected.grid
    assert grid
    return grid


def _grids(subject: Subject) -> Grids:
    of_expected, of_actual = subject.budget.grids
    if of_expected and of_actual and of_expected.axis != of_actual.axis:
        of_expected = replace(of_expected, group=None, order=None)
    if earlier := subject.budget.rounding:
        if of_actual:
            of_actual = of_actual.widened(*earlier)
        elif of_expected:
            of_expected = of_expected.widened(*earlier)
    return of_expected, of_actual

"""--dequantize: a weight passes when the steps of its scheme explain its error."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

from tensordiff._base.phrases import counted, some
from tensordiff._kernel.error_shape import error_by_gain, is_mostly_gain
from tensordiff._kernel.tally import Tally
from tensordiff._model.results import Finding, Quantization
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._scan.chunk import Maker, Measured
from tensordiff._tensor.boxes import Shape, unravel

from .criterion import Criterion, Ruling, Setting, Subject
from .steps import StepErrors, Window

# Root mean square errors in steps. Rounding to the nearest gives 0.29, and at most 0.5.
_OVERALL = 0.6
_OVERALL_IF_ONLY_ROUNDED = 0.35  # 735 tensors by bitsandbytes, of four models, had up to 0.28
_IN_A_GROUP = 0.8
_CALIBRATED_OVERALL = 1.0
_IN_A_CALIBRATED_GROUP = 2.0
# Noise shrinks or grows a tensor only a little. With wrong scales, gain is most of the error.
_LEAST_GAIN = 2.0**-7  # relative; the eps of a scale in bfloat16
_ENOUGH_FOR_A_MEAN = 256  # elements


class Steps(Criterion):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._calibrated, self._excused = 0, list[str]()

    def takes(self, subject: Subject) -> bool:
        return subject.budget.is_quantized

    def axes(self, subject: Subject) -> Shape | None:
        grid, count = subject.actual.grid or subject.expected.grid, len(subject.expected.shape)
        assert grid
        along = grid.axis % count
        return None if along == count - 1 else (*(a for a in range(count) if a != along), along)

    def needs(self, subject: Subject) -> tuple[Maker, ...]:
        of_expected, of_actual = subject.budget.grids
        if of_expected and of_actual and of_expected.axis != of_actual.axis:
            of_expected = replace(of_expected, group=None, order=None)
        if rounding := subject.budget.rounding:
            if of_actual:
                of_actual = of_actual.widened(*rounding)
            elif of_expected:
                of_expected = of_expected.widened(*rounding)
        line = subject.expected.shape[(self.axes(subject) or [-1])[-1]]
        return (partial(StepErrors, (of_expected, of_actual), line, _IN_A_GROUP),)

    def rule_on(self, subject: Subject, measured: Measured) -> Ruling:
        errors, tally = measured.needed(StepErrors), measured.tally
        limit, group_limit, (worst, window) = _OVERALL, _IN_A_GROUP, errors.worst
        if errors.looks_calibrated and math.isfinite(worst):
            limit, group_limit = _CALIBRATED_OVERALL, _IN_A_CALIBRATED_GROUP
            self._calibrated += 1
            if errors.worst_among_peers[0] <= group_limit < worst:
                self._excused.append(subject.pair.key)
            worst, window = errors.worst_among_peers
        grids = [grid for grid in (subject.expected.grid, subject.actual.grid) if grid]
        if tally.pairs >= _ENOUGH_FOR_A_MEAN and not any(g.may_be_calibrated for g in grids):
            limit = _OVERALL_IF_ONLY_ROUNDED
        figures = Quantization(
            scheme=" against ".join(dict.fromkeys(grid.name for grid in grids)),
            error=errors.overall,
            limit=limit,
            worst_group=worst,
            worst_group_limit=group_limit,
        )
        is_sound_overall = errors.overall <= limit and not _has_a_gain(tally)
        findings: tuple[Finding, ...] = ()
        if (is_sound_overall or errors.few_are_over) and not worst <= group_limit:
            findings = (
                Finding(
                    "localized",
                    f"sound but for some groups, the worst at {self._place(subject, window)}",
                ),
            )
        return Ruling(
            passes=is_sound_overall and worst <= group_limit and not tally.nonfinite.mismatched,
            basis="steps",
            quantization=figures,
            findings=findings,
        )

    def notices(self) -> list[Notice]:
        texts = []
        if self._calibrated:
            how_many = counted(self._calibrated, "tensor is", "tensors are")
            texts.append(f"{how_many} taken as calibrated, as by GPTQ, with wider limits")
        if self._excused:
            texts.append(
                "some whole rows or columns are far off, which calibration does on purpose and"
                f" the weights alone cannot tell from a fault: {some(self._excused)}"
            )
        return [Notice(Code.NOTE, text) for text in texts]

    def _place(self, subject: Subject, window: Window) -> str:
        shape = subject.expected.shape
        axes = self.axes(subject) or tuple(range(len(shape)))
        *leading, first = unravel(window.start, tuple(shape[axis] for axis in axes))
        grid = subject.actual.grid or subject.expected.grid
        is_in_order = grid is None or grid.order is None
        along = (
            f"{first}:{first + window.length}"
            if is_in_order
            else f"group {first // ((grid and grid.group) or 1)}"
        )
        places = dict(zip(axes, [*map(str, leading), along], strict=True))
        return f"[{', '.join(places[axis] for axis in sorted(places))}]"


def _has_a_gain(tally: Tally) -> bool:
    moments = tally.moments
    if not (moments and moments.expected_rms) or moments.pairs < _ENOUGH_FOR_A_MEAN:
        return False
    return is_mostly_gain(moments) and error_by_gain(moments) > _LEAST_GAIN * moments.expected_rms

"""--dequantize: a weight passes when the steps of its scheme explain its error."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

import numpy as np

from tensordiff._base.phrases import counted, some
from tensordiff._kernel.tally import Bounds, Tally
from tensordiff._model.results import Finding, Quantization
from tensordiff._outcome.notices import Caution, Notice
from tensordiff._scan.chunk import Maker, Measured
from tensordiff._tensor import dtypes
from tensordiff._tensor.boxes import Shape, unravel

from .criterion import Criterion, Setting, Subject, Verdict
from .elements import by_elements
from .steps import StepErrors, Window

# Root mean square errors in steps. Rounding to the nearest gives 0.29, and at most 0.5.
_OVERALL, _IN_A_GROUP = 0.6, 0.8
_CALIBRATED_OVERALL, _IN_A_CALIBRATED_GROUP = 1.0, 2.0
# Noise shrinks or grows a tensor only a little. With wrong scales, gain is most of the error.
_GAIN_SHARE, _LEAST_GAIN, _ENOUGH_FOR_A_GAIN = 0.75, 2.0**-7, 256


def _needs_no_tolerance(criterion: Criterion, subject: Subject) -> bool:
    """A tolerance that the user gave is the one that holds."""
    policy = subject.pair.policy
    is_wanted = criterion.setting.options.dequantize and policy.rtol is None and policy.atol is None
    kinds = subject.expected.element_type.kind, subject.actual.element_type.kind
    return is_wanted and kinds == ("float", "float") and subject.expected.size > 0


class Steps(Criterion):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._calibrated, self._excused = 0, list[str]()

    def takes(self, subject: Subject) -> bool:
        is_quantized = subject.expected.grid or subject.actual.grid
        return bool(is_quantized and subject.expected.shape) and _needs_no_tolerance(self, subject)

    def axes(self, subject: Subject) -> Shape | None:
        grid, count = subject.actual.grid or subject.expected.grid, len(subject.expected.shape)
        assert grid
        along = grid.axis % count
        return None if along == count - 1 else (*(a for a in range(count) if a != along), along)

    def needs(self, subject: Subject) -> tuple[Maker, ...]:
        grids = [subject.expected.grid, subject.actual.grid]
        if grids[0] and grids[1] and grids[0].axis != grids[1].axis:
            grids[0] = replace(grids[0], group=None, order=None)
        line = subject.expected.shape[(self.axes(subject) or [-1])[-1]]
        return (partial(StepErrors, (grids[0], grids[1]), line, _IN_A_GROUP),)

    def verdict(self, subject: Subject, measured: Measured) -> Verdict:
        errors, tally = measured.needed(StepErrors), measured.tally
        limit, group_limit, (worst, window) = _OVERALL, _IN_A_GROUP, errors.worst
        if errors.looks_calibrated and math.isfinite(worst):
            limit, group_limit = _CALIBRATED_OVERALL, _IN_A_CALIBRATED_GROUP
            self._calibrated += 1
            if errors.worst_among_peers[0] <= group_limit < worst:
                self._excused.append(subject.pair.key)
            worst, window = errors.worst_among_peers
        grids = [grid for grid in (subject.expected.grid, subject.actual.grid) if grid]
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
        return Verdict(
            passes=is_sound_overall and worst <= group_limit and not tally.nonfinite.mismatched,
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
        return list(map(Caution, texts))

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
    if not (moments and moments.expected_rms) or moments.pairs < _ENOUGH_FOR_A_GAIN:
        return False
    gain = abs(moments.cosine * moments.actual_rms / moments.expected_rms - 1)
    return gain > max(_GAIN_SHARE * moments.error_rms / moments.expected_rms, _LEAST_GAIN)


class Cast(Criterion):
    """A plain cast is a scheme too: each element is within half a step of the coarser type."""

    def takes(self, subject: Subject) -> bool:
        return subject.expected.dtype != subject.actual.dtype and _needs_no_tolerance(self, subject)

    def bounds(self, subject: Subject) -> Bounds:
        types = subject.expected.element_type, subject.actual.element_type
        eps = dtypes.coarser(*types).eps
        # Half a step of either side's value, and a little for a cast that went through float32.
        return subject.bounds._replace(
            rtol=eps / 2 * (1.01 + eps), atol=max(map(_least_value, types))
        )

    def verdict(self, subject: Subject, measured: Measured) -> Verdict:
        scheme = f"{subject.expected.dtype} to {subject.actual.dtype}"
        verdict = by_elements(measured.tally, self.bounds(subject))
        return verdict._replace(quantization=Quantization(scheme), findings=())


def _least_value(element: dtypes.DType) -> float:
    return float(
        element.decode(np.ones(1, f"u{element.storage.itemsize}").view(element.storage))[0]
    )

"""What the measurements of one quantized pair show."""

from __future__ import annotations

import math
from enum import Enum, auto
from functools import cached_property

from tensordiff._kernel.error_shape import error_by_gain, is_even, is_mostly_gain
from tensordiff._model.results import Finding
from tensordiff._scan.chunk import Measured
from tensordiff._tensor.grid import Codes

from ..criterion import Subject
from . import limits, rounding
from .columns import MOSTLY_A_LEAN
from .limits import OF_CALIBRATION, OF_ROUNDING, StepLimits
from .samples import Lean, Measurements
from .steps import Window

_EPS_OF_SCALES = 2.0**-7  # in bfloat16
_ENOUGH_FOR_A_MEAN = 256  # weights
_MUCH_FINER = 4.0  # a quantization with steps so many times smaller can stand for its source
_FEW_COLUMNS = 4
_FEW_GROUPS = 0.001
_MOST_NOISE = 0.6  # relative L2 error; past it, the weights are no longer near each other


class Standing(Enum):
    FAULTY = auto()
    ROUNDED = auto()  # from this very source
    CALIBRATED = auto()  # as was declared, from this source or one near it
    WITHIN_STEPS = auto()  # with no codes to hold against the source
    LOOKS_CALIBRATED = auto()
    TWO_ROUNDINGS = auto()


def quantized_side(subject: Subject) -> int:
    """If both are, the coarser."""
    of_expected, of_actual = (grid.coarseness if grid else -1.0 for grid in subject.budget.grids)
    return int(of_actual >= of_expected)


def is_declared_calibrated(subject: Subject) -> bool:
    by_files = any(grid.is_calibrated for grid in subject.budget.grids if grid)
    return by_files or subject.pair.is_calibrated


class Evidence:
    def __init__(self, subject: Subject, measured: Measured) -> None:
        self._subject, self._tally = subject, measured.tally
        self._found = measured.needed(Measurements)
        self.steps, self.sample = self._found.steps, self._found.sample()
        side, grids = quantized_side(subject), subject.budget.grids
        grid, self._finer_grid = grids[side], grids[1 - side]
        assert grid
        self._grid, self._is_declared = grid, is_declared_calibrated(subject)
        self.limits = OF_CALIBRATION if self._is_declared else OF_ROUNDING
        self.worst = self._worst(self.limits)
        # None where the codes have no cells.
        self.misrounded = self.sample.misrounded_share if self._found.has_cells else None

    def standing(self) -> Standing:
        if self._tally.equal:
            return Standing.ROUNDED
        if self._tally.nonfinite.mismatched or self._has_a_plain_gain():
            return Standing.FAULTY
        if self._is_within(self.limits):
            if self._has_nearest_codes() and not self._finer_grid:
                return Standing.ROUNDED
            if self._leans():
                return Standing.FAULTY
            if self._is_declared and self._may_have_these_codes():
                is_sound = not (self._faulty_columns or self._has_a_leaning_row)
                if is_sound and self._is_one_scheme:  # then neither is the other's source
                    return self._of_two_quantizations()
                return Standing.CALIBRATED if is_sound else Standing.FAULTY
            if self._has_nearest_codes():
                return self._of_two_quantizations()
            if self.misrounded is None:
                return Standing.WITHIN_STEPS
        return Standing.LOOKS_CALIBRATED if self._looks_calibrated() else Standing.FAULTY

    def _worst(self, step_limits: StepLimits) -> tuple[float, Window]:
        if step_limits is OF_CALIBRATION and math.isfinite(self.steps.worst[0]):
            return min(self.steps.worst, self.steps.worst_among_peers)
        return self.steps.worst

    def _is_within(self, step_limits: StepLimits) -> bool:
        steps = self.steps
        if steps.worst[0] > OF_ROUNDING.in_a_group:
            if steps.share_over > limits.MOST_GROUPS_MOVED_FAR:
                return False
        worst, _ = self._worst(step_limits)
        return steps.overall <= step_limits.overall and worst <= step_limits.in_a_group

    def _has_nearest_codes(self) -> bool:
        return (
            self.misrounded is not None
            and self.misrounded <= rounding.MOST_MISROUNDED
            and self._found.worst_run.figure <= rounding.MOST_IN_A_RUN
            and self._found.worst_band.figure <= rounding.MOST_IN_A_BAND
            and not self._found.misrounded_columns()
        )

    def _may_have_these_codes(self) -> bool:
        """Whether a calibration by the format's own writer can have chosen them."""
        if self.misrounded is None or self._subject.pair.is_calibrated:
            return True
        if self._finer_grid and self._finer_grid.is_calibrated:
            if self._finer_grid.codes is not Codes.NEAREST:
                return True
        if self._grid.codes is Codes.NEAREST:
            return False
        return self._grid.codes is Codes.ANY or self.misrounded <= limits.MOST_REFITTED

    def _looks_calibrated(self) -> bool:
        if self._is_declared or not self._is_within(OF_CALIBRATION) or self._leans():
            return False
        if self.misrounded is None:
            return False
        if self._grid.codes is Codes.REFITTED:
            return 0 < self.misrounded <= limits.MOST_REFITTED
        least = limits.least_moved_by_calibration(self._grid)
        if self._grid.codes is not Codes.ANY or least is None or self.misrounded < least:
            return False
        cause = self.likeliest_cause()
        return cause is None or cause.kind == "other_weights"

    def _of_two_quantizations(self) -> Standing:
        finer, moments = self._finer_grid, self._tally.moments
        assert finer
        if not moments or moments.rel_l2 <= _EPS_OF_SCALES / 2:
            return Standing.ROUNDED  # the same codes, with their scales in another type
        if _MUCH_FINER * finer.coarseness <= self._grid.coarseness:
            return Standing.ROUNDED
        return Standing.TWO_ROUNDINGS if self._is_one_scheme else Standing.WITHIN_STEPS

    @property
    def _is_one_scheme(self) -> bool:
        finer, grid = self._finer_grid, self._grid
        return finer is not None and (finer.name, finer.group) == (grid.name, grid.group)

    @cached_property
    def _lean(self) -> Lean:
        return self.sample.lean()

    def _has_a_gain(self) -> bool:
        lean = self._lean
        by_chance = limits.STANDARD_ERRORS * lean.gain_by_chance
        return abs(lean.gain) > limits.most_gain(self._grid) + by_chance

    def _has_an_offset(self) -> bool:
        by_chance = limits.STANDARD_ERRORS * self._lean.offset_by_chance
        return abs(self._lean.offset) > limits.MOST_OFFSET + by_chance

    def _leans(self) -> bool:
        return self._has_a_gain() or self._has_an_offset()

    def _has_a_plain_gain(self) -> bool:
        """With 8 bits, a gain of 1% is most of the error. Clipping gives a gain too."""
        moments = self._tally.moments
        if not (moments and moments.expected_rms) or moments.pairs < _ENOUGH_FOR_A_MEAN:
            return False
        if self._has_nearest_codes() and not self._finer_grid:
            return False
        is_large = error_by_gain(moments) > _EPS_OF_SCALES * moments.expected_rms
        return is_large and is_mostly_gain(moments)

    @cached_property
    def _faulty_columns(self) -> list[int]:
        # An importance matrix may clip a whole column or row.
        return [] if self._grid.codes is Codes.REFITTED else self._found.columns.faulty()

    @property
    def _has_a_leaning_row(self) -> bool:
        leans = self._found.most_leaning.figure > MOSTLY_A_LEAN
        return leans and self._grid.codes is Codes.ANY

    def only_fault(self) -> tuple[int, int] | None:
        """The start and length of the worst group, if the rest of the tensor is sound."""
        steps, (worst, window) = self.steps, self.worst
        if not worst <= self.limits.in_a_group:
            has_few_other_codes = (
                self._is_declared or (self.misrounded or 0) <= limits.MOST_REFITTED
            )
            is_sound_overall = steps.overall <= self.limits.overall and not self._leans()
            if has_few_other_codes and (is_sound_overall or steps.share_over <= _FEW_GROUPS):
                return window.start, window.length
        elif self._is_declared:
            if self._has_a_leaning_row and not self._leans():
                return self._found.most_leaning[1:]
        elif (self.misrounded or 0) <= rounding.MOST_MISROUNDED:
            if self._found.worst_run.figure > rounding.MOST_IN_A_RUN:
                return self._found.worst_run[1:]
            if self._found.worst_band.figure > rounding.MOST_IN_A_BAND:
                return self._found.worst_band[1:]
        return None

    def likeliest_cause(self) -> Finding | None:
        moments = self._tally.moments
        if not moments or moments.rel_l2 > _MOST_NOISE:
            return None
        if self._is_declared and self._may_have_these_codes():
            return self._what_calibration_never_does()
        if (self.misrounded or 0) <= limits.MOST_REFITTED:
            if 0 < len(columns := self._found.misrounded_columns()) <= _FEW_COLUMNS:
                return Finding("localized", f"its codes do not fit the source in {_named(columns)}")
        is_noise = is_even(moments) and not self._leans()
        return rounding.likeliest_cause(self.sample, is_noise)

    def _what_calibration_never_does(self) -> Finding | None:
        if self._has_an_offset():
            way = "high" if self._lean.offset > 0 else "low"
            return Finding("offset", f"wrong zero points or rounding: the weights are too {way}")
        if self._has_a_gain():
            gain = self._lean.gain
            size = f"{abs(gain):.0%} too {'large' if gain > 0 else 'small'}"
            return Finding("scaled", f"wrong scales: the weights are about {size}")
        if columns := self._faulty_columns:
            return Finding("localized", f"unlike the source in {_named(columns)}")
        return None


def _named(columns: list[int]) -> str:
    if len(columns) == 1:
        return f"input channel {columns[0]}"
    return f"{len(columns):,} input channels, from {columns[0]} to {columns[-1]}"

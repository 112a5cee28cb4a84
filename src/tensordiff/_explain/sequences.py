"""Causes that belong to sequences of tokens: a shift, and another temperature."""

from __future__ import annotations

import math
from typing import Self

import numpy as np

from tensordiff._base.phrases import counted
from tensordiff._kernel.rows import ANY_FILL
from tensordiff._model.results import Finding
from tensordiff._scan.chunk import Accumulator, Chunk
from tensordiff._scan.task import Task
from tensordiff._tensor import views
from tensordiff._tensor.boxes import Shape, tiles
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import Tensor

from . import values
from .chance import ENOUGH_BITS
from .suspect import Fit, Suspect

_SHIFTS = (1, -1, 2, -2, 3, -3)
_FEWEST_LEFT = 4
_LEAST_CHANGE = 0.005  # of a temperature
_CORNER = 1 << 12  # elements on which each shift is tried first
_FIRST_ROWS = 1 << 14  # elements on which a temperature is tried first
_EXACT_SLOPE = 1e-3  # the relative error that float32 logits may leave
_FEWEST_UNDER_NOISE = 8  # spare large values; 64 normal logits have about 20
_COUNTED = 4096  # values of a chunk


def shifted(suspect: Suspect) -> Finding | None:
    moments = suspect.tally and suspect.tally.moments
    if not (
        moments and suspect.is_far and 0.5 < moments.actual_rms / (moments.expected_rms or 1) < 2
    ):
        return None
    if moments.pairs >= _CORNER and moments.rel_l2 > 4 * math.sqrt(1 - moments.similarity**2):
        return None  # a factor explains nearly all of it
    shape = suspect.expected.shape
    are_floats = suspect.expected.element_type.kind == suspect.actual.element_type.kind == "float"
    # One corner serves all shifts, in place of a probe for each.
    corners = suspect.corners(_corner_side(shape)) if are_floats else None
    for axis in range(len(shape))[:-4:-1]:
        for shift in _SHIFTS:
            length = shape[axis] - abs(shift)
            if length >= max(_FEWEST_LEFT, 3 * abs(shift)):
                of_expected, of_actual = max(-shift, 0), max(shift, 0)
                if corners and _is_hopeless(suspect, corners, axis, shift):
                    continue
                expected = views.narrow(suspect.expected, axis, of_expected, of_expected + length)
                actual = views.narrow(suspect.actual, axis, of_actual, of_actual + length)
                if fit := _fit_of_shift(suspect, actual, expected):
                    way = f"{counted(abs(shift), 'position')} {'later' if shift > 0 else 'earlier'}"
                    return suspect.found(fit, "shifted", f"the same values, {way} on axis {axis}")
    return None


def _corner_side(shape: Shape) -> int:
    if (size := math.prod(shape)) <= _CORNER:
        return size
    return max(int(_CORNER ** (1 / sum(extent > 1 for extent in shape))), 2)


def _is_hopeless(suspect: Suspect, corners: tuple[Array, Array], axis: int, shift: int) -> bool:
    if (length := corners[0].shape[axis] - abs(shift)) < 1:
        return False
    expected, actual = (
        corner[(slice(None),) * axis + (slice(start, start + length),)]
        for corner, start in zip(corners, (max(-shift, 0), max(shift, 0)), strict=True)
    )
    with np.errstate(all="ignore"):
        gaps = actual - expected
        error, size = math.sqrt(np.vdot(gaps, gaps)), math.sqrt(np.vdot(expected, expected))
    return suspect.is_hopeless(error, size, gaps.size)


def _fit_of_shift(suspect: Suspect, actual: Tensor, expected: Tensor) -> Fit | None:
    """A shift leaves out both ends, so it must mend more than what was wrong there."""
    fit = suspect.match(actual, expected)
    if fit == "exact":
        at_the_ends = 2 * (suspect.expected.size - expected.size)
        return fit if suspect.is_beyond_chance(actual, expected, given=at_the_ends) else None
    return fit if fit and suspect.halves_the_typical_error(actual, expected) else None


class _Slopes(Accumulator):
    """Fits each row of actual to that of expected, less their means. Banned tokens have no say."""

    in_order = whole_rows = True

    def __init__(self) -> None:
        self.low, self.high, self.unexplained = math.inf, -math.inf, 0.0
        self.spare_values = 0  # a line goes through any two values of a row; these are the rest
        self.spare_large_values = 0.0  # less those that an outlier dwarfs

    def feed(self, chunk: Chunk) -> None:
        e, a = (
            side.decoded().astype(np.float64).reshape(-1, chunk.shape[-1]) for side in chunk.sides
        )
        with np.errstate(all="ignore"):
            kept = ~((e < ANY_FILL) & (a < ANY_FILL))
            counts = kept.sum(axis=1, keepdims=True)
            e, a = (
                np.where(kept, x - x.sum(axis=1, keepdims=True, where=kept) / counts, 0)
                for x in (e, a)
            )
            live = e.any(axis=1) | a.any(axis=1)
            e, a = e[live], a[live]
            self._count(e)
            slopes = (e * a).sum(axis=1) / (e * e).sum(axis=1)
            left = np.linalg.norm(a - slopes[:, None] * e, axis=1) / np.linalg.norm(a, axis=1)
        self.low, self.high = slopes.min(initial=self.low), slopes.max(initial=self.high)
        self.unexplained = np.nan_to_num(left, nan=math.inf).max(initial=self.unexplained)

    def merge(self, later: Self) -> None:
        self.low, self.high = min(self.low, later.low), max(self.high, later.high)
        self.unexplained = max(self.unexplained, later.unexplained)
        self.spare_values += later.spare_values
        self.spare_large_values += later.spare_large_values

    def _count(self, rows: Array) -> None:
        """The first rows of a chunk are enough to tell."""
        rows = rows[: max(_COUNTED // rows.shape[1], 1)]
        distinct = (np.diff(np.sort(rows, axis=1), axis=1) > 0).sum(axis=1) + 1
        self.spare_values += int((distinct - 2).clip(0).sum())
        by_size = (rows**2).sum(axis=1) ** 2 / (rows**4).sum(axis=1)
        self.spare_large_values += float(np.nansum((by_size - 2).clip(0)))


def _first_rows_rule_it_out(task: Task, noise: float) -> bool:
    """Every row must be near one slope, which is not 1. That saves most pairs a second read."""
    shape = task.tensors[0].shape
    rows = next(tiles(shape, max(shape[-1], _FIRST_ROWS), range(len(shape))))
    slopes = task.measure_region(rows).needed(_Slopes)
    reaches_one = slopes.low < 1 + _LEAST_CHANGE / 2 and slopes.high > 1 - _LEAST_CHANGE / 2
    return reaches_one or slopes.unexplained > max(noise, _EXACT_SLOPE)


def temperature(suspect: Suspect) -> list[Finding] | None:
    moments, shape = suspect.tally and suspect.tally.moments, suspect.expected.shape
    if not (
        suspect.are_distributions
        and moments
        and moments.rel_l2 > 2 * suspect.eps
        and shape[-1] >= 4
    ):
        return None
    task = Task((suspect.expected, suspect.actual), suspect.bounds, (_Slopes,))
    if not task.is_one_chunk and _first_rows_rule_it_out(task, suspect.noise):
        return None
    slopes = task.measure().needed(_Slopes)
    slope = float(slopes.low) / 2 + float(slopes.high) / 2
    if not 0 < slope < math.inf:
        return None
    left = max(slopes.unexplained, (slopes.high - slopes.low) / slope)
    if not (left <= suspect.noise or left < _EXACT_SLOPE) or abs(math.log(slope)) < max(
        2 * left, _LEAST_CHANGE
    ):
        return None
    if left > _EXACT_SLOPE and slopes.spare_large_values < _FEWEST_UNDER_NOISE:
        return None
    if slopes.spare_values * -math.log2(max(left, suspect.eps, 1e-15)) < ENOUGH_BITS:
        return None
    text = f"a different temperature: expected's is {slope:.3g} times actual's"
    scale = values.scaled(suspect)
    return [Finding("temperature", text), *([scale] if scale else [])]

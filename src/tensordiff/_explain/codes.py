"""Integers that are the other side's floats, rounded to a grid with one scale and zero point."""

from __future__ import annotations

import math
from typing import Self

import numpy as np

from tensordiff._base.records import NamedTuple
from tensordiff._model.results import Finding
from tensordiff._scan.chunk import Accumulator, Chunk
from tensordiff._scan.task import Task
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import Tensor

from .chance import ENOUGH_BITS
from .suspect import Suspect

_SAMPLE = 1 << 14  # values from which the grid is fitted
_SLACK = 0.02  # in steps, for the error of that fit
_MOST_CLIPPED = 0.05  # of the values; calibrations clip at a percentile of 99 or more
_LEAST_CORRELATION = 0.9  # 2-bit codes have 0.94
_SEARCH_STEPS = 60


class _Grid(NamedTuple):
    """value = scale * (code - zero_point)"""

    scale: float
    zero_point: float

    def errors(self, values: Array, codes: Array) -> Array:
        """In steps."""
        return np.asarray(values / self.scale + self.zero_point - codes)


class _OffGrid(Accumulator):
    """Values that are more than `reach` steps from their codes. Only clipping may cause that."""

    def __init__(self, grid: _Grid, reach: float) -> None:
        self._grid, self._reach = grid, reach
        self.count = 0
        self._lowest_code = self._lowest_code_of_too_high = math.inf
        self._highest_code = self._highest_code_of_too_low = -math.inf

    def feed(self, chunk: Chunk) -> None:
        values, codes = (side.decoded().astype(np.float64) for side in chunk.sides)
        errors = self._grid.errors(values, codes)
        too_high, too_low = codes[errors > self._reach], codes[errors < -self._reach]
        self.count += len(too_high) + len(too_low)
        self._lowest_code = codes.min(initial=self._lowest_code)
        self._highest_code = codes.max(initial=self._highest_code)
        self._lowest_code_of_too_high = too_high.min(initial=self._lowest_code_of_too_high)
        self._highest_code_of_too_low = too_low.max(initial=self._highest_code_of_too_low)

    def merge(self, later: Self) -> None:
        self.count += later.count
        self._lowest_code = min(self._lowest_code, later._lowest_code)
        self._highest_code = max(self._highest_code, later._highest_code)
        self._lowest_code_of_too_high = min(
            self._lowest_code_of_too_high, later._lowest_code_of_too_high
        )
        self._highest_code_of_too_low = max(
            self._highest_code_of_too_low, later._highest_code_of_too_low
        )

    @property
    def are_all_clipped(self) -> bool:
        return (
            self._lowest_code_of_too_high >= self._highest_code
            and self._highest_code_of_too_low <= self._lowest_code
        )


def codes(suspect: Suspect) -> Finding | None:
    tally, expected, actual = suspect.tally, suspect.expected, suspect.actual
    if {expected.element_type.kind, actual.element_type.kind} != {"float", "int"}:
        return None
    if not (tally and tally.mismatched) or any(tally.nonfinite):
        return None
    if actual.element_type.kind == "int":
        return _codes_of(expected, actual, "actual holds integer codes of expected: expected")
    return _codes_of(actual, expected, "expected holds integer codes of actual: actual")


def _codes_of(floats: Tensor, integers: Tensor, opening: str) -> Finding | None:
    values, its_codes = (_spread_sample(tensor) for tensor in (floats, integers))
    inner = (its_codes > its_codes.min()) & (its_codes < its_codes.max())  # these are not clipped
    values, its_codes = values[inner], its_codes[inner]
    with np.errstate(all="ignore"):
        if not _could_not_be_luck(values, its_codes):
            return None
        # The floats may have been rounded after the codes were made, or divided in their own type.
        reach = 0.5 + _SLACK + floats.element_type.eps * np.ptp(its_codes) / 2
        if not (grid := _fitted(values, its_codes, reach)):
            return None
        task = Task((floats, integers), makers=(lambda: _OffGrid(grid, reach),))
        off_grid = task.measure().needed(_OffGrid)
    if not off_grid.are_all_clipped or off_grid.count > _MOST_CLIPPED * floats.size:
        return None
    text = f"{opening} = scale * (code - zero point), with scale {grid.scale:.4g}"
    text += f" and zero point {grid.zero_point:g}"
    return Finding("codes", text + ("; some values are clipped" if off_grid.count else ""))


def _spread_sample(tensor: Tensor) -> Array:
    """From the start, the middle and the end, since a tensor's first rows may be padding."""
    if tensor.size <= _SAMPLE:
        return tensor.values(0, tensor.size).astype(np.float64)
    length = _SAMPLE // 3
    starts = 0, (tensor.size - length) // 2, tensor.size - length
    return np.concatenate([tensor.values(at, at + length) for at in starts]).astype(np.float64)


def _could_not_be_luck(values: Array, codes: Array) -> bool:
    """A line goes through any two values. Each further one must hit its code among all."""
    levels, distinct_values = len(np.unique(codes)), len(np.unique(values))
    if levels < 2 or (distinct_values - 2) * math.log2(levels) < 2 * ENOUGH_BITS:
        return False
    return bool(np.corrcoef(values, codes)[0, 1] >= _LEAST_CORRELATION)


def _fitted(values: Array, codes: Array, reach: float) -> _Grid | None:
    """The grid with the least worst error. Its zero point is whole, if a whole one fits."""

    def width(slope: float) -> float:
        return float(np.ptp(codes - slope * values))

    # The width is convex in the slope, so thirds of the range can be ruled out.
    guess = codes.std() / values.std()
    low, high = guess / 2, guess * 2
    for _ in range(_SEARCH_STEPS):
        first, second = (2 * low + high) / 3, (low + 2 * high) / 3
        low, high = (low, second) if width(first) < width(second) else (first, high)
    offsets = codes - low * values
    middle = float(offsets.min() + offsets.max()) / 2
    for zero_point in (round(middle), round(middle, 2)):
        grid = _Grid(1 / low, zero_point)
        if np.abs(grid.errors(values, codes)).max() <= reach:
            return grid
    return None

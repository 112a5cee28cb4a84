"""How far a quantizer may move the weights: by rounding alone, and by calibration."""

from __future__ import annotations

from typing import NamedTuple

from tensordiff._tensor.grid import Codes, Grid


class StepLimits(NamedTuple):
    """Root mean square errors in steps. Rounding to the nearest gives 0.29, and clipping more."""

    overall: float
    in_a_group: float


OF_ROUNDING = StepLimits(0.6, 0.8)
OF_CALIBRATION = StepLimits(1.0, 2.5)  # real files have up to 0.95 and 1.96
MOST_GROUPS_MOVED_FAR = 0.25  # by calibration, past the limit of rounding; real files have 0.06

STANDARD_ERRORS = 4.0  # that chance may add to a gain or an offset
MOST_OFFSET = 0.2  # of the root mean square error; real files have 0.05, and flooring gives 0.87
MOST_REFITTED = 0.03  # of the codes; real files have up to 0.016, and a source 3% off gives 0.06


def most_gain(grid: Grid) -> float:
    """With few codes, the best fit shrinks the weights."""
    if grid.bits == 1:
        return 0.35
    if grid.bits == 2:
        return 0.12
    if grid.codes is Codes.JOINT and not grid.is_calibrated:
        return 0.08  # llama.cpp enlarges them, by up to 0.062
    return 0.035  # real GPTQ files have up to 0.022


def least_moved_by_calibration(grid: Grid) -> float | None:
    """The share of codes that GPTQ changes at least. None for the sizes that nobody calibrates."""
    if grid.bits and grid.bits <= 4:
        return 0.12  # real files have 0.15 to 0.35
    is_int8 = grid.bits == 8 and grid.of_group > 0
    return 0.04 if is_int8 else None  # 0.05 to 0.22

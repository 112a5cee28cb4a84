"""What a quantization scheme can represent."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from enum import Enum, auto

from .dtypes import Array

WHOLE_LINE = 0
# Quantizers work in bfloat16 or keep their scales in it, so no step is finer than its own.
_ARITHMETIC = 2.0**-7


class Codes(Enum):
    """Which codes the format's writers choose when they calibrate."""

    NEAREST = auto()  # they end by rounding, whatever they did to the scales
    REFITTED = auto()  # they round, and then fit the scales a little better
    ANY = auto()
    JOINT = auto()  # one code stands for several weights, so no weight has a nearest


@dataclass(frozen=True, eq=False)
class Grid:
    """The gap between neighbouring values, as a sound quantizer would set it for given weights.

    It follows from the weights and not from the stored scales, which may be the very fault. Its
    parts add as squares.
    """

    name: str
    of_group: float = 0.0  # times the largest magnitude among the weights that share a scale
    of_value: float = _ARITHMETIC  # times the weight itself, for codes that are floats
    of_line: float = 0.0  # times the largest along `axis`, where the scales are quantized too
    of_tensor: float = 0.0  # times the largest of all
    least: float = 0.0
    # How many neighbours along `axis` share a scale; None where it spans several lines.
    group: int | None = None
    axis: int = -1  # counted from the end, so that stacking does not move it
    order: Array | None = None  # of `axis`, in which the weights of each group are neighbours
    is_flat: bool = False  # groups run on from one line into the next
    bits: int | None = None  # of a code
    is_calibrated: bool = False  # its files say that data guided the quantizer
    codes: Codes = Codes.ANY
    reach: float = (
        1.2  # how far a group's largest weight may lie past its largest code, as a factor
    )

    @property
    def coarseness(self) -> float:
        return self.of_group + self.of_value / 3

    def widened(self, rtol: float, atol: float) -> Grid:
        """With the rounding of an earlier step, such as a merge, as one more part."""
        return replace(
            self, of_value=math.hypot(self.of_value, rtol), least=math.hypot(self.least, atol)
        )


def integer_grid(name: str, bits: int, group: int | None) -> Grid:
    """A quantizer may widen the steps of a dead channel, as ONNX Runtime does to fit its bias."""
    of_group = min(2 / (2 ** min(bits, 12) - 1), 0.8)  # finer steps than those are not required
    return Grid(name, of_group, of_tensor=2.0**-17, group=group, bits=bits)


def float8_grid(name: str, eps: float) -> Grid:
    """Its gaps follow each value, down to subnormal codes that are tiny beside the largest."""
    return Grid(name, of_value=eps, of_tensor=2.0**-16, group=WHOLE_LINE, bits=8)


def float4_grid(name: str, group: int) -> Grid:
    """E2M1 has gaps of 1/2 up to 2, and then of half the value. Its largest is 4 or 6."""
    return Grid(name, of_group=1 / 8, of_value=0.4, of_tensor=2.0**-17, group=group, bits=4)

"""How much error the steps between expected and actual may add. The budgets of the steps add up.

A step is something that the user has declared: a merge by --adapter, or a cast or a quantization by
--dequantize. With none, the tolerance of the dtype holds.
"""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from tensordiff._base.records import NamedTuple
from tensordiff._kernel.scale import ScaledBounds
from tensordiff._kernel.tally import Bounds
from tensordiff._options.options import Options, Policy
from tensordiff._tensor import dtypes, lineage
from tensordiff._tensor.dtypes import DType
from tensordiff._tensor.grid import Grid
from tensordiff._tensor.tensor import Tensor

if TYPE_CHECKING:
    from tensordiff._training.merged import Merged

# (rtol, atol) by the float's eps, which a complex type shares with its parts. They are those of
# torch.testing.assert_close.
_BY_EPS = {2.0**-23: (1.3e-6, 1e-5), 2.0**-10: (1e-3, 1e-5), 2.0**-7: (1.6e-2, 1e-5)}
_OF_FLOAT64 = (1e-7, 1e-7)
_LEAST_FLOAT16 = 2.0**-24  # only this type's smallest step is large enough to matter
_LEAST_EPS_OF_A_MERGE = 2.0**-21  # four float32 eps, for the sum within B @ A


class Rounding(NamedTuple):
    """An element may be off by `atol + rtol * |expected|`."""

    rtol: float = 0.0
    atol: float = 0.0

    def plus(self, other: Rounding) -> Rounding:
        return Rounding(self.rtol + other.rtol, self.atol + other.atol)


class Budget(NamedTuple):
    rounding: Rounding | None = None  # of merges and casts
    grids: tuple[Grid | None, Grid | None] = (None, None)  # of each side's quantization
    is_cast: bool = False

    @property
    def is_quantized(self) -> bool:
        return self.grids != (None, None)


_NO_STEPS = Budget()


def budget_of(expected: Tensor, actual: Tensor, policy: Policy, options: Options) -> Budget:
    """A tolerance that the user gave takes the place of every budget."""
    if policy.has_own_limits or not (options.dequantize or options.adapter):
        return _NO_STEPS
    rounding = _of_merges(expected) if options.adapter else None
    are_floats = expected.element_type.kind == actual.element_type.kind == "float"
    if not (options.dequantize and are_floats and expected.size):
        return Budget(rounding)
    if expected.shape and (expected.grid or actual.grid):
        return Budget(rounding, (expected.grid, actual.grid))
    if expected.dtype == actual.dtype:
        return Budget(rounding)
    cast = _of_cast(expected.element_type, actual.element_type)
    return Budget(cast.plus(rounding or Rounding()), is_cast=True)


def merges_in(tensor: Tensor) -> dict[Merged, float]:
    """The merged weights that it is made of, each with the factor that a transform gives it."""
    from tensordiff._training.merged import Merged

    sources = lineage.sources_of(tensor)
    return {source: gain for source, gain in sources if isinstance(source, Merged)}


def _of_merges(tensor: Tensor) -> Rounding | None:
    """A fused weight gets the widest rounding of its parts."""
    each = [_of_merge(merged, gain) for merged, gain in merges_in(tensor).items()]
    if not each:
        return None
    return Rounding(max(part.rtol for part in each), max(part.atol for part in each))


def _of_merge(merged: Merged, gain: float) -> Rounding:
    """The update and the sum may each have been rounded, in the coarsest of the types."""
    coarsest = dtypes.coarser(merged.element_type, merged.base.element_type)
    eps = max(coarsest.eps, _LEAST_EPS_OF_A_MERGE)
    underflow = _LEAST_FLOAT16 if "float16" in (merged.dtype, merged.base.dtype) else 0.0
    # A tied weight can get two updates, which are added one after the other.
    rtol = (1 + len(merged.updates)) * eps
    return Rounding(rtol, gain * (eps * merged.largest_update() + underflow))


def _of_cast(source: DType, target: DType) -> Rounding:
    """Half a step of either side's value, and a little for a cast that went through float32."""
    eps = dtypes.coarser(source, target).eps
    least_step = max(_least_value(source), _least_value(target))
    return Rounding(eps / 2 * (1.01 + eps), least_step / 2 * 1.01)


def _least_value(element: DType) -> float:
    code = np.ones(1, f"u{element.storage.itemsize}").view(element.storage)
    return float(element.decode(code)[0])


@lru_cache(maxsize=1024)
def bounds_for(
    expected: DType, actual: DType, policy: Policy, rounding: Rounding | None = None
) -> Bounds:
    """The element tolerance: the user's, or else the budget's, or else the dtype's widest."""
    if not (expected.numeric and actual.numeric):
        return Bounds(0.0, 0.0, policy.equal_nan)
    coarser = dtypes.coarser(expected, actual)
    if not coarser.inexact:
        return Bounds(0.0, float(policy.int_atol))
    if not (expected.inexact and actual.inexact):
        rtol, atol = 0.0, float(policy.int_atol)  # an integer is exact, whatever it is held against
    elif rounding is not None:
        rtol, atol = rounding
    else:
        rtol, atol = _OF_FLOAT64 if coarser.eps < 1e-15 else _BY_EPS.get(coarser.eps, (0.0, 0.0))
    return Bounds(
        rtol if policy.rtol is None else policy.rtol,
        atol if policy.atol is None else policy.atol,
        policy.equal_nan,
    )


@lru_cache(maxsize=1024)
def scaled_bounds_for(expected: DType, actual: DType, policy: Policy) -> ScaledBounds | None:
    """The dtype's own atol shrinks with the tensor. None where atol is the user's, or is 0."""
    bounds = bounds_for(expected, actual, policy)
    if policy.atol is not None or not (expected.inexact and actual.inexact and bounds.atol):
        return None
    is_float16 = "float16" in (expected.name, actual.name)
    return ScaledBounds(bounds, _LEAST_FLOAT16 if is_float16 else 0.0)

"""The tally of two arrays, by whichever of three ways can take them."""

from __future__ import annotations

import math
from typing import Any

from . import exact, native, reference
from .native import Values
from .tally import ALL_FINITE, Bounds, Moments, NonFinite, Tally, Witness

_PYTHON_TYPES: dict[str, Any] = {"float": float, "int": int, "bool": bool}
_EXACT_INTEGERS = 2.0**52  # up to here, float64 holds integers and their differences


def tally_of(expected: Values, actual: Values, bounds: Bounds, start: int = 0) -> Tally:
    """`start` is the position of the first pair."""
    types = expected.element_type, actual.element_type
    if not (types[0].numeric and types[1].numeric):
        return exact.tally(types, expected.stored, actual.stored, bounds, start)
    return _in_c(expected, actual, bounds, start) or reference.tally(
        expected.decoded(), actual.decoded(), bounds, start
    )


def _in_c(expected: Values, actual: Values, bounds: Bounds, start: int) -> Tally | None:
    """None for what only NumPy gets right: complex numbers, and extreme magnitudes."""
    if (args := native.pair(expected, actual, bounds)) is None:
        return None
    (
        finite, mismatched, max_abs, min_abs, sum_abs, squares_abs, shift,
        max_rel, sum_rel, excess, sum_e, sum_a, squares_e, squares_a, dot, peak,
        e_nan, a_nan, e_inf, a_inf, nonfinite_mismatched,
        worst_at, worst_e, worst_a, failing_at, failing_e, failing_a,
    ) = native.C.tally(*args)  # fmt: skip
    if not squares_e + squares_a + squares_abs < 1e300:
        return None
    e_type, a_type, count = expected.element_type, actual.element_type, len(expected.stored)
    if e_type.bits == 64 or a_type.bits == 64:
        if "int" in (e_type.kind, a_type.kind):
            if peak + max_abs >= _EXACT_INTEGERS or finite < count:
                return None
        if "float64" in (e_type.name, a_type.name):
            if min(squares_e, squares_a) < 1e-280 or 0 < max_abs < 1e-140:  # squares underflow
                return None
    as_e, as_a = _PYTHON_TYPES[e_type.kind], _PYTHON_TYPES[a_type.kind]
    moments, first_mismatch, nonfinite = None, None, ALL_FINITE
    if finite:
        norm_e, norm_a, root = math.sqrt(squares_e), math.sqrt(squares_a), math.sqrt(finite)
        variance = squares_abs / finite - (sum_abs / finite - shift) ** 2
        moments = Moments(
            pairs=int(finite),
            max_abs=max_abs,
            min_abs=min_abs,
            sum_abs=sum_abs,
            std_abs=math.sqrt(variance) if variance > 0 and max_abs > min_abs else 0.0,
            max_rel=max_rel,
            sum_rel=sum_rel,
            excess=excess,
            expected_mean=sum_e / finite,
            actual_mean=sum_a / finite,
            expected_rms=norm_e / root,
            actual_rms=norm_a / root,
            cosine=dot / norm_e / norm_a if norm_e and norm_a else 0.0,
            worst=Witness(start + int(worst_at), as_e(worst_e), as_a(worst_a)),
        )
    if mismatched:
        first_mismatch = Witness(start + int(failing_at), as_e(failing_e), as_a(failing_a))
    if finite < count:
        nonfinite = NonFinite(*map(int, (e_nan, a_nan, e_inf, a_inf, nonfinite_mismatched)))
    return Tally(
        pairs=count,
        mismatched=int(mismatched),
        equal=not (max_abs or mismatched),
        first_mismatch=first_mismatch,
        moments=moments,
        peak=peak,
        nonfinite=nonfinite,
    )

"""Diagnoses in which each element is a function of the expected one."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from tensordiff._kernel.tally import Bounds, Tally
from tensordiff._model.results import Finding
from tensordiff._scan.task import agree
from tensordiff._tensor import dtypes, views
from tensordiff._tensor.dtypes import DType
from tensordiff._tensor.tensor import Tensor

from .chance import ENOUGH_BITS, Samples
from .suspect import Suspect

_FLOAT16_MAX = 65504.0
_BFLOAT16_EPS = 2.0**-7
_SUBNORMAL_STEP = 2.0**-9  # of float8_e4m3, the coarsest in common use
_EXACT = Bounds(0.0, 0.0)
# Where a sparse tensor has so many values, one like it has none in 1 of 20,000 cases.
_FEWEST_LOST = 10
_FEWEST_LOST_OF_ANOTHER_KIND = 64  # integers do not tell how sparse the floats should be
_SHORTEST_CONSTANT = 8  # a shorter mask is often all ones or all zeros
_CASTS = ("bfloat16", "float16", "float32")
_FLOAT32, _FLOAT64 = dtypes.named("float32"), dtypes.named("float64")
_COMPLEX64 = dtypes.named("complex64")


def nonfinite(tally: Tally) -> Finding | None:
    odd = tally.nonfinite
    if not odd.mismatched:
        return None
    gains = {"NaN": odd.actual_nan - odd.expected_nan, "inf": odd.actual_inf - odd.expected_inf}
    if new := [name for name, gain in gains.items() if gain > 0]:
        text = f"new {' and '.join(new)} in actual"
        if tally.peak > _FLOAT16_MAX:
            text += "; expected has values beyond float16's range (65504)"
    elif any(gains.values()):
        text = "expected has NaN or inf where actual has none"
    else:
        text = "NaN or inf that the other side does not match"
    return Finding("nonfinite", text)


def zeros(suspect: Suspect) -> Finding | None:
    expected, actual, tally = suspect.expected, suspect.actual, suspect.tally
    if bool(expected.size) != bool(actual.size):
        return Finding("zeros", f"{'actual' if expected.size else 'expected'} is empty")
    if tally and tally.moments and tally.mismatched:
        is_dense = tally.mismatched == tally.pairs and _floats(suspect)
        are_alike = expected.element_type.kind == actual.element_type.kind
        fewest = _FEWEST_LOST if are_alike else _FEWEST_LOST_OF_ANOTHER_KIND
        if not is_dense and tally.mismatched < fewest:
            return None
        odd = tally.nonfinite
        if not (tally.moments.actual_rms or any(odd)):
            return Finding("zeros", "actual is all zeros")
        is_offset = tally.moments.max_abs == tally.moments.min_abs and tally.pairs >= 3
        if not (tally.moments.expected_rms or any(odd) or is_offset):
            return Finding("zeros", "expected is all zeros")
    return None


def _floats(suspect: Suspect) -> bool:
    return suspect.expected.element_type.kind == suspect.actual.element_type.kind == "float"


def cast(suspect: Suspect) -> Finding | None:
    expected, actual, tally = suspect.expected, suspect.actual, suspect.tally
    if tally and tally.equal and tally.pairs and expected.dtype != actual.dtype:
        text = f"exactly the expected values, cast from {expected.dtype} to {actual.dtype}"
        return Finding("cast", text, "ignore_dtype = true")
    if not (tally and tally.moments and _floats(suspect)) or tally.equal:
        return None
    coarsest = max(suspect.eps, _BFLOAT16_EPS)
    if tally.moments.error_rms > coarsest * tally.moments.expected_rms + _SUBNORMAL_STEP:
        return None
    witnesses = tally.moments.worst, tally.first_mismatch or tally.moments.worst
    if element := _rounding(expected, actual, [(w.expected, w.actual) for w in witnesses]):
        text, stored = "exactly the expected values", actual.dtype
    elif element := _rounding(actual, expected, [(w.actual, w.expected) for w in witnesses]):
        text, stored = "expected is exactly the actual values", expected.dtype
    else:
        return None
    wider = "" if element.name == stored else f" (stored as {stored})"
    rule = _cast_rule(suspect, element)
    return Finding("cast", f"{text} rounded to {element.name}{wider}", rule)


def _rounding(wide: Tensor, narrow: Tensor, known: list[tuple[float, float]]) -> DType | None:
    """The type through which `wide` becomes `narrow`. The `known` pairs are tried first."""
    for element in map(dtypes.named, dict.fromkeys((narrow.dtype, *_CASTS))):
        if element.eps > wide.element_type.eps and all(
            _rounds_to(*pair, element) for pair in known
        ):
            if agree(views.recast(wide, element), narrow, _EXACT):
                is_plain = element == narrow.element_type
                return element if is_plain or _is_surely_rounded(narrow, element) else None
    return None


def _is_surely_rounded(tensor: Tensor, element: DType) -> bool:
    """Its values fit that narrower type. So do zeros and ones, and a few others by luck."""
    values = np.unique(Samples.of(tensor, tensor).expected)
    telling = np.count_nonzero(np.abs(values) != np.abs(values).round().clip(0, 1))
    return bool(telling * math.log2(element.eps / tensor.element_type.eps) >= ENOUGH_BITS)


def _rounds_to(wide: float, narrow: float, element: DType) -> bool:
    if math.isfinite(narrow) and abs(wide - narrow) > element.eps * abs(wide) + _SUBNORMAL_STEP:
        return False
    value = float(element.decode(dtypes.encoded(np.array([wide]), element))[0])
    return value == narrow or (math.isnan(value) and math.isnan(narrow))


def _cast_rule(suspect: Suspect, element: DType) -> str | None:
    tally, lines = suspect.tally or Tally(), []
    if tally.nonfinite.mismatched or (tally.mismatched and element.bits < 16):
        return None
    if suspect.expected.dtype != suspect.actual.dtype:
        lines.append("ignore_dtype = true")
    if tally.mismatched:
        lines += [f"rtol = {element.eps}", "atol = 1e-7"]
    return "\n".join(lines)


def _tidy(number: float, slack: float) -> float:
    """The shortest decimal within `slack`."""
    rounded = (float(f"{number:.{digits}g}") for digits in range(1, 18))
    return next((short for short in rounded if abs(short - number) <= slack), number)


def _verified(
    suspect: Suspect, claim: Finding, field: str, number: float, rounding: Bounds
) -> Finding | None:
    """The claim of a scale or offset, if it holds; with its rule, if that would pass."""
    expected, actual, bounds = suspect.expected, suspect.actual, suspect.bounds
    predicted = views.recast(expected, _FLOAT64, **{field: number})
    if not agree(predicted, actual, rounding):
        return None
    # One value is spent on the number itself.
    if not (suspect.is_beyond_chance(actual, predicted, given=1) or _are_constants(suspect)):
        return None
    if _floats(suspect):
        if agree(views.recast(expected, expected.element_type, **{field: number}), actual, bounds):
            return replace(claim, rule=f'side = "expected"\n{field} = {number!r}')
    return claim


def _are_constants(suspect: Suspect) -> bool:
    """Such as a fresh norm, which one side stores less 1."""
    is_long_enough = _floats(suspect) and suspect.expected.size >= _SHORTEST_CONSTANT
    return is_long_enough and Samples.of(suspect.expected, suspect.actual).is_constant


def _can_be_affine(suspect: Suspect) -> bool:
    kinds = {suspect.expected.element_type.kind, suspect.actual.element_type.kind}
    fails = suspect.tally is not None and suspect.tally.mismatched > 0
    return fails and kinds <= {"float", "int"} and suspect.expected.size >= 3


def offset(suspect: Suspect) -> Finding | None:
    tally = suspect.tally
    if not (tally and (moments := tally.moments) and _can_be_affine(suspect)):
        return None
    shift = moments.actual_mean - moments.expected_mean
    noise = max(suspect.eps, 1e-15) * (tally.peak + abs(shift)) + suspect.digits.atol
    if not abs(shift) > 4 * noise or moments.max_abs - moments.min_abs > 2 * noise:
        return None
    shift = _tidy(shift, noise / 4)
    text = f"offset by a constant: actual = expected {'+-'[shift < 0]} {abs(shift):g}"
    return _verified(suspect, Finding("offset", text), "offset", shift, Bounds(0.0, 1.5 * noise))


def scaled_under_noise(suspect: Suspect) -> Finding | None:
    moments = suspect.tally and suspect.tally.moments
    if not (moments and moments.expected_rms and suspect.noise):
        return None
    factor = moments.cosine * moments.actual_rms / moments.expected_rms
    unexplained = math.sqrt(max(1 - moments.cosine**2, 0.0))
    if not (abs(factor - 1) > 0.02 and unexplained <= suspect.noise):
        return None
    if abs(factor - 1) < 2 * unexplained * min(abs(factor), 1):
        return None
    factor = _tidy(
        factor, abs(factor) * max(unexplained**2 * 1.5, 3 * unexplained / math.sqrt(moments.pairs))
    )
    rest = replace(suspect, tally=None)
    is_complex = suspect.expected.element_type.kind == "complex"
    predicted = views.recast(suspect.expected, _COMPLEX64 if is_complex else _FLOAT32, scale=factor)
    if not rest.fit(suspect.actual, predicted):
        return None
    if not suspect.halves_the_typical_error(suspect.actual, predicted):
        return None
    return Finding(
        "scaled", f"scaled by a constant: actual = expected * {factor:.3g}, to within noise"
    )


def scaled(suspect: Suspect) -> Finding | None:
    tally = suspect.tally
    if not (tally and (moments := tally.moments) and _can_be_affine(suspect)):
        return None
    if suspect.eps > _BFLOAT16_EPS:  # such coarse steps would hide factors that vary
        return None
    if not (moments.expected_rms and moments.actual_rms):
        return None
    factor = moments.cosine * moments.actual_rms / moments.expected_rms
    eps = max(suspect.eps, 1e-13)
    unexplained = math.sqrt(max(1 - moments.cosine**2, 0.0))
    printing = suspect.digits.atol * max(1, abs(factor))
    blur = eps + printing / moments.actual_rms
    if unexplained > max(blur, 1e-6) or not abs(factor - 1) > max(eps, 2 * unexplained):
        return None
    factor = _tidy(factor, abs(factor) * blur * max(0.1, 2 / math.sqrt(moments.pairs)))
    subnormal = 2.0**-24 if "float16" in (suspect.expected.dtype, suspect.actual.dtype) else 0.0
    rounding = Bounds(2 * eps, subnormal * max(1, abs(factor)) + eps * moments.actual_rms / 100)
    rounding = rounding._replace(atol=rounding.atol + 2 * printing)
    text = f"scaled by a constant: actual = expected * {factor:.9g}"
    return _verified(suspect, Finding("scaled", text), "scale", factor, rounding)

"""A tally in NumPy: the C loop's reference, and the only path for complex and extreme values."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tensordiff._tensor.dtypes import Array

from .tally import RELATIVE_FLOOR, Bounds, Moments, NonFinite, Tally, Witness

_STEP = 1 << 15  # float64 temporaries of this length stay in the processor's cache


def tally(expected: Array, actual: Array, bounds: Bounds, start: int) -> Tally:
    """Of two equally long arrays of decoded numbers, the first of them at position `start`."""
    total = Tally()
    with np.errstate(all="ignore"):
        for first in range(0, len(expected), _STEP):
            part = slice(first, first + _STEP)
            total = total.merge(_tally(expected[part], actual[part], bounds, start + first))
    return total


def widened(values: Array) -> Array:
    return values.astype(np.promote_types(values.dtype, np.float64), copy=False)


def _size(values: Array) -> Array:
    size = np.abs(values)
    # The modulus of finite parts can overflow, and an infinite tolerance would pass anything.
    return np.minimum(size, np.finfo(size.dtype).max) if values.dtype.kind == "c" else size


def _distance(expected: Array, actual: Array, e: Array, a: Array) -> Array:
    if not any(v.dtype.kind in "iu" and v.itemsize == 8 for v in (expected, actual)):
        return np.abs(a - e)
    # float64 holds either half of a 64-bit integer exactly, but not the whole.
    (e_high, e_low), (a_high, a_low) = _halves(expected), _halves(actual)
    return np.abs((a_high - e_high) + (a_low - e_low))


def _halves(values: Array) -> tuple[Array, Any]:
    if values.dtype.kind not in "iu" or values.itemsize < 8:
        return widened(values), 0.0
    low = values & 0xFFFFFFFF
    return widened(values - low), widened(low)


def mismatches(expected: Array, actual: Array, bounds: Bounds) -> Array:
    """Which elements fail, for arrays of any one shape."""
    with np.errstate(all="ignore"):
        e, a = widened(expected), widened(actual)
        close = _distance(expected, actual, e, a) <= bounds.atol + bounds.rtol * _size(e)
        finite = np.isfinite(e) & np.isfinite(a)
        if not finite.all():
            close = np.where(finite, close, _same_nonfinite(e, a, bounds))
        return ~close


def _same_nonfinite(e: Array, a: Array, bounds: Bounds) -> Array:
    return (e == a) | (np.isnan(e) & np.isnan(a) & bounds.equal_nan)


def _tally(expected: Array, actual: Array, bounds: Bounds, start: int) -> Tally:
    e, a = widened(expected), widened(actual)
    error, size = _distance(expected, actual, e, a), _size(e)
    worst = int(error.argmax())
    if not np.isfinite(error[worst]) and not (np.isfinite(e).all() and np.isfinite(a).all()):
        return _with_nonfinite(expected, actual, bounds, start)
    peak = size.max()
    e_unit, e_scale = _scaled(e, peak)
    e_mean, e_norm = float(e_unit.real.mean() * e_scale), math.sqrt(_dot(e_unit, e_unit))
    count, root = len(e), math.sqrt(len(e))
    e_rms = float(e_norm / root * e_scale)
    witness = _witness(expected, actual, worst, start)
    if not error[worst]:
        moments = Moments(
            pairs=count,
            expected_mean=e_mean,
            actual_mean=e_mean,
            expected_rms=e_rms,
            actual_rms=e_rms,
            worst=witness,
        )
        return Tally(pairs=count, moments=moments, peak=float(peak))
    a_unit, a_scale = _scaled(a, np.abs(a).max())
    a_norm = math.sqrt(_dot(a_unit, a_unit))
    error_unit, error_scale = _scaled(error, error[worst])
    centred = error_unit - error_unit.mean()
    allowed, relative = bounds.rtol * size, error / (size + RELATIVE_FLOOR)
    failing = error > bounds.atol + allowed
    moments = Moments(
        pairs=count,
        max_abs=float(error[worst]),
        min_abs=float(error.min()),
        sum_abs=float(error.sum()),
        std_abs=float(math.sqrt(_dot(centred, centred)) / root * error_scale),
        max_rel=float(relative.max()),
        sum_rel=float(relative.sum()),
        excess=max(0.0, float((error - allowed).max())),
        expected_mean=e_mean,
        actual_mean=float(a_unit.real.mean() * a_scale),
        expected_rms=e_rms,
        actual_rms=float(a_norm / root * a_scale),
        cosine=_dot(e_unit, a_unit) / e_norm / a_norm if e_norm and a_norm else 0.0,
        worst=witness,
    )
    mismatched = int(np.count_nonzero(failing))
    first = _witness(expected, actual, int(failing.argmax()), start) if mismatched else None
    return Tally(
        pairs=count,
        mismatched=mismatched,
        equal=False,
        first_mismatch=first,
        moments=moments,
        peak=float(peak),
    )


def _scaled(values: Array, peak: Any) -> tuple[Array, Any]:
    """Values whose squares neither overflow nor vanish, and the factor that was taken out."""
    if not peak or 1e-100 < peak < 1e100 or not np.isfinite(peak):
        return values, 1.0
    if values.dtype.kind == "c":
        return values.real / peak + 1j * (values.imag / peak), peak
    return values / peak, peak


def _dot(first: Array, second: Array) -> float:
    # Not BLAS, whose last digits depend on its number of threads.
    return float(np.einsum("i,i", first.conj(), second).real)


def _witness(expected: Array, actual: Array, at: int, start: int) -> Witness:
    return Witness(start + at, _number(expected[at]), _number(actual[at]))


def _number(scalar: Any) -> Any:
    return {"f": float, "c": complex, "b": bool}.get(scalar.dtype.kind, int)(scalar)


def _with_nonfinite(expected: Array, actual: Array, bounds: Bounds, start: int) -> Tally:
    e_finite, a_finite = np.isfinite(expected), np.isfinite(actual)
    finite = e_finite & a_finite
    places = np.flatnonzero(finite)
    rest = Tally()
    if len(places):
        rest = _tally(expected[places], actual[places], bounds, 0)
        rest = rest.moved(lambda at: start + int(places[at]))
    failing = ~(finite | _same_nonfinite(expected, actual, bounds))
    mismatched = int(np.count_nonzero(failing))
    e_nan, a_nan = (int(np.count_nonzero(np.isnan(side))) for side in (expected, actual))
    first = _witness(expected, actual, int(failing.argmax()), start) if mismatched else None
    nonfinite = Tally(
        pairs=len(expected) - len(places),
        mismatched=mismatched,
        equal=not mismatched,
        first_mismatch=first,
        peak=float(np.abs(widened(expected[e_finite])).max(initial=0)),
        nonfinite=NonFinite(
            expected_nan=e_nan,
            actual_nan=a_nan,
            expected_inf=int(np.count_nonzero(~e_finite)) - e_nan,
            actual_inf=int(np.count_nonzero(~a_finite)) - a_nan,
            mismatched=mismatched,
        ),
    )
    return rest.merge(nonfinite)

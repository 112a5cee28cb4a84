"""The range, moments and histogram of one array. Complex numbers count by their modulus."""

from __future__ import annotations

import math

import numpy as np

from tensordiff._base.records import NamedTuple
from tensordiff._tensor.dtypes import Array

from . import native
from .native import Values


class Spread(NamedTuple):
    """Range, mean and std cover the finite values."""

    finite: int = 0
    nan: int = 0
    inf: int = 0
    zeros: int = 0
    min: float = math.inf
    max: float = -math.inf
    mean: float = 0.0
    std: float = 0.0

    def merge(self, other: Spread) -> Spread:
        finite = self.finite + other.finite
        theirs = other.finite / finite if finite else 0.0
        mine = 1 - theirs
        balance = math.sqrt(mine * theirs)
        between = self.mean * balance - other.mean * balance
        low, high = min(self.min, other.min), max(self.max, other.max)
        std = math.hypot(self.std * math.sqrt(mine), other.std * math.sqrt(theirs), between)
        return Spread(
            finite=finite,
            nan=self.nan + other.nan,
            inf=self.inf + other.inf,
            zeros=self.zeros + other.zeros,
            min=low,
            max=high,
            mean=low if low == high else self.mean * mine + other.mean * theirs,
            std=std,
        )


def reals(values: Values) -> Array:
    with np.errstate(all="ignore"):
        decoded = values.decoded()
        return (np.abs(decoded) if decoded.dtype.kind == "c" else decoded).astype(np.float64)


def spread_of(values: Values) -> Spread:
    if args := native.one(values):
        finite, nan, zeros, low, high, shift, total, squares = native.C.spread(*args)
        peak = max(-low, high)
        if finite and (not peak or 1e-100 < peak < 1e100):  # or squares overflow or vanish
            return Spread(
                finite=int(finite),
                nan=int(nan),
                inf=len(values.stored) - int(finite + nan),
                zeros=int(zeros),
                min=low,
                max=high,
                mean=shift + total / finite,
                std=math.sqrt(max(squares / finite - (total / finite) ** 2, 0.0)),
            )
    return weighted_spread(reals(values), np.ones(len(values.stored), np.int64))


def weighted_spread(values: Array, counts: Array) -> Spread:
    """Of float64 values that each occur `counts` times, once at least."""
    is_finite = np.isfinite(values)
    nan, inf = (int(counts[test(values)].sum()) for test in (np.isnan, np.isinf))
    values, counts = values[is_finite], counts[is_finite]
    if not len(values):
        return Spread(nan=nan, inf=inf)
    low, high, finite = float(values.min()), float(values.max()), int(counts.sum())
    # Dividing by a power of two is exact, and keeps the squares of huge values finite.
    scale = math.ldexp(1.0, math.frexp(max(-low, high))[1] - 1)
    scaled = values / scale
    mean = scaled[0] if low == high else (scaled * counts).sum() / finite
    return Spread(
        finite=finite,
        nan=nan,
        inf=inf,
        zeros=int(counts[values == 0].sum()),
        min=low,
        max=high,
        mean=float(mean) * scale,
        std=math.sqrt(((scaled - mean) ** 2 * counts).sum() / finite) * scale,
    )


def binned(values: Values, low: float, high: float, bins: int) -> Array:
    """How many finite values lie in each of equal bins. The outer bins take what lies beyond."""
    if args := native.one(values):
        counts = np.zeros(bins + 1, np.int64)
        native.C.bin(*args, low, high, bins, counts)
        return counts[:bins]
    return weighted_bins(reals(values), None, low, high, bins)


def weighted_bins(values: Array, counts: Array | None, low: float, high: float, bins: int) -> Array:
    finite = np.isfinite(values)
    # Halves, since the width of the whole range can overflow.
    places = (values[finite] / 2 - low / 2) / ((high / 2 - low / 2) or 1.0) * bins
    weights = None if counts is None else counts[finite]
    return np.bincount(places.clip(0, bins - 1).astype(np.intp), weights, bins).astype(np.int64)


def add_code_counts(stored: Array, counts: Array) -> None:
    """Count the bit patterns of elements of one or two bytes."""
    if native.IN_USE == "numpy":
        counts += np.bincount(stored.view(f"u{stored.itemsize}"), minlength=len(counts))
    else:
        native.C.count_codes(np.ascontiguousarray(stored), stored.itemsize == 2, counts)

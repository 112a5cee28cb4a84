"""Equality of what has no distance: strings, dates, records, untyped bytes and plain values."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tensordiff._model.results import Status
from tensordiff._options.options import Policy
from tensordiff._tensor.dtypes import Array, DType

from . import reference
from .tally import Bounds, Tally, Witness

_NUMBERS = {bool, int, float, complex}


def tally(
    types: tuple[DType, DType], expected: Array, actual: Array, bounds: Bounds, start: int
) -> Tally:
    untyped = any(element.name.startswith("V") for element in types)
    if (
        untyped
        and expected.itemsize == actual.itemsize
        and "object" not in (types[0].name, types[1].name)
    ):
        expected, actual = (
            np.ascontiguousarray(v).view(f"V{v.itemsize}") for v in (expected, actual)
        )
    failing = _unequal(expected, actual, Bounds(0.0, 0.0, bounds.equal_nan))
    mismatched, at = int(np.count_nonzero(failing)), int(failing.argmax())
    first = Witness(start + at, _shown(expected[at]), _shown(actual[at])) if mismatched else None
    return Tally(len(expected), mismatched, not mismatched, first)


def _unequal(expected: Array, actual: Array, bounds: Bounds) -> Array:
    kinds = {expected.dtype.kind, actual.dtype.kind}
    everything = np.ones(len(expected), bool)
    if expected.shape != actual.shape or expected.dtype.names != actual.dtype.names:
        return everything
    if expected.dtype.names is not None:
        fields = (_unequal(expected[name], actual[name], bounds) for name in expected.dtype.names)
        return np.logical_or.reduce([~everything, *fields])
    if kinds <= set("biufc"):
        failing = reference.mismatches(expected, actual, bounds)
    elif kinds in ({"M"}, {"m"}):
        failing = (expected != actual) & ~(np.isnat(expected) & np.isnat(actual) & bounds.equal_nan)
    elif kinds <= set("UOT") or kinds == {"S"} or expected.dtype == actual.dtype:
        failing = expected != actual
    else:
        return everything
    return np.asarray(failing.any(axis=tuple(range(1, failing.ndim))))


def _shown(element: Any) -> str:
    is_bytes = isinstance(element, np.void) and element.dtype.names is None
    return f"0x{element.tobytes().hex()}" if is_bytes else str(element)


def judge_plain(expected: Any, actual: Any, policy: Policy) -> tuple[Status, tuple[str, ...]]:
    """The status of two plain values, and the reasons when they differ."""
    reasons: set[str] = set()
    _compare_plain(expected, actual, policy, reasons)
    failing = tuple(reason for reason in ("values", "type") if reason in reasons)
    return "different" if failing else "close" if reasons else "equal", failing


def _compare_plain(expected: Any, actual: Any, policy: Policy, reasons: set[str]) -> None:
    kinds = {type(expected), type(actual)}
    if isinstance(expected, list) and isinstance(actual, list):
        if len(expected) != len(actual):
            reasons.add("values")
        for ours, theirs in zip(expected, actual, strict=False):
            # The usual case is settled here, since a list can hold millions of numbers.
            if type(ours) is not type(theirs) or type(ours) not in _NUMBERS or ours != theirs:
                if not (type(ours) is type(theirs) is float and "values" in reasons):
                    _compare_plain(ours, theirs, policy, reasons)
    elif kinds <= _NUMBERS:
        if len(kinds) > 1 and not policy.ignore_dtype:
            reasons.add("type")
        both_nan = expected != expected and actual != actual
        if expected != actual and not (both_nan and policy.equal_nan):
            close = kinds == {float} and _within_rtol(expected, actual, policy.rtol or 0.0)
            reasons.add("close" if close else "values")
    elif len(kinds) > 1:
        reasons.add("type")
    elif expected != actual:
        reasons.add("values")


def _within_rtol(expected: float, actual: float, rtol: float) -> bool:
    distance = abs(actual - expected)
    return math.isfinite(distance) and distance <= rtol * abs(expected)

"""Plain values, such as a learning rate, must be equal and of the same type."""

from __future__ import annotations

import math
from typing import Any

from tensordiff._model.abridged import abridged, holds_a_digest
from tensordiff._model.results import Status
from tensordiff._options.options import Policy

_NUMBERS = {bool, int, float, complex}
_SIMPLE = {*_NUMBERS, str}


def judge_plain(expected: Any, actual: Any, policy: Policy) -> tuple[Status, tuple[str, ...]]:
    """The status of two plain values, and the reasons when they differ."""
    if holds_a_digest(expected) or holds_a_digest(actual):  # from a fingerprint
        expected, actual = abridged(expected), abridged(actual)
    reasons: set[str] = set()
    _compare_plain(expected, actual, policy, reasons)
    failing = tuple(reason for reason in ("values", "type") if reason in reasons)
    return "different" if failing else "close" if reasons else "equal", failing


def _compare_plain(expected: Any, actual: Any, policy: Policy, reasons: set[str]) -> None:
    kinds = {type(expected), type(actual)}
    if isinstance(expected, list) and isinstance(actual, list):
        if len(expected) != len(actual):
            reasons.add("values")
        for wanted, found in zip(expected, actual, strict=False):
            # The usual case is settled here, since a list can hold millions of numbers.
            if type(wanted) is not type(found) or type(wanted) not in _SIMPLE or wanted != found:
                if not (type(wanted) is type(found) is float and "values" in reasons):
                    _compare_plain(wanted, found, policy, reasons)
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

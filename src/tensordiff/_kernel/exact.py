"""Equality of what has no distance: strings, dates, records and untyped bytes."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensordiff._tensor.dtypes import Array, DType

from . import reference
from .tally import Bounds, Tally, Witness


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

"""Short runs of weights that share a scale: their decoding, and their errors."""

from __future__ import annotations

import numpy as np

from tensordiff._tensor.dtypes import Array

from . import native
from .native import Values
from .tally import Bounds


def dequantize(codes: Array, table: Array | None, terms: Array) -> Array:
    """(table[code] - zero) * scale + offset in float32; `terms` stacks those three by group."""
    if native.IN_USE != "numpy" and codes.dtype == np.uint8:
        values = np.empty(codes.shape, np.float32)
        native.C.dequantize(np.ascontiguousarray(codes), table, terms, values)
        return values
    zeros, scales, offsets = terms.reshape(3, -1, 1)
    numbers = codes.astype(np.float32) if table is None else table.take(codes)
    with np.errstate(all="ignore"):
        return ((numbers.reshape(len(scales), -1) - zeros) * scales + offsets).reshape(codes.shape)


def group_sums(expected: Values, actual: Values, length: int, all_finite: bool) -> Array:
    """For each run of `length`: (a - e)², e², and the largest |a - e|, |e| and |a|."""
    args = native.pair(expected, actual, Bounds(0.0, 0.0))
    if args and all_finite and length % 8 == 0 and 1024 % length == 0:
        sums = np.empty((5, len(expected.stored) // length))
        native.C.group_sums(*args, length, sums)
        return sums
    with np.errstate(all="ignore"):
        e, a = (
            side.decoded().astype(np.float64).reshape(-1, length) for side in (expected, actual)
        )
        if not all_finite:
            finite = np.isfinite(e) & np.isfinite(a)
            e, a = np.where(finite, e, 0), np.where(finite, a, 0)
        squares = (np.einsum("ij,ij->i", terms, terms) for terms in (a - e, e))
        return np.stack([*squares, *(np.abs(terms).max(axis=1) for terms in (a - e, e, a))])

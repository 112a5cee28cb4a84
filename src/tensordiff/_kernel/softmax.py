"""Rows of logits as distributions. Of tied tokens the lower id ranks first."""

from __future__ import annotations

from functools import cache

import numpy as np

from tensordiff._base.records import NamedTuple
from tensordiff._tensor.dtypes import Array, DType

from . import native
from .native import Values
from .tally import Bounds

_STEP = 1 << 17


class RowFigures(NamedTuple):
    kl: Array
    same_top1: Array
    shared_top_k: Array


def row_figures(expected: Values, actual: Values, width: int, k: int) -> RowFigures:
    count = len(expected.stored) // width
    figures = np.empty((3, count))
    if args := native.pair(expected, actual, Bounds(0.0, 0.0)):
        tables = tuple(_powers(side.element_type) for side in (expected, actual))
        native.C.logits(*args, width, k, figures, tables)
        left = np.flatnonzero(np.isnan(figures[0]))
    else:
        left = np.arange(count)
    step = max(1, _STEP // width)
    for start in range(0, len(left), step):
        rows = left[start : start + step]
        with np.errstate(all="ignore"):
            e, a = (
                side.element_type.decode(side.stored.reshape(-1, width)[rows]).astype(np.float64)
                for side in (expected, actual)
            )
            figures[0, rows] = kl_divergence(e, a)
        figures[1, rows] = e.argmax(axis=1) == a.argmax(axis=1)
        figures[2, rows] = (top_mask(e, k) & top_mask(a, k)).sum(axis=1)
    return RowFigures(*figures)


@cache
def _powers(element: DType) -> Array | None:
    """e^x for each code of a 16-bit float, since looking it up is quicker than working it out."""
    if element.name not in ("bfloat16", "float16"):
        return None
    codes = np.arange(1 << 16, dtype=np.uint16).view(element.storage)
    with np.errstate(all="ignore"):
        return np.exp(element.decode(codes).astype(np.float64))


def log_softmax(rows: Array) -> Array:
    shifted = rows - rows.max(axis=1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return shifted


def kl_divergence(expected: Array, actual: Array) -> Array:
    log_p, log_q = log_softmax(expected), log_softmax(actual)
    p = np.exp(log_p)
    kl = np.maximum(np.where(p == 0, 0.0, p * (log_p - log_q)).sum(axis=1), 0.0)
    if (undefined := np.isnan(kl)).any():
        same = (expected == actual) | (np.isnan(expected) & np.isnan(actual))
        kl[undefined & same.all(axis=1)] = 0.0
    return kl


def top_mask(rows: Array, k: int) -> Array:
    """Each row's k largest. NaN is larger than any number."""
    rows = np.where(np.isnan(rows), np.inf, rows)
    kth = np.partition(rows, -k, axis=1)[:, [-k]]
    above, tied = rows > kth, rows == kth
    room = k - above.sum(axis=1, keepdims=True)
    return above | (tied & (tied.cumsum(axis=1) <= room))

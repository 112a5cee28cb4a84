"""How far a node's corners and sum are from the value that it stands for."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.logged import LoggedNode
from tensordiff._tensor.tensor import Tensor, value_chunks

_ROUNDING = 5e-5  # of four decimals
_ROUNDING_OF_A_SUM = 2.0**-22  # llama.cpp adds up in float32, one element after the other
_USUAL_OVER_MEDIAN = 1.48  # a normal variable's standard deviation over the median of its size


class Errors(NamedTuple):
    """All are relative, and leave out what the printed digits explain."""

    median: float  # of the printed rows
    worst_row: float
    gain: float
    scatter: float  # the uncertainty of that gain
    of_the_sum: float
    sums: tuple[float, float] | None


def against_a_value(value: Tensor, node: LoggedNode) -> Errors:
    """`value` is in the node's layout."""
    index = np.ix_(*map(node.shown_along, range(len(node.shape) - 1)), np.zeros(1, int))
    starts = np.ravel_multi_index(index, node.shape).ravel()
    rows = np.stack([value.values(at, at + node.shape[-1]) for at in starts.tolist()]).astype(float)
    corners = rows[:, node.shown_along(len(node.shape) - 1)]
    total = squares = 0.0
    for chunk in value_chunks(value):
        total += float(chunk.sum(dtype=np.float64))
        squares += float(np.square(chunk, dtype=np.float64).sum())
    usual = _USUAL_OVER_MEDIAN * np.median(np.abs(rows), axis=1)
    # The errors of one column may all go one way, since tokens have much in common.
    spread = math.sqrt(squares * node.size / node.shape[-1])
    return _errors(corners, node, usual, _ROUNDING, total, spread)


def against_a_node(expected: LoggedNode, node: LoggedNode) -> Errors:
    corners = expected.printed.reshape(-1, expected.printed.shape[-1])
    finite = np.abs(corners[np.isfinite(corners)])
    # The corners do not show a value's largest elements, so its errors may add up to anything.
    spread = node.size * float(finite.mean()) / 4 if len(finite) else 0.0
    usual = np.full(len(corners), np.median(finite) if len(finite) else 0.0)
    return _errors(corners, node, usual, 2 * _ROUNDING, expected.total, spread)


def _errors(
    corners: Array,
    node: LoggedNode,
    usual: Array,
    rounding: float,
    total: float | None,
    spread: float,
) -> Errors:
    """`usual` is the size of each row's elements, and `spread` what the sum's error is held to."""
    printed = node.printed.reshape(corners.shape)
    is_same = (printed == corners) | (np.isnan(printed) & np.isnan(corners))
    gaps = np.where(is_same, 0.0, np.maximum(np.abs(printed - corners) - rounding, 0.0))
    corners, printed = (np.where(is_same & ~np.isfinite(x), 0.0, x) for x in (corners, printed))
    sizes = np.fmax(np.sqrt(np.square(corners).mean(axis=1)), usual)
    by_row = _shares(np.sqrt(np.square(gaps).mean(axis=1)), sizes)
    gain, scatter = _gain(*(x / np.fmax(sizes, rounding)[:, None] for x in (corners, printed)))
    scatter = max(scatter, rounding / max(float(np.median(sizes)), rounding))
    errors = Errors(float(np.median(by_row)), float(by_row.max()), gain, scatter, 0.0, None)
    if total is None or node.total is None or total == node.total:
        return errors
    if math.isnan(total) and math.isnan(node.total):
        return errors
    scale = spread + abs(total)
    gap = abs(node.total - total) - _ROUNDING_OF_A_SUM * math.sqrt(node.size) * scale - 1e-6
    of_the_sum = float(_shares(np.maximum(gap, 0.0), np.float64(scale)))
    return errors._replace(of_the_sum=of_the_sum, sums=(total, node.total))


def _shares(errors: Array, sizes: Array | np.floating) -> Array:
    return np.nan_to_num(np.where(errors == 0, 0.0, errors / sizes), nan=np.inf, posinf=np.inf)


def _gain(corners: Array, printed: Array) -> tuple[float, float]:
    squares = float(np.square(corners).sum())
    gain = float((corners * printed).sum()) / squares if squares else math.nan
    if not math.isfinite(gain):
        return 1.0, math.inf
    return gain, math.sqrt(float(np.square(printed - gain * corners).mean()) / squares)

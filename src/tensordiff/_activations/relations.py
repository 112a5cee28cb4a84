"""Evidence, from a few rows, that two unlike values are two forms of one quantity."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import Tensor

_ROWS = 8
_LONGEST_ROW = 1 << 16
_MOST_LEFT = 0.1  # share of the difference that a relation may leave unexplained


def sampled_rows(tensor: Tensor) -> Array:
    width = tensor.shape[-1] if tensor.shape else 1
    count = tensor.size // width
    numbers = np.unique(np.linspace(0, count - 1, _ROWS).astype(np.int64)).tolist()
    rows = [tensor.values(n * width, n * width + min(width, _LONGEST_ROW)) for n in numbers]
    return np.stack(rows).real.astype(np.float64)


def relative_distance(first: Tensor, second: Tensor) -> float:
    own, other = sampled_rows(first), sampled_rows(second)
    with np.errstate(all="ignore"):
        return float(np.linalg.norm(own - other) / np.linalg.norm(own))


def _explains(left: Array, first: Array, second: Array, share: float = _MOST_LEFT) -> bool:
    size = min(np.linalg.norm(second - first), np.linalg.norm(second))
    return bool(np.linalg.norm(left) <= share * size)


def differ_by_a_residual(expected: Tensor, actual: Tensor, earlier: Iterable[Tensor]) -> bool:
    """Whether one is the other plus one of the `earlier` values of the same shape."""
    first, second = sampled_rows(expected), sampled_rows(actual)
    smaller = _MOST_LEFT * min(np.linalg.norm(first), np.linalg.norm(second))
    lefts = (
        second - first + sign * rows for rows in map(sampled_rows, earlier) for sign in (1, -1)
    )
    return any(np.linalg.norm(left) <= smaller for left in lefts)


def differ_by_channels(expected: Tensor, actual: Tensor) -> bool:
    """Whether they differ by a scale, by a scale or a bias of each channel, or by their order."""
    first, second = sampled_rows(expected), sampled_rows(actual)
    with np.errstate(all="ignore"):
        lefts = [second - first * (first * second).sum() / (first * first).sum()]
        if len(first) >= _ROWS // 2:
            lefts.append(second - first - (second - first).mean(axis=0))
            lefts.append(second - first * (first * second).sum(0) / (first * first).sum(0))
        # Sorted rows of one distribution are always alike, so these must agree far more closely.
        is_reordered = _explains(np.sort(second) - np.sort(first), first, second, _MOST_LEFT**2)
        return is_reordered or any(_explains(left, first, second) for left in lefts)


def differ_by_a_bias(expected: Tensor, actual: Tensor) -> bool:
    """Whether most of their difference is the same vector in every row."""
    with np.errstate(all="ignore"):
        difference = sampled_rows(actual) - sampled_rows(expected)
        left = np.linalg.norm(difference - difference.mean(axis=0))
        return len(difference) >= _ROWS // 2 and bool(left < np.linalg.norm(difference) / 3)

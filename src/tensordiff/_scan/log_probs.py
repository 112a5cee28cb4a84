"""Two tensors of log-probabilities, one for each token that was sampled."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Self

import numpy as np

from tensordiff._conventions.tokens import LOG_PROBS
from tensordiff._model.results import LogProbs
from tensordiff._tensor.boxes import row_length
from tensordiff._tensor.tensor import Tensor

from .chunk import Accumulator, Chunk

if TYPE_CHECKING:
    from .masks import RowMask

_ROWS_PROBED, _MOST_PROBED = 8, 1 << 19
_PADDING = (0.0, 1.0)  # where both sides hold it


def is_named_like_log_probs(key: str) -> bool:
    return LOG_PROBS.search(key) is not None


def are_per_token(key: str, *tensors: Tensor) -> bool:
    """And not distributions over the last axis, whose probabilities add up to 1 on both sides."""
    width = row_length(tensors[0].shape)
    if not 2 <= width <= _MOST_PROBED or tensors[0].shape != tensors[1].shape:
        return is_named_like_log_probs(key)
    starts = (
        np.unique(np.linspace(0, tensors[0].size // width - 1, _ROWS_PROBED).astype(np.int64))
        * width
    )
    rows = np.stack([t.element_type.decode(t.read_runs(starts, width)) for t in tensors])
    with np.errstate(all="ignore"):
        if (np.abs(np.exp(rows, dtype=np.float64).sum(axis=2) - 1) < 0.03).all():
            return False
    largest = float(rows[0].max(where=rows[0] != _PADDING[1], initial=-math.inf))
    return is_named_like_log_probs(key) or ("logit" not in key and -20 < largest <= 0)


class LogProbSums(Accumulator):
    in_order = whole_rows = True

    def __init__(self, mask: RowMask | None) -> None:
        """The mask is for the tensor with one more axis, of length 1."""
        self._mask = mask
        self._sums = np.zeros(5)  # tokens, difference, its size, ratio, KL
        self._low, self._high, self._worst_sequence = math.inf, -math.inf, 0.0
        self.nonfinite = 0

    def feed(self, chunk: Chunk) -> None:
        width = row_length(chunk.shape)  # a row is a sequence
        expected, actual = (
            side.decoded().astype(np.float64).reshape(-1, width) for side in chunk.sides
        )
        kept = (expected != actual) | ~np.isin(expected, _PADDING)
        if self._mask:
            kept &= np.broadcast_to(self._mask.aligned, self._mask.rows)[chunk.box.slices].reshape(
                -1, width
            )
        finite = np.isfinite(expected) & np.isfinite(actual)
        same = (expected == actual) | (
            np.isnan(expected) & np.isnan(actual) & chunk.bounds.equal_nan
        )
        self.nonfinite += int((kept & ~finite & ~same).sum())
        kept &= finite
        with np.errstate(all="ignore"):
            difference = np.where(kept, actual - expected, 0.0)
            kl = np.expm1(difference) - difference
            ratio = np.exp(difference[kept]).sum()
        self._sums += kept.sum(), difference.sum(), np.abs(difference).sum(), ratio, kl.sum()
        self._low = difference[kept].min(initial=self._low)
        self._high = difference[kept].max(initial=self._high)
        by_sequence = kl.sum(axis=1) / np.maximum(kept.sum(axis=1), 1)
        self._worst_sequence = by_sequence.max(initial=self._worst_sequence)

    def merge(self, later: Self) -> None:
        self._sums += later._sums
        self._low, self._high = min(self._low, later._low), max(self._high, later._high)
        self._worst_sequence = max(self._worst_sequence, later._worst_sequence)
        self.nonfinite += later.nonfinite

    @property
    def figures(self) -> LogProbs:
        tokens = int(self._sums[0])
        _, difference, size, ratio, kl = (self._sums / max(tokens, 1)).tolist()
        ends = np.array([self._low, self._high] if tokens else [0.0, 0.0])
        with np.errstate(over="ignore"):
            ratio_min, ratio_max = np.exp(ends).tolist()
        return LogProbs(
            tokens=tokens,
            mean_diff=difference,
            mean_abs=size,
            max_abs=float(np.abs(ends).max()),
            ratio_mean=ratio if tokens else 1.0,
            ratio_min=ratio_min,
            ratio_max=ratio_max,
            kl=kl,
            kl_worst_sequence=float(self._worst_sequence),
        )

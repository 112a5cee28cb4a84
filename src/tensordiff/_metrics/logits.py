"""Two tensors of logits as distributions over their last axis."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from .._core.dtypes import Array
from .._core.results import Prediction, Token
from .._core.tensor import CHUNK, Tensor, unravel
from .tally import Bounds
from .twin import mismatches

LARGEST_VOCABULARY = 1 << 22


class Agreement(NamedTuple):
    """Sums over positions."""

    positions: int = 0
    same_top1: int = 0
    shared_top_k: int = 0
    kl_sum: float = 0.0
    kl_max: float = 0.0
    worst: int = 0
    nonfinite: int = 0  # NaN or infinities that the other side does not match

    def merge(self, later: Agreement) -> Agreement:
        # NaN is worse than any number.
        keep = self.positions and (math.isnan(self.kl_max) or self.kl_max > later.kl_max)
        worse = self if keep or not later.positions else later
        return Agreement(
            self.positions + later.positions,
            self.same_top1 + later.same_top1,
            self.shared_top_k + later.shared_top_k,
            self.kl_sum + later.kl_sum,
            worse.kl_max,
            worse.worst,
            self.nonfinite + later.nonfinite,
        )


def _rows(tensor: Tensor, start: int, stop: int) -> Array:
    width = tensor.shape[-1]
    return tensor._values(start * width, stop * width).astype(np.float64).reshape(-1, width)


def _log_softmax(rows: Array) -> Array:
    shifted = rows - rows.max(axis=1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return shifted


def _kl(expected: Array, actual: Array) -> Array:
    log_p, log_q = _log_softmax(expected), _log_softmax(actual)
    p = np.exp(log_p)
    kl = np.maximum(np.where(p == 0, 0.0, p * (log_p - log_q)).sum(axis=1), 0.0)
    for row in np.flatnonzero(np.isnan(kl)):
        if np.array_equal(expected[row], actual[row], equal_nan=True):
            kl[row] = 0.0
    return kl


def _top(rows: Array, k: int) -> Array:
    """A mask of each row's k largest; of ties, the lower ids."""
    rows = np.where(np.isnan(rows), np.inf, rows)
    kth = np.partition(rows, -k, axis=1)[:, [-k]]
    chosen = rows >= kth
    for row in np.flatnonzero(chosen.sum(axis=1) > k):
        ties = np.flatnonzero(rows[row] == kth[row])
        chosen[row, ties[k - int(chosen[row].sum()) :]] = False
    return chosen


def agreement(
    expected: Tensor,
    actual: Tensor,
    start: int,
    stop: int,
    k: int,
    kept: Array | None,
    equal_nan: bool,
) -> Agreement:
    """Of positions `start` to `stop`. `kept` says which of those count."""
    total, step = Agreement(), max(1, CHUNK // expected.shape[-1])
    for first in range(start, stop, step):
        last = min(first + step, stop)
        places = np.arange(first, last)
        with np.errstate(all="ignore"):
            e, a = _rows(expected, first, last), _rows(actual, first, last)
            if kept is not None:
                places, e, a = (array[kept[places - start]] for array in (places, e, a))
            if not len(places):
                continue
            kl = _kl(e, a)
        worst = len(kl) - 1 - int(kl[::-1].argmax())
        same_top1 = int((e.argmax(axis=1) == a.argmax(axis=1)).sum())
        shared = int((_top(e, k) & _top(a, k)).sum())
        figures = float(kl.sum()), float(kl[worst]), int(places[worst])
        odd = ~(np.isfinite(e) & np.isfinite(a))
        unmatched = int(mismatches(e[odd], a[odd], Bounds(0.0, 0.0, equal_nan)).sum())
        total = total.merge(Agreement(len(places), same_top1, shared, *figures, unmatched))
    return total


def prediction(expected: Tensor, actual: Tensor, position: int, k: int) -> Prediction:
    with np.errstate(all="ignore"):
        e, a = (_rows(tensor, position, position + 1) for tensor in (expected, actual))
        tokens = [_tokens(rows, sign, k) for sign in (1, -1) for rows in (e, a)]
        return Prediction(unravel(position, expected.shape[:-1]), float(_kl(e, a)[0]), *tokens)


def _tokens(rows: Array, sign: int, k: int) -> tuple[Token, ...]:
    ids = np.flatnonzero(_top(sign * rows, k)[0])
    ids = ids[np.argsort(-sign * rows[0, ids], kind="stable")]
    probabilities = np.exp(_log_softmax(rows)[0, ids])
    return tuple(map(Token, ids.tolist(), probabilities.tolist()))

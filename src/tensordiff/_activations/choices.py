"""Whether two runs' choices, such as of experts, differ by near ties in their scores alone."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import Tensor

Both = tuple[Tensor, Tensor]

_MOST_CHOSEN = 64  # for each token
_MOST_CHOSEN_UNSEEN = 16  # where only the scores are recorded
_MOST_HELD = 1 << 22  # elements of a side in memory
_CHECKED = 32  # further tokens, by which scores are known for those that the choices follow


class Rows(NamedTuple):
    """Some rows of both sides, in memory."""

    expected: Array
    actual: Array

    @classmethod
    def of(cls, both: Both, width: int, numbers: Array | None = None) -> Rows:
        def read(tensor: Tensor) -> Array:
            if numbers is None:
                return tensor.values(0, tensor.size).reshape(-1, width)
            return np.stack([tensor.values(n * width, (n + 1) * width) for n in numbers.tolist()])

        kind = np.float64 if both[0].element_type.inexact else np.int64
        return cls(*(read(tensor).astype(kind) for tensor in both))

    def only(self, rows: Array) -> Rows:
        return Rows(self.expected[rows], self.actual[rows])

    def negated(self) -> Rows:
        return Rows(-self.expected, -self.actual)


def could_be_choices(expected: Tensor, actual: Tensor) -> bool:
    are_whole = expected.element_type.kind == actual.element_type.kind in ("int", "bool")
    return are_whole and bool(expected.shape) and 0 < expected.size <= _MOST_HELD


def count_of_rows(tensor: Tensor) -> int:
    return math.prod(tensor.shape[:-1])


def chosen_for_each_token(choices: Tensor, scores: Tensor) -> int | None:
    """None if these cannot be the scores of those choices."""
    if scores.element_type.kind != "float" or not scores.shape or not scores.size:
        return None
    if choices.dtype == "bool":
        return None
    if choices.shape == scores.shape:  # all of them, in their order
        return scores.shape[-1] if scores.shape[-1] > 1 else None
    if choices.size == count_of_rows(scores):
        return 1 if scores.shape[-1] > 1 else None
    is_top_k = count_of_rows(choices) == count_of_rows(scores) and len(choices.shape) > 1
    fits = is_top_k and choices.shape[-1] < min(scores.shape[-1], _MOST_CHOSEN + 1)
    return choices.shape[-1] if fits else None


def are_near_ties(
    choices: Rows, differ: Array, scores: Both, eps: float, limit: float
) -> bool | None:
    """Whether actual chose the best scores too, but for their noise.

    The noise is what the two sides' scores differ by, up to `limit` times the largest score.
    None if expected did not simply choose the highest or the lowest, so that they show nothing.
    """
    width, total = scores[0].shape[-1], len(differ)
    if choices.expected.min() < 0 or choices.expected.max() >= width:
        return None
    others = np.linspace(0, total - 1, min(total, _CHECKED)).astype(np.int64)
    tokens = np.union1d(np.flatnonzero(differ), others)
    batches = np.array_split(tokens, -(-len(tokens) * width // _MOST_HELD))
    followed, near = np.ones(2, bool), np.ones(2, bool)
    for batch in filter(len, batches):
        rows = Rows.of(scores, width, batch)
        for way, signed in enumerate((rows, rows.negated())):
            followed[way] &= _are_best(choices.expected[batch], signed.expected, eps)
            near[way] &= _are_near(choices.only(batch), signed, eps, limit)[differ[batch]].all()
        if not followed.any():
            return None
    return bool((followed & near).any())


def _largest(scores: Array) -> Array:
    size: Array = np.abs(scores).max(axis=1, keepdims=True, where=np.isfinite(scores), initial=0)
    return size


def _are_best(chosen: Array, scores: Array, eps: float) -> bool:
    count = chosen.shape[1]
    with np.errstate(all="ignore"):
        best = np.sort(np.partition(scores, -count)[:, -count:])
        distances = np.abs(np.sort(np.take_along_axis(scores, chosen, axis=1)) - best)
        return bool((distances <= 2 * eps * _largest(scores)).all())


def _are_near(choices: Rows, scores: Rows, eps: float, limit: float) -> Array:
    """For each token: actual chose the best by its own scores, and they are near expected's."""
    last = scores.expected.shape[1] - 1
    exist = ((choices.actual >= 0) & (choices.actual <= last)).all(axis=1)
    are_distinct = np.diff(np.sort(choices.actual)).all(axis=1)

    def gaps(values: Array) -> Array:
        """How much better expected's choices are by these scores than actual's."""
        chosen = [np.take_along_axis(values, each.clip(0, last), axis=1) for each in choices]
        found: Array = np.subtract(*(chosen if is_best_first else map(np.sort, chosen)))
        return found

    with np.errstate(all="ignore"):
        size = _largest(scores.expected)
        in_order = np.take_along_axis(scores.expected, choices.expected, axis=1)
        is_best_first = not (np.diff(in_order) > 2 * eps * size).any()
        noise = np.fmax.reduce(np.abs(scores.actual - scores.expected), axis=1, keepdims=True)
        allowed = 2 * np.minimum(noise, limit * size) + 2 * eps * size
        # A softmax or a sigmoid between the scores and the choice rounds too, but drops an offset.
        spread = _largest(scores.expected - np.median(scores.expected, axis=1, keepdims=True))
        rounding = 4 * eps * np.maximum(spread, np.minimum(size, 1))
        are_near = (np.abs(gaps(scores.expected)) <= allowed).all(axis=1)
        are_its_best = gaps(scores.actual).sum(axis=1) <= rounding[:, 0]
    found: Array = are_near & are_its_best & exist & are_distinct
    return found


def tokens_that_flipped(scores: Both, off: Array) -> Array | None:
    """Where no choices are recorded: the tokens whose best scores are others in the two runs.

    It is sought for each number of choices. None unless for some number, all the tokens that are
    `off` have flipped or tied, and most that have flipped are off.
    """
    width = scores[0].shape[-1]
    if scores[0].size > _MOST_HELD:
        return None
    rows = Rows.of(scores, width)
    order = np.argsort(-rows.expected, kind="stable")
    ranked = np.take_along_axis(rows.actual, order, axis=1)
    # Column k - 1 sets the worst of expected's k best against the best of the rest.
    worst_within = np.minimum.accumulate(ranked, axis=1)[:, :-1]
    best_beyond = np.maximum.accumulate(ranked[:, ::-1], axis=1)[:, ::-1][:, 1:]
    for column in range(min(width // 2, _MOST_CHOSEN_UNSEEN)):
        flipped = best_beyond[:, column] > worst_within[:, column]
        tied = best_beyond[:, column] == worst_within[:, column]
        if (flipped | tied)[off].all() and (flipped & ~off).sum() <= off.sum() // 2:
            found: Array = flipped | off
            return found
    return None

"""A near tie in a top-k choice may fall either way. That token then takes another path."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from tensordiff._base.phrases import counted
from tensordiff._model.pair import Pair
from tensordiff._outcome.notices import Caution, Discrepancy
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import Tensor

_MOST_CHOSEN, _MOST_EXPERTS, _MOST_SCORES = 64, 2048, 1 << 25


def could_be_choices(expected: Tensor, actual: Tensor) -> bool:
    are_whole = expected.element_type.kind == actual.element_type.kind == "int"
    return are_whole and len(expected.shape) >= 2 and 0 < expected.shape[-1] <= _MOST_CHOSEN


def _matrix(tensor: Tensor) -> Array:
    return tensor.values(0, tensor.size).reshape(-1, tensor.shape[-1])


def _could_be_scores(scores: Tensor, choices: Tensor) -> bool:
    if scores.element_type.kind != "float" or not scores.shape or scores.size > _MOST_SCORES:
        return False
    same_rows = math.prod(scores.shape[:-1]) == math.prod(choices.shape[:-1])
    return same_rows and choices.shape[-1] < scores.shape[-1] <= _MOST_EXPERTS


def _are_near_ties(
    ours: Array, theirs: Array, scores: Array, others: Array, eps: float, limit: float
) -> bool:
    """Whether `ours` are the top of `scores`, and `theirs` are too but for the scores' noise."""
    both = np.stack([ours, theirs])
    if both.min() < 0 or both.max() >= scores.shape[1] or not np.diff(np.sort(both)).all():
        return False
    with np.errstate(all="ignore"):
        size = np.abs(scores).max(axis=1, keepdims=True, where=np.isfinite(scores), initial=0)
        noise = np.minimum(
            np.fmax.reduce(np.abs(others - scores), axis=1, keepdims=True), limit * size
        )
        best = -np.sort(-scores)[:, : ours.shape[1]]
        chosen, others_chosen = (np.take_along_axis(scores, each, axis=1) for each in both)
        slack = 2 * noise + 2 * eps * size
        is_top = np.abs(-np.sort(-chosen) - best) <= 2 * eps * size
        return bool(is_top.all() and (np.abs(chosen - others_chosen) <= slack).all())


class Routing:
    def __init__(self) -> None:
        self._rerouted: dict[int | None, Array] = {}  # by step: a flag for each token
        self._routers: set[str] = set()  # the modules in which the choices differ
        self._takers: set[str] = set()  # those that were given such choices
        self._first: str | None = None
        self.is_overwritten = False  # in a replay the other run's choices go on, and none differ

    def left_out(self, pair: Pair) -> Array | None:
        """The tokens that have no say in it. With none left, all have."""
        call = pair.call if self._rerouted else None
        flags = self._rerouted.get(call and call.step)
        is_gradient = call is not None and call.is_gradient
        return None if flags is None or flags.all() or is_gradient else flags

    def explains(
        self, pair: Pair, nearby: Iterable[tuple[Tensor, Tensor]], eps: float, limit: float
    ) -> bool:
        """Whether the pair's integers differ by near ties alone, in the scores of a nearby pair."""
        assert pair.tensors
        call, expected = pair.call, pair.tensors[0]
        for scores in (both for both in nearby if _could_be_scores(both[0], expected)):
            ours, theirs = (_matrix(tensor).astype(np.int64) for tensor in pair.tensors)
            flags = self.left_out(pair)
            flags = (
                flags
                if flags is not None and len(flags) == len(ours)
                else np.zeros(len(ours), bool)
            )
            differ = (ours != theirs).any(axis=1) & ~flags
            first, second = (_matrix(tensor)[differ].astype(np.float64) for tensor in scores)
            if not differ.any() or _are_near_ties(
                ours[differ], theirs[differ], first, second, eps, limit
            ):
                if self.is_overwritten:
                    return True
                self._rerouted[call and call.step] = flags | (np.sort(ours) != np.sort(theirs)).any(
                    axis=1
                )
                self._first = self._first or pair.key
                if call and call.module:
                    self._routers.add(call.name.rpartition(".")[0])
                    self._takers.update([call.name] if call.role == "input" else [])
                return True
        return False

    def has_shuffled(self, pair: Pair) -> bool:
        """Whether it lies among the experts, whose rows follow the routing and not the tokens."""
        call = pair.call if self._routers else None
        if call is None or call.is_gradient or any(item.error for item in pair.items):
            return False
        parts = call.name.split(".")
        callers = {".".join(parts[:length]) for length in range(1, len(parts))}
        if callers & self._takers:
            return True
        if not callers & self._routers or not any(isinstance(i.leaf, Tensor) for i in pair.items):
            return False
        return "experts" in parts[:-1]

    def cautions(self) -> list[Caution]:
        if self._first is None:
            return []
        flags = np.concatenate(list(self._rerouted.values()))
        count = int(flags.sum())
        if not count:
            return [Caution(f"near ties reorder the chosen experts at {self._first}")]
        text = (
            f"near ties rerouted {count:,} of {counted(len(flags), 'token')},"
            f" first at {self._first}; they are left out downstream"
        )
        if 2 * count <= len(flags):
            return [Caution(text)]
        return [Discrepancy(f"{text}; a replay judges all", label="most tokens rerouted")]

"""A near tie in a top-k choice may fall either way. That token then takes another path."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tensordiff._base.phrases import counted
from tensordiff._conventions.modules import EXPERTS
from tensordiff._model.pair import Pair
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import Tensor

_MOST_CHOSEN = 64  # experts for each token
_MOST_EXPERTS = 2048
_MOST_SCORES = 1 << 25  # elements; they are held in memory


def could_be_choices(expected: Tensor, actual: Tensor) -> bool:
    are_whole = expected.element_type.kind == actual.element_type.kind == "int"
    return are_whole and len(expected.shape) >= 2 and 0 < expected.shape[-1] <= _MOST_CHOSEN


def _could_be_scores(scores: Tensor, choices: Tensor) -> bool:
    if scores.element_type.kind != "float" or not scores.shape or scores.size > _MOST_SCORES:
        return False
    same_rows = math.prod(scores.shape[:-1]) == math.prod(choices.shape[:-1])
    return same_rows and choices.shape[-1] < scores.shape[-1] <= _MOST_EXPERTS


class _Rows(NamedTuple):
    """A pair of values in memory, with a row for each token."""

    expected: Array
    actual: Array

    @classmethod
    def of(cls, tensors: tuple[Tensor, Tensor], dtype: type) -> _Rows:
        return cls(*(t.values(0, t.size).reshape(-1, t.shape[-1]).astype(dtype) for t in tensors))

    def only(self, tokens: Array) -> _Rows:
        return _Rows(self.expected[tokens], self.actual[tokens])


def _are_near_ties(choices: _Rows, scores: _Rows, eps: float, limit: float) -> bool:
    """Whether expected chose its top scores, and actual did too but for the scores' noise.

    The noise is what the two sides' scores differ by, up to `limit` times the largest score.
    """
    both, experts = np.stack(choices), scores.expected.shape[1]
    if both.min() < 0 or both.max() >= experts or not np.diff(np.sort(both)).all():
        return False
    with np.errstate(all="ignore"):
        is_finite = np.isfinite(scores.expected)
        size = np.abs(scores.expected).max(axis=1, keepdims=True, where=is_finite, initial=0)
        noise = np.fmax.reduce(np.abs(scores.actual - scores.expected), axis=1, keepdims=True)
        rounding = 2 * eps * size
        best = -np.sort(-scores.expected)[:, : both.shape[2]]
        of_expected, of_actual = (
            np.take_along_axis(scores.expected, each, axis=1) for each in both
        )
        is_top = np.abs(-np.sort(-of_expected) - best) <= rounding
        is_near = np.abs(of_expected - of_actual) <= 2 * np.minimum(noise, limit * size) + rounding
        return bool(is_top.all() and is_near.all())


class Routing:
    """Keeps track of the tokens that near ties have sent to other experts."""

    def __init__(self, errors_travel: bool) -> None:
        """In a replay both sides go on with the same choices, so no token is rerouted."""
        self._errors_travel = errors_travel
        self._rerouted: dict[int | None, Array] = {}  # by step: a flag for each token
        self._mixtures: set[str] = set()  # the modules within which the choices differ
        self._takers: set[str] = set()  # those that were given such choices
        self._first: str | None = None

    def rerouted(self, pair: Pair) -> Array | None:
        """The tokens that have no say in this value. With none left, all have."""
        call = pair.call if self._rerouted else None
        flags = self._rerouted.get(call and call.step)
        is_gradient = call is not None and call.is_gradient
        return None if flags is None or flags.all() or is_gradient else flags

    def explains(
        self, pair: Pair, nearby: Iterable[tuple[Tensor, Tensor]], eps: float, limit: float
    ) -> bool:
        """Whether the pair's integers differ by near ties alone, in the scores of a nearby pair."""
        assert pair.tensors
        candidates = [both for both in nearby if _could_be_scores(both[0], pair.tensors[0])]
        if not candidates:
            return False
        choices, earlier = _Rows.of(pair.tensors, np.int64), self.rerouted(pair)
        if earlier is None or len(earlier) != len(choices.expected):
            earlier = np.zeros(len(choices.expected), bool)
        differ = (choices.expected != choices.actual).any(axis=1) & ~earlier
        is_explained = not differ.any() or any(
            _are_near_ties(
                choices.only(differ), _Rows.of(both, np.float64).only(differ), eps, limit
            )
            for both in candidates
        )
        if is_explained and self._errors_travel:
            other_experts = (np.sort(choices.expected) != np.sort(choices.actual)).any(axis=1)
            self._note_rerouted(pair, earlier | other_experts)
        return is_explained

    def _note_rerouted(self, pair: Pair, tokens: Array) -> None:
        call = pair.call
        self._rerouted[call and call.step] = tokens
        self._first = self._first or pair.key
        if call and call.module:
            self._mixtures.add(call.parent)
            if call.role == "input":
                self._takers.add(call.name)

    def has_shuffled(self, pair: Pair) -> bool:
        """Whether it lies among the experts, whose rows follow the routing and not the tokens."""
        call = pair.call if self._mixtures else None
        if call is None or call.is_gradient or any(item.error for item in pair.items):
            return False
        parts = call.name.split(".")
        around = {".".join(parts[:length]) for length in range(1, len(parts))}
        if around & self._takers:
            return True
        holds_a_tensor = any(isinstance(item.leaf, Tensor) for item in pair.items)
        return bool(around & self._mixtures) and holds_a_tensor and EXPERTS in parts[:-1]

    def notices(self) -> list[Notice]:
        if self._first is None:
            return []
        flags = np.concatenate(list(self._rerouted.values()))
        count = int(flags.sum())
        if not count:
            return [Notice(Code.NOTE, f"near ties reorder the chosen experts at {self._first}")]
        text = (
            f"near ties rerouted {count:,} of {counted(len(flags), 'token')},"
            f" first at {self._first}; they are left out downstream"
        )
        if 2 * count <= len(flags):
            return [Notice(Code.NOTE, text)]
        text += "; a replay judges all"
        return [Notice(Code.MOSTLY_REROUTED, text, label="most tokens rerouted")]

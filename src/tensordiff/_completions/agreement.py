"""How far the candidates of two sides agree, up to the position at which their texts part."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tensordiff._model.results import Finding
from tensordiff._tensor.dtypes import Array

from .candidates import Choice

_LEAST_REST = 1e-7  # probability of all unlisted tokens; below it, there is only rounding

_FEWEST_GAPS = 3  # between candidates, to tell a temperature from chance
_ENOUGH_GAPS = 16  # with fewer, chance fits a slope too often
_LEAST_TEMPERATURE = 0.005  # as a distance from 1
_UNEXPLAINED = 0.3  # share of a temperature's effect that may be left as noise
_UNEXPLAINED_IN_FEW = 0.01

# bfloat16 logits of size 1 or more are multiples of this, and so are the gaps between them.
_BFLOAT16_STEP = 2.0**-7
_OFF_THE_GRID = 1e-3  # in such steps: the rounding of a float32 softmax
_FEWEST_DISTINCT = 12


class _Row(NamedTuple):
    """One position. The first `shared` candidates are in both lists, the likeliest first."""

    position: int
    expected: Array
    actual: Array
    shared: int

    @property
    def differences(self) -> Array:
        is_same = (self.expected == self.actual) | (np.isnan(self.expected) & np.isnan(self.actual))
        gaps = np.nan_to_num(np.abs(self.actual - self.expected), nan=np.inf, posinf=np.inf)
        return np.where(is_same, 0.0, gaps)

    @property
    def kl(self) -> float:
        """With terms that are each at least 0, so that rounding cannot cancel a difference."""
        p, q = (np.exp(side) for side in (self.expected, self.actual))
        p, q = (np.append(side, max(1 - side.sum(), _LEAST_REST)) for side in (p, q))
        terms = np.where(p > 0, p * np.log(p / q), 0.0) - p + q
        total = terms.sum() if self.differences.any() else 0.0
        return math.inf if math.isnan(total) else float(total)


def _row(position: int, expected: Choice, actual: Choice) -> _Row | None:
    """A candidate that one list lacks is at least as far off as the end of that list."""
    first, second = expected.logprobs, actual.logprobs
    both = sorted(((first[name], second[name]) for name in first if name in second), reverse=True)
    bounded = [(value, actual.ceiling) for value in _above_the_list(expected, actual)]
    bounded += [(expected.ceiling, value) for value in _above_the_list(actual, expected)]
    if not (both or bounded):
        return None
    values = np.array([*both, *bounded])
    return _Row(position, values[:, 0], values[:, 1], len(both))


def _above_the_list(own: Choice, other: Choice) -> Iterator[float]:
    lone = (value for name, value in own.logprobs.items() if name not in other.logprobs)
    return (value for value in lone if not value <= other.ceiling)


class Agreement:
    """Its figures may be NaN or infinite, so it is used under `np.errstate`."""

    def __init__(self, expected: Sequence[Choice], actual: Sequence[Choice]) -> None:
        self.expected, self.actual = expected, actual
        both = list(zip(expected, actual, strict=False))
        self.parts_at = next((n for n, (e, a) in enumerate(both) if e.chosen != a.chosen), None)
        # Where they part, both still answer the same text.
        self.positions = len(both) if self.parts_at is None else self.parts_at + 1
        self._judged = both[: self.positions]
        self.rows = list(filter(None, (_row(n, *each) for n, each in enumerate(self._judged))))
        differences = [row.differences for row in self.rows]
        self._largest = np.array([each.max() for each in differences] or [0.0])  # by row
        self.median = float(np.median([each.mean() for each in differences] or [0.0]))
        self.worst = float(self._largest.max())

    @property
    def parting_tokens(self) -> tuple[str, str]:
        """Two tokens may have one text, as special ones do; then their ids tell them apart."""
        expected, actual = self._judged[-1]
        if expected.text != actual.text:
            return expected.text, actual.text
        return f"{expected.text}#{expected.chosen}", f"{actual.text}#{actual.chosen}"

    @property
    def worst_position(self) -> int:
        return self.rows[int(self._largest.argmax())].position if self.rows else 0

    @property
    def has_new_nan(self) -> bool:
        return any((np.isnan(row.expected) != np.isnan(row.actual)).any() for row in self.rows)

    @property
    def has_a_later_nan(self) -> bool:
        """It is no result of other tokens, though nothing is there to hold it against."""
        later = (*self.expected[self.positions :], *self.actual[self.positions :])
        return any(math.isnan(value) for each in later for value in each.logprobs.values())

    @cached_property
    def kl_max(self) -> float:
        return max((row.kl for row in self.rows), default=0.0)

    @cached_property
    def top1(self) -> float:
        def bests(choice: Choice) -> set[object]:
            return {name for name, value in choice.logprobs.items() if value >= choice.best}

        agree = [bool(bests(e) & bests(a)) for e, a in self._judged if e.logprobs and a.logprobs]
        return sum(agree) / len(agree) if agree else 1.0

    def tables(self) -> tuple[Array, Array]:
        """For the statistics: the values that were held against each other, in one run."""
        sides = ([row.expected for row in self.rows], [row.actual for row in self.rows])
        expected, actual = (np.concatenate([np.empty(0), *side]) for side in sides)
        return expected, actual

    def _gaps_to_the_best(self) -> Iterator[Array]:
        for row in self.rows:
            values = np.stack([row.expected, row.actual])[:, : row.shared]
            gaps = values[:, :1] - values[:, 1:]
            yield gaps[:, np.isfinite(gaps).all(axis=0)]

    @cached_property
    def _gaps(self) -> Array:
        """Two rows, of expected and of actual. They are those of the logits too."""
        return np.concatenate([np.empty((2, 0)), *self._gaps_to_the_best()], axis=1)

    @cached_property
    def temperature(self) -> Finding | None:
        expected, actual = self._gaps
        if len(expected) < _FEWEST_GAPS or not expected.any():
            return None
        slope = float(expected @ actual / (expected @ expected))
        left = float(np.linalg.norm(actual - slope * expected) / np.linalg.norm(expected))
        share = _UNEXPLAINED if len(expected) >= _ENOUGH_GAPS else _UNEXPLAINED_IN_FEW
        if not (slope > 0 and abs(slope - 1) >= max(_LEAST_TEMPERATURE, left / share)):
            return None
        text = f"a different temperature: actual's is {1 / slope:.3g} times expected's"
        return Finding("temperature", text)

    @property
    def shows_bfloat16(self) -> bool:
        """Whether a side's logits were in bfloat16. Numbers that are simply round show nothing."""

        def on_the_grid(values: Array) -> bool:
            steps = values[np.isfinite(values)] / _BFLOAT16_STEP
            return bool((np.abs(steps - np.round(steps)) < _OFF_THE_GRID).all())

        return any(
            len(np.unique(np.round(gaps / _BFLOAT16_STEP))) >= _FEWEST_DISTINCT
            and on_the_grid(gaps)
            and not on_the_grid(np.array([choice.best for choice in side]))
            for gaps, side in zip(self._gaps, (self.expected, self.actual), strict=True)
        )

"""Pairs two series by step, and holds each gap to a limit. docs/curves.md states the rule."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np

from tensordiff._model.partings import Curve
from tensordiff._options.options import Policy
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.logged import Series

# Relative. Training amplifies float32's rounding; benchmarks/curves.py measures how far.
NOISE = 1e-4
_FLOOR = 0.1  # share of a curve's usual size; a point near 0 is as noisy as one of this size
_WIDE_NEAR_ZERO = 0.1  # of a value itself; the floor does not excuse a run of such gaps
_ROUNDING_OF_FLOAT32 = 2.0**-23  # of the usual size; a difference of such values is no finer
_FEWEST_NEAR_ZERO = 3  # steps in a row; at fewer, a curve only crosses 0
_COARSE = 0.01  # a rounding over this share of the usual size could hide a fault
_FEWEST_ROUNDED = 3  # distinct values; a constant such as 0.001 is a setting, and is exact
_LEAN_BY_CHANCE = 3.0  # roundings, added in squares: five standard deviations
_IN_BINARY = 1 + 1e-6  # a gap of exactly one decimal digit is a little more than that

_DRAWN_POINTS = 600


class Shared(NamedTuple):
    """Places in each series of the steps that both have, and the steps that only one has."""

    in_expected: Array
    in_actual: Array
    only_expected: Array
    only_actual: Array


def shared_steps(expected: Series, actual: Series) -> Shared:
    """A step that was logged again pairs by its turn, or else with the other side's last."""
    turns = np.union1d(_with_turns(expected.steps), _with_turns(actual.steps))
    turns = turns[np.isin(turns.real, expected.steps) & np.isin(turns.real, actual.steps)]
    in_expected, in_actual = (
        np.searchsorted(_with_turns(side.steps), turns, "right") - 1 for side in (expected, actual)
    )
    lone = np.delete(expected.steps, in_expected), np.delete(actual.steps, in_actual)
    return Shared(in_expected, in_actual, *lone)


def _with_turns(steps: Array) -> Array:
    """Complex numbers sort by their real part first."""
    return steps + 1j * (np.arange(len(steps)) - np.searchsorted(steps, steps))


def _rounding(series: Series, places: Array, are_counts: bool) -> Array:
    if len(np.unique(series.printed)) < _FEWEST_ROUNDED:
        return np.zeros(len(places))
    rounding: Array = series.rounding_at(places) * _IN_BINARY
    # A count that shows its units is exact; `1.235e+09` is not.
    return np.where(rounding < 1, 0.0, rounding) if are_counts else rounding


class Gaps:
    """Its figures may be NaN or infinite, so it is used under `np.errstate`."""

    def __init__(self, expected: Series, actual: Series, shared: Shared, policy: Policy) -> None:
        self.steps, self.unit = expected.steps[shared.in_expected], expected.unit
        self.expected = expected.printed[shared.in_expected]
        self.actual = actual.printed[shared.in_actual]
        both = np.concatenate([self.expected, self.actual])
        self._are_counts = bool((both == np.round(both)).all())  # as of tokens
        self.roundings = (
            _rounding(expected, shared.in_expected, self._are_counts),
            _rounding(actual, shared.in_actual, self._are_counts),
        )
        self._policy = policy
        self.has_own_limits = policy.rtol is not None or policy.atol is not None
        sizes = np.abs(self.expected[np.isfinite(self.expected)])
        self._usual = float(np.median(sizes)) if len(sizes) else 0.0
        self._sizes = np.fmax(np.abs(self.expected), _FLOOR * self._usual)
        is_same = self.expected == self.actual
        if policy.equal_nan:
            is_same |= np.isnan(self.expected) & np.isnan(self.actual)
        self.signed = np.where(is_same, 0.0, self.actual - self.expected)
        self.relative = np.nan_to_num(
            np.where(is_same, 0.0, np.abs(self.signed) / self._sizes), nan=np.inf, posinf=np.inf
        )

    @cached_property
    def noise(self) -> Array:
        """What each gap may be, beside the rounding of the printed digits."""
        policy = self._policy
        if self.has_own_limits:
            return (policy.atol or 0.0) + (policy.rtol or 0.0) * np.abs(self.expected)
        if self._are_counts:
            return np.full(len(self.steps), float(policy.int_atol))
        return NOISE * self._sizes

    @cached_property
    def is_apart(self) -> Array:
        gaps, rounding = np.abs(self.signed), self.roundings[0] + self.roundings[1]
        if self._policy.rtol == self._policy.atol == 0 or self._leans(rounding):
            rounding = np.zeros_like(rounding)
        is_within = np.isfinite(gaps) & (gaps <= self.noise + rounding)
        return ~(is_within | (gaps == 0))

    def _leans(self, rounding: Array) -> bool:
        """Whether gaps that the digits would explain go one way, as rounding does not."""
        small = np.flatnonzero(np.abs(self.signed) <= self.noise + rounding)
        small = small[np.unique(self.expected[small], return_index=True)[1]]
        by_chance = _LEAN_BY_CHANCE * np.sqrt(np.square(rounding[small]).sum())
        return bool(abs(self.signed[small].sum()) > self.noise[small].sum() + by_chance)

    @cached_property
    def first(self) -> int | None:
        """The place of the first step at which they are apart."""
        return int(self.is_apart.argmax()) if self.is_apart.any() else None

    def step_at(self, place: int | None) -> float:
        assert place is not None
        return self.steps[place].item()

    @property
    def has_too_few_digits(self) -> bool:
        """Whether they pass only thanks to a rounding that could hide a fault."""
        rounding = (self.roundings[0] + self.roundings[1])[np.abs(self.signed) > self.noise]
        return bool(len(rounding)) and float(np.median(rounding)) > _COARSE * self._usual

    @property
    def nan_from(self) -> int | None:
        """The place from which both are NaN to the end, after they were numbers."""
        numbers = np.flatnonzero(~np.isnan(self.expected))
        ends_early = len(numbers) and numbers[-1] + 1 < len(self.steps)
        return int(numbers[-1]) + 1 if ends_early else None

    @property
    def apart_near_zero(self) -> int | None:
        """The place from which a curve that has fallen towards 0 passes only by the floor."""
        if self.has_own_limits or self.expected.min() < 0 < self.expected.max():
            return None
        excess = np.abs(self.signed) - self.roundings[0] - self.roundings[1]
        least = max(_ROUNDING_OF_FLOAT32 * self._usual, self._policy.int_atol)
        is_wide = excess > np.fmax(_WIDE_NEAR_ZERO * np.abs(self.expected), least)
        in_a_row = np.convolve(is_wide, np.ones(_FEWEST_NEAR_ZERO)) == _FEWEST_NEAR_ZERO
        return int(in_a_row.argmax()) - _FEWEST_NEAR_ZERO + 1 if in_a_row.any() else None

    def curve(self) -> Curve:
        first, count = self.first, len(self.steps)
        # Of each run of neighbours, the one with the widest gap is drawn.
        runs = np.array_split(np.arange(count), min(count, _DRAWN_POINTS))
        drawn = {int(run[self.relative[run].argmax()]) for run in runs} | {0, count - 1, first or 0}
        columns = (
            side[sorted(drawn)].tolist() for side in (self.steps, self.expected, self.actual)
        )
        return Curve(
            steps=count,
            steps_apart=int(self.is_apart.sum()),
            parts_at=None if first is None else self.step_at(first),
            largest_gap=float(self.relative.max()),
            _unit=self.unit,
            _points=tuple(zip(*columns, strict=True)),
        )

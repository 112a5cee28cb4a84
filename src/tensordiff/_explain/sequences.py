"""Causes that belong to sequences of tokens: a shift, and another temperature."""

from __future__ import annotations

import math
from typing import Self

import numpy as np

from tensordiff._base.phrases import counted
from tensordiff._kernel.rows import ANY_FILL
from tensordiff._model.results import Finding
from tensordiff._scan.chunk import Accumulator, Chunk
from tensordiff._scan.task import Task
from tensordiff._tensor import views

from . import values
from .suspect import Suspect

_SHIFTS = (1, -1, 2, -2, 3, -3)
_FEWEST_LEFT = 4


def shifted(suspect: Suspect) -> Finding | None:
    moments = suspect.tally and suspect.tally.moments
    if not (
        moments and suspect.is_far and 0.5 < moments.actual_rms / (moments.expected_rms or 1) < 2
    ):
        return None
    shape = suspect.expected.shape
    for axis in range(len(shape))[:-4:-1]:
        for shift in _SHIFTS:
            length = shape[axis] - abs(shift)
            if length >= max(_FEWEST_LEFT, 3 * abs(shift)):
                of_expected, of_actual = max(-shift, 0), max(shift, 0)
                expected = views.narrow(suspect.expected, axis, of_expected, of_expected + length)
                actual = views.narrow(suspect.actual, axis, of_actual, of_actual + length)
                if fit := suspect.fit(actual, expected):
                    way = f"{counted(abs(shift), 'position')} {'later' if shift > 0 else 'earlier'}"
                    return suspect.found(fit, "shifted", f"the same values, {way} on axis {axis}")
    return None


class _Slopes(Accumulator):
    """Fits each row of actual to that of expected, less their means. Banned tokens have no say."""

    in_order = whole_rows = True

    def __init__(self) -> None:
        self.low, self.high, self.unexplained = math.inf, -math.inf, 0.0

    def feed(self, chunk: Chunk) -> None:
        e, a = (
            side.decoded().astype(np.float64).reshape(-1, chunk.shape[-1]) for side in chunk.sides
        )
        with np.errstate(all="ignore"):
            kept = ~((e < ANY_FILL) & (a < ANY_FILL))
            e, a = (
                np.where(kept, x - x.mean(axis=1, keepdims=True, where=kept), 0) for x in (e, a)
            )
            live = e.any(axis=1) | a.any(axis=1)
            e, a = e[live], a[live]
            slopes = (e * a).sum(axis=1) / (e * e).sum(axis=1)
            left = np.linalg.norm(a - slopes[:, None] * e, axis=1) / np.linalg.norm(a, axis=1)
        self.low, self.high = slopes.min(initial=self.low), slopes.max(initial=self.high)
        self.unexplained = np.nan_to_num(left, nan=math.inf).max(initial=self.unexplained)

    def merge(self, later: Self) -> None:
        self.low, self.high = min(self.low, later.low), max(self.high, later.high)
        self.unexplained = max(self.unexplained, later.unexplained)


def temperature(suspect: Suspect) -> list[Finding] | None:
    moments, shape = suspect.tally and suspect.tally.moments, suspect.expected.shape
    if not (
        suspect.are_distributions
        and moments
        and moments.rel_l2 > 2 * suspect.eps
        and shape[-1] >= 4
    ):
        return None
    slopes = (
        Task((suspect.expected, suspect.actual), suspect.bounds, (_Slopes,))
        .measure()
        .needed(_Slopes)
    )
    slope = slopes.low / 2 + slopes.high / 2
    if not 0 < slope < math.inf:
        return None
    left = max(slopes.unexplained, (slopes.high - slopes.low) / slope)
    if not (left <= suspect.noise or left < 1e-3) or abs(math.log(slope)) < max(2 * left, 0.005):
        return None
    text = f"at another temperature: that of expected is {slope:.3g} times that of actual"
    scale = values.scaled(suspect)
    return [Finding("temperature", text), *([scale] if scale else [])]

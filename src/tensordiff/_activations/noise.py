"""The rule by which a trace tells rounding noise from a fault. docs/tracing.md states it."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tensordiff._model.results import Drift

from .rows import RowErrors

# Limits in units of the run's eps. Long float32 sums err by far more than one eps, so the
# unit of wide types is larger.
_LEAST, _LEAST_WITH_BASELINE, _GREATEST, _LEAST_GAIN, _LEAST_WORST = 5.0, 2.0, 16.0, 1.5, 24.0
_UNORDERED_GAIN = 4.0
_WIDE_EPS, _WIDE_UNIT = 2.0**-23, 24.0
# Factors over what was seen: in the entries that passed so far, or in the baseline.
_JUMP, _CREEP, _GAIN_JUMP, _WORST_JUMP, _OVER_BASELINE = 4.0, 1.5, 1.5, 12.0, 2.5
_WORST_ROW, _TAIL_STEP, _SPIKY_GAIN = 16.0, 3.5, 1.7
_NEVER_NOISE = 0.25  # for 8-bit floats, whose 16 eps would pass anything
_RUINED_ROW = 0.9  # a zeroed or unrelated row is at 1 or more
# Noise has some gain by chance. In a wrongly scaled tensor, gain is most of the error.
_GAIN_SHARE = 0.75
_RECENT = 6  # entries whose error the next one may inherit


def unit_of(eps: float) -> float:
    return eps * _WIDE_UNIT if eps <= _WIDE_EPS else eps


def excess(drift: Drift) -> float:
    """The largest of its figures, each as a share of its limit. Within noise, it is at most 1."""
    figures = (
        (drift.error, drift.limit),
        (drift.worst_row, drift.worst_row_limit),
        (abs(drift.gain - 1), drift.gain_limit),
        (drift.later_tokens, drift.later_tokens_limit or math.inf),
    )
    shares = (
        0.0 if figure == 0 else figure / limit if limit else math.inf for figure, limit in figures
    )
    return max(math.inf if math.isnan(share) else share for share in shares)


def drift_within(
    errors: RowErrors, limit: float, worst: float, gain: float, tail: float | None
) -> Drift:
    return Drift(
        error=errors.median,
        worst_row=errors.worst,
        gain=errors.gain,
        limit=limit,
        worst_row_limit=worst,
        gain_limit=max(gain, _GAIN_SHARE * errors.median),
        later_tokens=errors.tail.after,
        later_tokens_limit=tail if errors.tail.after else None,
    )


def _usual_worst(limit: float) -> float:
    """One row may be far worse than the median by chance, but not as bad as a ruined one."""
    return max(2 * limit, min(_WORST_ROW * limit, _RUINED_ROW))


class _Recent(NamedTuple):
    errors: RowErrors
    is_swamped: bool


class NoiseLevel:
    """Limits for each entry in turn, from the precision and from the entries that passed."""

    def __init__(self, threshold: float | None, ordered: bool) -> None:
        self._threshold, self._ordered = threshold, ordered
        self._largest = self._largest_gain = self._largest_worst = 0.0
        self._recent: deque[_Recent] = deque(maxlen=_RECENT)
        self._was_swamped = False

    def drift(self, errors: RowErrors, eps: float, baseline: RowErrors | None) -> Drift:
        if (fixed := self._threshold) is not None:
            return drift_within(errors, fixed, _usual_worst(fixed), fixed, tail=None)
        unit = min(unit_of(eps), _NEVER_NOISE / _UNORDERED_GAIN)
        tail = max(_TAIL_STEP * errors.tail.before, _LEAST * unit)
        if baseline:  # a good run shows how much noise this very entry has
            limit = max(_LEAST_WITH_BASELINE * unit, _OVER_BASELINE * baseline.median)
            worst = max(_usual_worst(limit), _OVER_BASELINE * baseline.worst)
            gain = _LEAST_GAIN * unit + abs(baseline.gain - 1)
            return drift_within(
                errors, limit, worst, gain, max(tail, _OVER_BASELINE * baseline.tail.after)
            )
        if not self._ordered:  # with nothing to learn from, allow what a deep model can gather
            limit = min(_GREATEST * unit, _NEVER_NOISE)
            return drift_within(errors, limit, _usual_worst(limit), _UNORDERED_GAIN * unit, tail)
        # Noise grows by degrees, so a jump over all that passed is a fault.
        limit = min(max(_LEAST * unit, _JUMP * self._largest), _GREATEST * unit)
        limit = min(max(limit, _CREEP * self._largest), _NEVER_NOISE)
        worst = _usual_worst(limit)
        if self._largest_worst:
            worst = min(
                worst, max(_LEAST_WORST * unit, _WORST_JUMP * self._largest_worst, 2 * limit)
            )
        gain = max(_LEAST_GAIN * unit, _GAIN_JUMP * self._largest_gain)
        if errors.is_spiky and self._recent:  # its gain is mostly the error of a few channels
            gain = max(gain, _SPIKY_GAIN * self._recent[-1].errors.median)
        if self._was_swamped:  # that error has a direction, which a layer may turn into gain
            gain = max(gain, *(recent.errors.median for recent in self._recent))
        for before, after in (recent.errors.tail for recent in self._recent):
            if 2 * after > _TAIL_STEP * before:  # the later tokens were already the noisier ones
                tail = max(tail, _JUMP * after)
        worst = self._with_inherited(errors, worst)
        return drift_within(errors, limit, worst, min(gain, _NEVER_NOISE), tail)

    def _with_inherited(self, errors: RowErrors, limit: float) -> float:
        """An activation or a norm may amplify the error that a token already had."""
        if errors.worst <= limit or errors.by_token is None:
            return limit
        limits = np.full(len(errors.by_token), limit)
        for earlier, _ in self._recent:
            if earlier.by_token is not None and len(earlier.by_token) == len(limits):
                limits = np.maximum(limits, _WORST_JUMP * earlier.by_token)
        return (
            float(limits[errors.by_token.argmax()]) if (errors.by_token <= limits).all() else limit
        )

    def swamped(self, drift: Drift, foreseen: float) -> Drift | None:
        """Wider limits, where the model itself is known to blow rounding up to `foreseen`."""
        if self._threshold is not None:
            return None
        if any(recent.is_swamped for recent in self._recent):
            foreseen = max(foreseen, *(_JUMP * recent.errors.median for recent in self._recent))
        wider = replace(
            drift,
            limit=max(drift.limit, foreseen),
            worst_row_limit=max(drift.worst_row_limit, _WORST_ROW * foreseen),
            gain_limit=max(drift.gain_limit, foreseen / 2),
            later_tokens_limit=None,
        )
        return wider if foreseen > drift.limit and excess(wider) <= 1 else None

    def accept(self, errors: RowErrors, is_swamped: bool = False) -> None:
        if errors.worst and all(errors[:3] != recent.errors[:3] for recent in self._recent):
            self._recent.append(_Recent(errors, is_swamped))
        self._was_swamped |= is_swamped
        if not is_swamped:
            self._largest = max(self._largest, errors.median)
            self._largest_gain = max(self._largest_gain, abs(errors.gain - 1))
            self._largest_worst = max(self._largest_worst, errors.worst)

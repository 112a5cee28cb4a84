"""The rule by which a trace tells rounding noise from a fault. docs/tracing.md states it.

Noise grows by degrees from layer to layer, and a fault makes the error jump. So each value is held
against the errors of those that passed before it. The constants were set on the sound runs of
benchmarks/planted_bugs.py, and that benchmark measures any change to them.
"""

from __future__ import annotations

import math
from collections import deque
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tensordiff._kernel.error_shape import SYSTEMATIC_SHARE
from tensordiff._model.results import Drift

from .rows import RowErrors

# In units of rounding; see `unit_of`.
_LEAST_MEDIAN = 5.0  # the limit before anything has passed
_LEAST_MEDIAN_WITH_BASELINE = 2.0
_GREATEST_MEDIAN = 16.0  # what a deep model gathers; past it, the error may only creep
_LEAST_GAIN = 1.5
_GAIN_IN_ANY_ORDER = 4.0
_LEAST_WORST_ROW = 24.0

# Factors over the largest such figure among the values that passed.
_MEDIAN_JUMP = 4.0
_MEDIAN_CREEP = 1.5
_GAIN_JUMP = 1.5
_WORST_ROW_JUMP = 12.0  # an activation or a norm can amplify one token's error this much

# Other factors.
_OVER_BASELINE = 2.5  # over the same figure of a sound run
_WORST_OVER_MEDIAN = 16.0  # the worst row's limit over the median's
_LATER_OVER_EARLIER = 3.5  # the later tokens' lower quartile over the earlier ones' upper quartile
_GAIN_OF_SPIKES = 1.7  # over the last median, where a few huge channels make the gain

# Relative errors.
NEVER_NOISE = 0.25  # for 8-bit floats, 16 eps would pass anything
_RUINED_ROW = 0.9  # a zeroed or unrelated row is at 1 or more

_RECENT = 6  # values whose error the next one may inherit: about one block of a transformer
_FLOAT32_EPS = 2.0**-23
_EPS_IN_LONG_SUMS = 24.0  # float32 accumulates in float32, so a matrix product errs by many eps


def unit_of(eps: float) -> float:
    """The relative error that one operation in a type of this precision may add."""
    return eps * _EPS_IN_LONG_SUMS if eps <= _FLOAT32_EPS else eps


def excess(drift: Drift) -> float:
    """The largest of its figures, each as a share of its limit. Within noise, it is at most 1."""
    return max(
        _share(drift.error, drift.limit),
        _share(drift.worst_row, drift.worst_row_limit),
        _share(abs(drift.gain - 1), drift.gain_limit),
        _share(drift.later_tokens, drift.later_tokens_limit or math.inf),
    )


def _share(figure: float, limit: float) -> float:
    if figure == 0:
        return 0.0
    share = figure / limit if limit else math.inf
    return math.inf if math.isnan(share) else share


class Limits(NamedTuple):
    """For a value's relative row errors."""

    median: float
    worst_row: float
    gain: float  # its distance from 1
    later_tokens: float | None = None

    def against(self, errors: RowErrors) -> Drift:
        return Drift(
            error=errors.median,
            worst_row=errors.worst,
            gain=errors.gain,
            limit=self.median,
            worst_row_limit=self.worst_row,
            # Noise has some gain by chance. In a wrongly scaled tensor, gain is most of the error.
            gain_limit=max(self.gain, SYSTEMATIC_SHARE * errors.median),
            later_tokens=errors.tail.after,
            later_tokens_limit=self.later_tokens if errors.tail.after else None,
        )


def _usual_worst_row(median_limit: float) -> float:
    """One row may be far worse than the median by chance, but not as bad as a ruined one."""
    return max(2 * median_limit, min(_WORST_OVER_MEDIAN * median_limit, _RUINED_ROW))


class _Passed(NamedTuple):
    errors: RowErrors
    was_amplified: bool  # it passed only on the wider limits of an attention with large scores


class NoiseLevel:
    """Limits for each value in turn, from the precision and from the values that passed."""

    def __init__(self, threshold: float | None, ordered: bool) -> None:
        self._threshold, self._ordered = threshold, ordered
        self._largest_median = self._largest_gain = self._largest_worst_row = 0.0
        self._recent: deque[_Passed] = deque(maxlen=_RECENT)
        self._was_ever_amplified = False

    def limits(self, errors: RowErrors, eps: float, baseline: RowErrors | None) -> Limits:
        if (fixed := self._threshold) is not None:
            return Limits(fixed, _usual_worst_row(fixed), gain=fixed)
        unit = min(unit_of(eps), NEVER_NOISE / _GAIN_IN_ANY_ORDER)
        later_tokens = max(_LATER_OVER_EARLIER * errors.tail.before, _LEAST_MEDIAN * unit)
        if baseline:
            return _from_baseline(baseline, unit, later_tokens)
        if not self._ordered:  # with nothing to learn from, allow what a deep model can gather
            median = min(_GREATEST_MEDIAN * unit, NEVER_NOISE)
            return Limits(median, _usual_worst_row(median), _GAIN_IN_ANY_ORDER * unit, later_tokens)
        median = self._median_limit(unit)
        return Limits(
            median,
            self._worst_row_limit(errors, median, unit),
            self._gain_limit(errors, unit),
            max(later_tokens, self._inherited_by_later_tokens()),
        )

    def _median_limit(self, unit: float) -> float:
        after_a_jump = max(_LEAST_MEDIAN * unit, _MEDIAN_JUMP * self._largest_median)
        capped = min(after_a_jump, _GREATEST_MEDIAN * unit)
        return min(max(capped, _MEDIAN_CREEP * self._largest_median), NEVER_NOISE)

    def _worst_row_limit(self, errors: RowErrors, median_limit: float, unit: float) -> float:
        limit = _usual_worst_row(median_limit)
        if self._largest_worst_row:
            after_a_jump = _WORST_ROW_JUMP * self._largest_worst_row
            limit = min(limit, max(_LEAST_WORST_ROW * unit, after_a_jump, 2 * median_limit))
        if errors.worst <= limit or errors.by_token is None:
            return limit
        # A token that was already off may get worse than the others.
        by_token = np.full(len(errors.by_token), limit)
        for earlier in (passed.errors.by_token for passed in self._recent):
            if earlier is not None and len(earlier) == len(by_token):
                by_token = np.maximum(by_token, _WORST_ROW_JUMP * earlier)
        all_inherited = (errors.by_token <= by_token).all()
        return float(by_token[errors.by_token.argmax()]) if all_inherited else limit

    def _gain_limit(self, errors: RowErrors, unit: float) -> float:
        limit = max(_LEAST_GAIN * unit, _GAIN_JUMP * self._largest_gain)
        if errors.is_spiky and self._recent:
            limit = max(limit, _GAIN_OF_SPIKES * self._recent[-1].errors.median)
        if self._was_ever_amplified:  # that error has a direction, which a layer may turn into gain
            limit = max(limit, *(passed.errors.median for passed in self._recent))
        return min(limit, NEVER_NOISE)

    def _inherited_by_later_tokens(self) -> float:
        """Where the later tokens were already the noisier ones, they may stay so."""
        tails = (passed.errors.tail for passed in self._recent)
        uneven = (
            tail.after for tail in tails if 2 * tail.after > _LATER_OVER_EARLIER * tail.before
        )
        return _MEDIAN_JUMP * max(uneven, default=0.0)

    def amplified(self, drift: Drift, foreseen: float) -> Drift | None:
        """Wider limits that it passes, where the model blows rounding up to `foreseen`."""
        if self._threshold is not None:
            return None
        if any(passed.was_amplified for passed in self._recent):
            recent = max(passed.errors.median for passed in self._recent)
            foreseen = max(foreseen, _MEDIAN_JUMP * recent)
        wider = replace(
            drift,
            limit=max(drift.limit, foreseen),
            worst_row_limit=max(drift.worst_row_limit, _WORST_OVER_MEDIAN * foreseen),
            gain_limit=max(drift.gain_limit, foreseen / 2),
            later_tokens_limit=None,
        )
        return wider if foreseen > drift.limit and excess(wider) <= 1 else None

    def learn(self, errors: RowErrors, was_amplified: bool) -> None:
        """From a value that passed."""
        is_a_copy = any(errors.is_like(passed.errors) for passed in self._recent)
        if errors.worst and not is_a_copy:
            self._recent.append(_Passed(errors, was_amplified))
        self._was_ever_amplified |= was_amplified
        if not was_amplified:
            self._largest_median = max(self._largest_median, errors.median)
            self._largest_gain = max(self._largest_gain, abs(errors.gain - 1))
            self._largest_worst_row = max(self._largest_worst_row, errors.worst)


def _from_baseline(baseline: RowErrors, unit: float, later_tokens: float) -> Limits:
    """A sound run shows how much noise this very value has."""
    median = max(_LEAST_MEDIAN_WITH_BASELINE * unit, _OVER_BASELINE * baseline.median)
    return Limits(
        median,
        worst_row=max(_usual_worst_row(median), _OVER_BASELINE * baseline.worst),
        gain=_LEAST_GAIN * unit + abs(baseline.gain - 1),
        later_tokens=max(later_tokens, _OVER_BASELINE * baseline.tail.after),
    )

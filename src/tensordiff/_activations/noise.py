"""The rule by which a trace tells rounding noise from a fault. docs/tracing.md states it.

Noise grows by degrees from layer to layer, and a fault makes the error jump. So each value is held
against the errors of those that passed before it. The constants were set on the sound runs of
benchmarks/planted_bugs.py and benchmarks/architectures.py, which measure any change to them.
"""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

import numpy as np

from tensordiff._tensor.dtypes import Array

from .limits import NEVER_NOISE, UNRELATED, Limits, Zones, unit_of, usual_worst_row
from .rows import RowErrors

# In units of rounding.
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
_TOKEN_JUMP_IN_A_RESULT = 6.0  # over the worst that this very token has been

# Other factors.
_OVER_BASELINE = 2.5  # over the same figure of a sound run
_LATER_OVER_EARLIER = 3.5  # the later tokens' lower quartile over the earlier ones' upper quartile
_GAIN_OF_SPIKES = 1.7  # over the last median, where a few huge channels make the gain
_OF_PROBABILITIES = 2.0  # a softmax turns the scores' absolute error into a relative one

# Caps. However the noise has grown, a value that is further off is at best undecided.
_MOST_UNITS = 64.0  # the median
_MOST_MEDIAN = 0.125  # 16 units of bfloat16
_MOST_IN_A_ROW_OF_A_RESULT = 0.6

_RECENT = 6  # values whose error the next one may inherit: about one block of a transformer


class _Learned(NamedTuple):
    errors: RowErrors
    was_amplified: bool  # it was undecided, as the model may have blown its rounding up


def _unit(eps: float) -> float:
    return min(unit_of(eps), NEVER_NOISE / _GAIN_IN_ANY_ORDER)


def _later_tokens_limit(errors: RowErrors, unit: float) -> float:
    return max(_LATER_OVER_EARLIER * errors.tail.before, _LEAST_MEDIAN * unit)


def in_any_order(errors: RowErrors, eps: float, eps_of_the_run: float) -> Zones:
    """With nothing to learn from, one rounding passes. What a deep model gathers is undecided."""
    unit = _unit(eps_of_the_run)
    median = min(_GREATEST_MEDIAN * unit, NEVER_NOISE)
    gathered = Limits(
        median,
        usual_worst_row(median),
        _GAIN_IN_ANY_ORDER * unit,
        _later_tokens_limit(errors, unit),
    )
    first = NoiseLevel().zones(errors, eps, is_result=True)
    return Zones(first.noise, first.perhaps.or_wider(gathered))


def by_baseline(errors: RowErrors, eps: float, baseline: RowErrors, is_result: bool) -> Zones:
    """A sound run shows how much noise this very value has. One that is far off shows little."""
    unit = _unit(eps)
    median = max(_LEAST_MEDIAN_WITH_BASELINE * unit, _OVER_BASELINE * baseline.median)
    measured = Limits(
        median,
        worst_row=max(usual_worst_row(median), _OVER_BASELINE * baseline.worst),
        gain=_LEAST_GAIN * unit + abs(baseline.gain - 1),
        later_tokens=max(_later_tokens_limit(errors, unit), _OVER_BASELINE * baseline.tail.after),
        column=_OVER_BASELINE * baseline.column.error,
    )
    if not is_result:
        return Zones(measured.capped(_OVER_BASELINE * NEVER_NOISE, UNRELATED), measured)
    worst_row = max(_LEAST_WORST_ROW * unit, 2 * median, _OVER_BASELINE * baseline.worst)
    return Zones(measured.capped(NEVER_NOISE, min(worst_row, _MOST_IN_A_ROW_OF_A_RESULT)), measured)


class NoiseLevel:
    """Limits for each value in turn, from the precision and from the values before it."""

    def __init__(self) -> None:
        self.largest_median = self._largest_gain = self._largest_worst_row = 0.0
        self._recent: deque[_Learned] = deque(maxlen=_RECENT)
        self._worst_by_token: dict[int, Array] = {}  # by the number of tokens
        self._was_ever_amplified = False

    def zones(self, errors: RowErrors, eps: float, is_result: bool) -> Zones:
        unit = _unit(eps)
        median = self._median_limit(unit)
        learned = Limits(
            median,
            self._worst_row_limit(errors, median, unit),
            self._gain_limit(errors, unit),
            max(_later_tokens_limit(errors, unit), self._inherited_by_later_tokens()),
        )
        if errors.are_probabilities:
            learned = learned.times(_OF_PROBABILITIES)
        most = min(_MOST_UNITS * unit, max(_MOST_MEDIAN, 2 * unit))
        noise = learned.capped(most, self._worst_row_cap(errors, median, unit, is_result))
        recently_amplified = any(each.was_amplified for each in self._recent)
        echo = max(each.errors.median for each in self._recent) if recently_amplified else 0.0
        return Zones(noise, learned.allowing(_MEDIAN_JUMP * echo))

    def _median_limit(self, unit: float) -> float:
        after_a_jump = max(_LEAST_MEDIAN * unit, _MEDIAN_JUMP * self.largest_median)
        capped = min(after_a_jump, _GREATEST_MEDIAN * unit)
        return min(max(capped, _MEDIAN_CREEP * self.largest_median), NEVER_NOISE)

    def _worst_row_limit(self, errors: RowErrors, median_limit: float, unit: float) -> float:
        limit = usual_worst_row(median_limit)
        if self._largest_worst_row:
            after_a_jump = _WORST_ROW_JUMP * self._largest_worst_row
            limit = min(limit, max(_LEAST_WORST_ROW * unit, after_a_jump, 2 * median_limit))
        recent = (each.errors.by_token for each in self._recent)
        return _inherited(errors, limit, [_WORST_ROW_JUMP * t for t in recent if t is not None])

    def _worst_row_cap(
        self, errors: RowErrors, median_limit: float, unit: float, is_result: bool
    ) -> float:
        """One token may be far off within a sound model, and yet be right in the end."""
        if self._largest_worst_row and not is_result:
            return UNRELATED
        cap = max(_LEAST_WORST_ROW * unit, 2 * median_limit)
        if errors.by_token is None or len(errors.by_token) not in self._worst_by_token:
            cap = max(cap, 2 * self._largest_worst_row)
        earlier = [_TOKEN_JUMP_IN_A_RESULT * each for each in self._worst_by_token.values()]
        return min(_inherited(errors, cap, earlier), _MOST_IN_A_ROW_OF_A_RESULT)

    def _gain_limit(self, errors: RowErrors, unit: float) -> float:
        limit = max(_LEAST_GAIN * unit, _GAIN_JUMP * self._largest_gain)
        if errors.is_spiky and self._recent:
            limit = max(limit, _GAIN_OF_SPIKES * self._recent[-1].errors.median)
        if self._was_ever_amplified:  # that error has a direction, which a layer may turn into gain
            limit = max(limit, *(each.errors.median for each in self._recent))
        return min(limit, NEVER_NOISE)

    def _inherited_by_later_tokens(self) -> float:
        """Where the later tokens were already the noisier ones, they may stay so."""
        tails = (each.errors.tail for each in self._recent)
        uneven = (
            tail.after for tail in tails if 2 * tail.after > _LATER_OVER_EARLIER * tail.before
        )
        return _MEDIAN_JUMP * max(uneven, default=0.0)

    def learn(self, errors: RowErrors, was_amplified: bool) -> None:
        """From a value that did not fail."""
        if not any(errors.is_like(each.errors) for each in self._recent):
            self._recent.append(_Learned(errors, was_amplified))
        self._was_ever_amplified |= was_amplified
        if was_amplified:
            return
        self.largest_median = max(self.largest_median, errors.median)
        self._largest_gain = max(self._largest_gain, abs(errors.gain - 1))
        self._largest_worst_row = max(self._largest_worst_row, errors.worst)
        if (by_token := errors.by_token) is not None:
            earlier = self._worst_by_token.pop(len(by_token), by_token)
            self._worst_by_token[len(by_token)] = np.maximum(earlier, by_token)
            if len(self._worst_by_token) > 4 * _RECENT:  # decoding makes ever new lengths
                del self._worst_by_token[next(iter(self._worst_by_token))]


def _inherited(errors: RowErrors, limit: float, token_limits: list[Array]) -> float:
    """The limit on the worst row, where a token that was already off may get worse than others."""
    if errors.worst <= limit or errors.by_token is None:
        return limit
    by_token = np.full(len(errors.by_token), limit)
    for each in token_limits:
        if len(each) == len(by_token):
            by_token = np.maximum(by_token, each)
    all_inherited = (errors.by_token <= by_token).all()
    return float(by_token[errors.by_token.argmax()]) if all_inherited else limit

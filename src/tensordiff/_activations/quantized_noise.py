"""The limits of a run with quantized weights. docs/engines.md states them.

Its noise may reach half of a value within a sound model. So only a jump, a gain and an unrelated
value can be told from it. The constants were set on the sound runs of benchmarks/engines.py.
"""

from __future__ import annotations

import math
from collections import deque

from .limits import Limits, Zones
from .rows import RowErrors

_RECENT = 6  # values
# In units of rounding, and as factors over the largest recent median.
_LEAST, _JUMP = 6.0, 6.0  # one scale for all activations loses the small ones beside an outlier
# Code without weights adds no rounding, and in the first layer has little to amplify.
_LEAST_AT_FIRST, _JUMP_AT_FIRST = 1.5, 3.0
_JUMP_THAT_IS_A_FAULT = 8.0

# Caps, as relative errors. An unrelated value is at 1 or more.
_MOST_MEDIAN = 0.75
_MOST_MEDIAN_OF_A_RESULT = 0.35
_NEVER_NOISE = 0.9
_MOST_IN_A_ROW = 1.25
_MOST_IN_A_ROW_OF_A_RESULT = 0.9
_MOST_IN_THE_FIRST_TOKEN = 2.5  # its huge activations cancel in the end, and their noise stays

_WORST_OVER_MEDIAN = 4.0
_LEAST_GAIN = 0.03
# Shares of the median error. Noise that goes through a softmax or a norm shrinks a value.
_GAIN_DOWN = 0.75
_GAIN_UP = 0.3


class QuantizedNoise:
    def __init__(self) -> None:
        self._recent: deque[RowErrors] = deque(maxlen=_RECENT)
        self._seen: set[str] = set()
        self._is_in_doubt = False

    def zones(
        self, errors: RowErrors, unit: float, pattern: str, has_weights: bool, is_result: bool
    ) -> Zones:
        """`pattern` is the value's key in any layer. Weights may have gone into it unseen."""
        recent = max((each.median for each in self._recent), default=0.0)
        is_first = not (has_weights or pattern in self._seen)
        least, jump = (_LEAST_AT_FIRST, _JUMP_AT_FIRST) if is_first else (_LEAST, _JUMP)
        widest = min(max(2 * least * unit, _JUMP_THAT_IS_A_FAULT * recent), _NEVER_NOISE)
        perhaps = Limits(
            widest,
            worst_row=_MOST_IN_THE_FIRST_TOKEN,
            gain=widest if self._is_in_doubt else _LEAST_GAIN,
            column=math.inf,  # a small channel is rounded to 0 in every row
            gain_share=_GAIN_UP if errors.gain > 1 else _GAIN_DOWN,
        )
        most = _MOST_MEDIAN_OF_A_RESULT if is_result else _MOST_MEDIAN
        median = min(max(least * unit, jump * recent), most)
        worst_row = min(
            _WORST_OVER_MEDIAN * max(median, _LEAST * unit),
            _MOST_IN_A_ROW_OF_A_RESULT if is_result else _MOST_IN_A_ROW,
        )
        if (by_position := errors.by_position) is not None and len(by_position) > 1:
            worst_row = perhaps.worst_row if by_position[1:].max() <= worst_row else worst_row
        return Zones(perhaps._replace(median=median, worst_row=worst_row), perhaps)

    def learn(self, errors: RowErrors, pattern: str, is_undecided: bool) -> None:
        """From a value that did not fail."""
        if not any(errors.is_like(each) for each in self._recent):
            self._recent.append(errors._replace(by_token=None, by_position=None))
        self._seen.add(pattern)
        self._is_in_doubt |= is_undecided

"""The rule by which a trace tells rounding noise from a fault. docs/tracing.md states it."""

from __future__ import annotations

from .._core.results import Drift
from .._metrics.rows import RowErrors

# In units of the run's eps.
_LEAST_LIMIT, _GREATEST_LIMIT, _LEAST_GAIN = 3.0, 8.0, 1.0
_JUMP = 2.5
_OVER_BASELINE = 2.0
_WORST_ROW = 8.0
# Long float32 sums err by far more than one eps, so wide types get a larger unit.
_WIDE_EPS, _WIDE_UNIT = 2.0**-23, 28.0


class NoiseLevel:
    """Limits for each entry in turn, from the precision and from the entries that passed."""

    def __init__(self, threshold: float | None, ordered: bool) -> None:
        self._threshold, self._ordered = threshold, ordered
        self._largest = self._largest_gain = 0.0

    def drift(self, errors: RowErrors, eps: float, baseline: RowErrors | None) -> Drift:
        unit = eps * _WIDE_UNIT if eps <= _WIDE_EPS else eps
        limit, gain_limit = _GREATEST_LIMIT * unit, _GREATEST_LIMIT * unit
        if self._threshold is not None:
            limit = gain_limit = self._threshold
        elif baseline:
            limit = max(_OVER_BASELINE * baseline.median, unit)
            gain_limit = _OVER_BASELINE * abs(baseline.gain - 1) + max(unit, baseline.median / 2)
        elif self._ordered:
            limit = min(limit, max(_LEAST_LIMIT * unit, _JUMP * self._largest))
            gain_limit = max(_LEAST_GAIN * unit, _JUMP * self._largest_gain, self._largest)
        worst_limit = max(
            _WORST_ROW * limit, 2 * _OVER_BASELINE * baseline.worst if baseline else 0
        )
        return Drift(errors.median, errors.worst, errors.gain, limit, worst_limit, gain_limit)

    def accept(self, drift: Drift) -> None:
        self._largest = max(self._largest, drift.error)
        self._largest_gain = max(self._largest_gain, abs(drift.gain - 1))


def within_noise(drift: Drift) -> bool:
    return (
        drift.error <= drift.limit
        and drift.worst_row <= drift.worst_row_limit
        and abs(drift.gain - 1) <= drift.gain_limit
    )

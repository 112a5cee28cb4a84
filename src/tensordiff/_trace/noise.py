"""The rule by which a trace tells rounding noise from a fault. docs/tracing.md states it."""

from __future__ import annotations

from .._core.results import Drift
from .rows import RowErrors

# Limits in units of the run's eps. Long float32 sums err by far more than one eps, so the
# unit of wide types is larger.
_LEAST, _LEAST_WITH_BASELINE, _GREATEST, _LEAST_GAIN = 4.0, 2.0, 16.0, 1.5
_WIDE_EPS, _WIDE_UNIT = 2.0**-23, 24.0
# Factors over what was seen: in the entries that passed so far, or in the baseline.
_JUMP, _GAIN_JUMP, _OVER_BASELINE = 3.0, 1.5, 2.5
_WORST_ROW = 16.0
_NEVER_NOISE = 0.25  # for 8-bit floats, whose 16 eps would pass anything
_RUINED_ROW = 0.9  # a zeroed or unrelated row is at 1 or more
# Noise has some gain by chance. In a wrongly scaled tensor, gain is most of the error.
_GAIN_SHARE = 0.75


class NoiseLevel:
    """Limits for each entry in turn, from the precision and from the entries that passed."""

    def __init__(self, threshold: float | None, ordered: bool) -> None:
        self._threshold, self._ordered = threshold, ordered
        self._largest = self._largest_gain = 0.0

    def drift(self, errors: RowErrors, eps: float, baseline: RowErrors | None) -> Drift:
        limit, gain_limit = self._limits(eps, baseline)
        # One row may be far worse than the median by chance, but not as bad as a ruined one.
        worst_limit = max(2 * limit, min(_WORST_ROW * limit, _RUINED_ROW))
        if baseline and self._threshold is None:
            worst_limit = max(worst_limit, _OVER_BASELINE * baseline.worst)
        return Drift(
            error=errors.median,
            worst_row=errors.worst,
            gain=errors.gain,
            limit=limit,
            worst_row_limit=worst_limit,
            gain_limit=max(gain_limit, _GAIN_SHARE * errors.median),
        )

    def _limits(self, eps: float, baseline: RowErrors | None) -> tuple[float, float]:
        """On the median row error, and on how far the gain may be from 1."""
        if self._threshold is not None:
            return self._threshold, self._threshold
        unit = eps * _WIDE_UNIT if eps <= _WIDE_EPS else eps
        # With nothing to learn from, allow what a deep model can gather.
        limit, gain_limit = _GREATEST * unit, _LEAST * unit
        unit = min(unit, _NEVER_NOISE / _LEAST)
        if baseline:  # a good run shows how much noise this very entry has
            return (
                max(_LEAST_WITH_BASELINE * unit, _OVER_BASELINE * baseline.median),
                _LEAST_GAIN * unit + abs(baseline.gain - 1),
            )
        if self._ordered:  # noise grows by degrees, so a jump over all that passed is a fault
            limit = min(limit, max(_LEAST * unit, _JUMP * self._largest))
            gain_limit = max(_LEAST_GAIN * unit, _GAIN_JUMP * self._largest_gain)
        return min(limit, _NEVER_NOISE), min(gain_limit, _NEVER_NOISE)

    def accept(self, drift: Drift) -> None:
        self._largest = max(self._largest, drift.error)
        self._largest_gain = max(self._largest_gain, abs(drift.gain - 1))


def within_noise(drift: Drift) -> bool:
    return (
        drift.error <= drift.limit
        and drift.worst_row <= drift.worst_row_limit
        and abs(drift.gain - 1) <= drift.gain_limit
    )

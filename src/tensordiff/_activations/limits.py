"""Limits on a value's row errors, and how a value stands to them."""

from __future__ import annotations

import math
from typing import NamedTuple

from tensordiff._kernel.error_shape import SYSTEMATIC_SHARE
from tensordiff._model.results import Drift

from .rows import RowErrors

# Relative errors.
NEVER_NOISE = 0.25  # as a median; for 8-bit floats, 16 eps would pass anything
_RUINED_ROW = 0.9  # a zeroed row is at 1
UNRELATED = 1.4
_RUINED_COLUMN = 0.5

# Factors over the median's limit.
_WORST_ROW = 16.0
_COLUMN = 4.0

_FLOAT32_EPS = 2.0**-23
_EPS_IN_LONG_SUMS = 24.0  # float32 accumulates in float32, so a matrix product errs by many eps


def unit_of(eps: float) -> float:
    """The relative error that one operation in a type of this precision may add."""
    return eps * _EPS_IN_LONG_SUMS if eps <= _FLOAT32_EPS else eps


def usual_worst_row(median_limit: float) -> float:
    """One row may be far worse than the median by chance, but not as bad as a ruined one."""
    return max(2 * median_limit, min(_WORST_ROW * median_limit, _RUINED_ROW))


def excess(drift: Drift) -> float:
    """The largest of its figures, each as a share of its limit. Within them, it is at most 1."""
    return max(
        _share(drift.error, drift.limit),
        _share(drift.worst_row, drift.worst_row_limit),
        _share(abs(drift.gain - 1), drift.gain_limit),
        _share(drift.later_tokens, drift.later_tokens_limit or math.inf),
        _share(drift.column_error, drift.column_limit or math.inf),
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
    later_tokens: float = math.inf
    column: float = 0.0  # if it is to be more than what follows from the median's
    gain_share: float = SYSTEMATIC_SHARE  # of the median error, if that allows more gain

    def against(self, errors: RowErrors) -> Drift:
        has_a_tail = errors.tail.after > 0 and self.later_tokens < math.inf
        column_limit = max(self.column, min(_COLUMN * self.median, _RUINED_COLUMN))
        return Drift(
            error=errors.median,
            worst_row=errors.worst,
            gain=errors.gain,
            limit=self.median,
            worst_row_limit=self.worst_row,
            # Noise has some gain by chance. In a wrongly scaled tensor, gain is most of the error.
            gain_limit=max(self.gain, self.gain_share * errors.median),
            later_tokens=errors.tail.after,
            later_tokens_limit=self.later_tokens if has_a_tail else None,
            column=errors.column.number if errors.column.error else None,
            column_error=errors.column.error,
            column_limit=column_limit if errors.column.error else None,
        )

    def admit(self, errors: RowErrors) -> bool:
        return excess(self.against(errors)) <= 1

    def times(self, factor: float) -> Limits:
        """For the median and the rows. A wrong scale is no likelier for that."""
        return self._replace(median=factor * self.median, worst_row=factor * self.worst_row)

    def capped(self, median: float, worst_row: float) -> Limits:
        return self._replace(
            median=min(self.median, median),
            worst_row=min(self.worst_row, worst_row),
            gain=min(self.gain, median),
            column=min(self.column, _RUINED_COLUMN),
        )

    def or_wider(self, other: Limits) -> Limits:
        return Limits(*map(max, self, other))

    def allowing(self, error: float) -> Limits:
        """Wide enough for noise of that size, if it is more than they allow."""
        if error <= self.median:
            return self
        return self.or_wider(Limits(error, _WORST_ROW * error, error / 2, column=_COLUMN * error))


class Zones(NamedTuple):
    """A value passes within the first limits, is undecided within the second, and else fails."""

    noise: Limits
    perhaps: Limits

    @classmethod
    def sharp(cls, limits: Limits) -> Zones:
        return cls(limits, limits)

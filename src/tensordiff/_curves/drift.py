"""Tells runs that drift apart, as half precision or amplified rounding makes them, from a fault."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tensordiff._conventions.metrics import SCHEDULE

from .gaps import NOISE, Gaps

# Gaps are relative.
_LEAST_LEAP = 0.01
_LEAP = 10.0  # factor over every earlier gap
_MOST_OF_NOISE = 0.05  # the median
_FEWEST_OF_NOISE = 5  # steps, to see that the gaps go both ways
_RARER_SIDE = 0.15  # share of those steps
_SPARSE = 0.25  # share of the longest series' steps; an evaluation is logged less often than this
_SPARSE_OVER_DENSE = 3.0  # factor over the widest gap of the others


def leap_in(gaps: Gaps) -> int | None:
    """The place at which a gap that was small, or none, becomes wide."""
    earlier = np.maximum.accumulate(np.append(NOISE, gaps.relative[:-1]))
    leaps = gaps.is_apart & (gaps.relative > np.fmax(_LEAP * earlier, _LEAST_LEAP))
    return int(leaps.argmax()) if leaps.any() else None


def dense_among(parted: Mapping[str, Gaps]) -> dict[str, Gaps]:
    """A series with few points leaps at each of them, and shows no direction."""
    longest = max((len(gaps.steps) for gaps in parted.values()), default=0)
    return {key: gaps for key, gaps in parted.items() if len(gaps.steps) > _SPARSE * longest}


def only_drift(parted: Mapping[str, Gaps]) -> bool:
    """Whether the gaps begin small, never leap, are mostly moderate, and go both ways."""
    if any(gaps.has_own_limits or SCHEDULE.fullmatch(key) for key, gaps in parted.items()):
        return False
    dense = dense_among(parted).values()
    if not (dense and all(map(_stays_moderate, dense))):
        return False
    widest = max(gaps.relative.max() for gaps in dense)
    if any(gaps.relative.max() > _SPARSE_OVER_DENSE * widest for gaps in parted.values()):
        return False
    telling = [gaps for gaps in dense if gaps.is_apart.sum() >= _FEWEST_OF_NOISE]
    return bool(telling) and all(map(_goes_both_ways, telling))


def _stays_moderate(gaps: Gaps) -> bool:
    return leap_in(gaps) is None and np.median(gaps.relative[gaps.is_apart]) <= _MOST_OF_NOISE


def _goes_both_ways(gaps: Gaps) -> bool:
    share_above = float((gaps.signed[gaps.is_apart] > 0).mean())
    return min(share_above, 1 - share_above) >= _RARER_SIDE

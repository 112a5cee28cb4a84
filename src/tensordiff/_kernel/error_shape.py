"""Whether an error looks like noise, which is spread evenly and has no direction."""

from __future__ import annotations

from .tally import Moments

# The share of an error that a gain or an offset must account for, to be more than chance.
SYSTEMATIC_SHARE = 0.75
# Of mean(|error|)² / mean(error²). Gaussian noise has 0.64, and one wrong element in n has 1/n.
_LEAST_EVENNESS = 0.1


def evenness(moments: Moments) -> float:
    return (moments.mean_abs / (moments.error_rms or 1)) ** 2


def is_even(moments: Moments) -> bool:
    return evenness(moments) >= _LEAST_EVENNESS


def error_by_gain(moments: Moments) -> float:
    """The root mean square of the part of the error that is a multiple of expected."""
    return abs(moments.cosine * moments.actual_rms - moments.expected_rms)


def error_by_offset(moments: Moments) -> float:
    return abs(moments.actual_mean - moments.expected_mean)


def is_mostly_gain(moments: Moments) -> bool:
    return error_by_gain(moments) > SYSTEMATIC_SHARE * moments.error_rms


def is_systematic(moments: Moments) -> bool:
    """Whether a gain or an offset accounts for most of the error."""
    return (
        is_mostly_gain(moments) or error_by_offset(moments) > SYSTEMATIC_SHARE * moments.error_rms
    )

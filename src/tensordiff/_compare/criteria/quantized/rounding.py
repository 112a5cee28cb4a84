"""Whether each weight of a sample has its nearest code; and if not, what was done to it."""

from __future__ import annotations

import numpy as np

from tensordiff._model.results import Finding
from tensordiff._tensor.dtypes import Array

from .samples import Sample

# Sound files of every real writer have none at all. A source that is 1% off gives 0.7% or more.
MOST_MISROUNDED = 0.002
MOST_IN_A_RUN = 3  # of 32 weights
MOST_IN_A_BAND = 0.005  # of the weights in a few rows, such as one expert's
# A cause must leave at most this share of the misrounded weights unexplained.
_MOST_LEFT = 0.1
_FEWEST_FOR_A_CAUSE = 24


def other_rounding(sample: Sample) -> Finding | None:
    """A quantizer that takes the code on one side of each weight, and not the nearest."""
    misrounded, value = np.count_nonzero(sample.is_misrounded), sample.quantized
    if misrounded < max(_FEWEST_FOR_A_CAUSE, 0.1 * sample.size):
        return None
    with np.errstate(all="ignore"):
        # A cell ends halfway to the next code.
        next_up, next_down = 2 * sample.high - value, 2 * sample.low - value
        margin = 0.1 * np.fmin(sample.high - value, value - sample.low)
        is_floor = (sample.original >= value - margin) & (sample.original <= next_up)
        is_ceiling = (sample.original <= value + margin) & (sample.original >= next_down)
    is_truncated = np.where(sample.original > 0, is_floor, is_ceiling)
    for fits, text in (
        (is_floor, "floored: each weight has the code below it"),
        (is_ceiling, "rounded up: each weight has the code above it"),
        (is_truncated, "truncated: each weight has the code nearer to 0"),
    ):
        if sample.size - np.count_nonzero(fits) <= _MOST_LEFT * sample.size:
            return Finding("rounding", f"{text}, not the nearest one")
    return None


def likeliest_cause(sample: Sample, is_noise: bool) -> Finding | None:
    """Wrong scales move a run's weights all one way; other weights lie on both sides of a code."""
    counts = sample.is_misrounded.sum(axis=1)
    if counts[counts > 1].sum() < _FEWEST_FOR_A_CAUSE:
        is_one_way = False
    else:
        upward = (sample.is_too_high.astype(np.int8) - sample.is_too_low)[counts > 1]
        outward = upward * np.sign(np.nan_to_num(sample.quantized[counts > 1]))
        if _lean(outward) >= 1 - _MOST_LEFT:
            return Finding("scaled", f"wrong scales: {_how_wrong(sample)}")
        is_one_way = _lean(upward) >= 1 - _MOST_LEFT
    if is_one_way:
        return Finding("offset", "wrong scales or zero points: each group is off in one direction")
    if is_noise and counts.sum() >= _FEWEST_FOR_A_CAUSE:
        text = "made from other weights, such as another revision or an earlier quantization"
        return Finding("other_weights", text)
    return None


def _lean(directions: Array) -> float:
    """1 if the weights that moved went the same way in each run."""
    return float(np.abs(directions.sum(axis=1)).sum() / (np.abs(directions).sum() or 1))


def _how_wrong(sample: Sample) -> str:
    gain = sample.lean().gain
    corrected = sample._replace(original=sample.original * (1 + gain))
    if np.count_nonzero(corrected.is_misrounded) > 0.25 * np.count_nonzero(sample.is_misrounded):
        return "the scales of some groups do not fit their codes"
    return f"all are about {abs(gain):.0%} too {'large' if gain > 0 else 'small'}"

"""Where along the tokens a value goes wrong."""

from __future__ import annotations

from collections import deque

import numpy as np

from tensordiff._model.results import Drift
from tensordiff._tensor.dtypes import Array

from .rows import RowErrors

_RECENT = 6  # values that passed
_STANDS_OUT = 3.0  # factor over an earlier error
_PROFILE = 96  # points, for a picture


class Positions:
    def __init__(self) -> None:
        self._recent: deque[Array] = deque(maxlen=_RECENT)

    def learn(self, errors: RowErrors) -> None:
        """From a value that passed."""
        if errors.by_position is not None:
            self._recent.append(errors.by_position)

    def first_off(self, errors: RowErrors, drift: Drift) -> int | None:
        """Of a value that failed. A token that was noisy before is not off for that."""
        found = errors.by_position
        if found is None or len(found) < 2:
            return None
        limits = np.full(len(found), min(drift.limit, drift.later_tokens_limit or drift.limit))
        for earlier in self._recent:
            if len(earlier) == len(found):
                limits = np.maximum(limits, _STANDS_OUT * earlier)
        if not (found > limits).any():
            return None
        first = int((found > limits).argmax())
        # A fault that grows with the position begins under the limit.
        usual = max(float(np.sort(found[:first])[first // 2]), drift.limit / 16) if first else 0.0
        while first > 1 and found[first - 1] > _STANDS_OUT * usual:
            first -= 1
        return first

    @staticmethod
    def profile(errors: RowErrors) -> Array | None:
        """For a picture: pairs of a position and the largest error from there to the next."""
        found = errors.by_position
        if found is None or len(found) < 2:
            return None
        starts = np.arange(0, len(found), -(-len(found) // _PROFILE))
        largest = np.minimum(np.maximum.reduceat(found, starts), np.finfo(np.float32).max)
        return np.stack([starts, largest]).astype(np.float32)

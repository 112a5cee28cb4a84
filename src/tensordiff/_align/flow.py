"""Which of the reference's values have gone into a later one that is known to be good."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from .._core.calls import Call


class Flow:
    """What a recording tells of the way of the data: a result comes from all within its call."""

    def __init__(self, calls: Sequence[Call | None], originals: Sequence[int]) -> None:
        self._originals = originals
        self._starts: list[int] = []  # for each value, the first that it may depend on
        running: dict[str, int] = {}
        has_inputs = any(call and call.role == "input" and call.module for call in calls)
        for at, call in enumerate(calls):
            start = at
            if not has_inputs or call is None or call.is_gradient or call.role == "inner":
                start = 0 if originals[at] == at else at
            elif call.role == "input":
                running.setdefault(call.name, at)
                if originals[at] == at:  # the caller's own code has made it
                    start = next(
                        (s for name, s in reversed(running.items()) if name != call.name), 0
                    )
            else:  # a further result, such as a mask handed back, vouches for nothing
                start = running.pop(
                    call.name, 0 if originals[at] == at and calls[at - 1] != call else at
                )
            self._starts.append(start)

    def vouchers(self, good: Mapping[int, float]) -> dict[int, float]:
        """For each original that went into a good one, the error of the nearest such."""
        found: dict[int, float] = {}
        open_spans: list[tuple[int, float]] = []  # the nearest last
        for at in reversed(range(len(self._starts))):
            original = self._originals[at]
            while open_spans and open_spans[-1][0] > at:
                open_spans.pop()
            if open_spans:
                found[original] = open_spans[-1][1]
            error = good.get(original, found.get(original, math.inf))
            if error < math.inf and self._starts[at] <= original:
                open_spans.append((self._starts[at], error))
        return found

"""Which of the reference's values have gone into a later one that is known to be good."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from .values import Value


class Flow:
    """What a recording tells of the way of the data: a result comes from all within its call."""

    def __init__(self, values: Sequence[Value], originals: Sequence[int]) -> None:
        self._values, self._originals = values, originals
        self._starts: list[int] = []  # for each value, the first that it may depend on
        running: dict[str, dict[str, int]] = {}
        has_inputs = any(v.call and v.call.role == "input" and v.call.module for v in values)
        for at, value in enumerate(values):
            call, is_new = value.call, originals[at] == at
            stack = running.setdefault(value.group, {})
            if not has_inputs or call is None or call.is_gradient or call.role == "inner":
                start = 0 if is_new else at
            elif call.role == "input":  # if it is new, the caller's own code has made it
                stack.setdefault(call.name, at)
                callers = (first for name, first in reversed(stack.items()) if name != call.name)
                start = next(callers, 0) if is_new else at
            else:  # a further result, such as a mask that is handed back, vouches for nothing
                start = stack.pop(call.name, 0 if is_new and values[at - 1].call != call else at)
            self._starts.append(start)

    def vouchers(self, good: Mapping[int, float]) -> dict[int, float]:
        """For each original that went into a good one, the error of the nearest such."""
        found: dict[int, float] = {}
        spans: dict[tuple[str, bool], list[tuple[int, float]]] = {}  # the nearest last
        for at, value in reversed(list(enumerate(self._values))):
            if value.is_of_a_parameter:  # its gradient goes into nothing
                continue
            original, around = (
                self._originals[at],
                spans.setdefault((value.group, value.is_gradient), []),
            )
            while around and around[-1][0] > at:
                around.pop()
            if around:
                found[original] = around[-1][1]
            error = good.get(original, found.get(original, math.inf))
            if error < math.inf and self._starts[at] <= original:
                around.append((self._starts[at], error))
        return found

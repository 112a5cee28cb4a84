"""Which of the reference's values went into a later one that is known to be good."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from .values import Value


class _Span(NamedTuple):
    """A good value depends on all values from `start` up to itself."""

    start: int
    error: float


class Flow:
    """What a recording tells of the way of the data: a result comes from all within its call."""

    def __init__(self, values: Sequence[Value], originals: Sequence[int]) -> None:
        self._values, self._originals = values, originals
        self._starts = list(_first_dependencies(values, originals))

    def downstream_errors(self, good: Mapping[int, float]) -> dict[int, float]:
        """Map each value to the error of the first later value that depends on it and passed."""
        found: dict[int, float] = {}
        open_spans: dict[tuple[str, bool], list[_Span]] = {}  # the nearest last
        for at, value in reversed(list(enumerate(self._values))):
            if value.is_of_a_parameter:  # its gradient goes into nothing
                continue
            original = self._originals[at]
            spans = open_spans.setdefault((value.model_call, value.is_gradient), [])
            while spans and spans[-1].start > at:
                spans.pop()
            if spans:
                found[original] = spans[-1].error
            error = good.get(original, found.get(original, math.inf))
            if error < math.inf and self._starts[at] <= original:
                spans.append(_Span(self._starts[at], error))
        return found


def _first_dependencies(values: Sequence[Value], originals: Sequence[int]) -> Iterator[int]:
    """For each value, the place of the first that it may depend on."""
    has_calls = any(v.call and v.call.role == "input" and v.call.module for v in values)
    running: dict[str, dict[str, int]] = {}  # for each call of the model: where each module began
    for at, value in enumerate(values):
        call, is_new = value.call, originals[at] == at
        began = running.setdefault(value.model_call, {})
        if not has_calls or call is None or call.is_gradient or call.role == "inner":
            yield 0 if is_new else at
        elif call.role == "input":  # if it is new, the caller's own code has made it
            began.setdefault(call.name, at)
            callers = (first for name, first in reversed(began.items()) if name != call.name)
            yield next(callers, 0) if is_new else at
        elif call.name in began:
            yield began.pop(call.name)
        else:  # a further result, such as a mask that is handed back, says nothing of the others
            is_further_result = values[at - 1].call == call
            yield 0 if is_new and not is_further_result else at

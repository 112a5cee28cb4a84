"""The entry point: from two modules or functions and their inputs to the line at fault."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from tensordiff._capture.record.torch_modules import weight_types
from tensordiff._capture.replay.precision import HALVES, in_float32, roundings
from tensordiff._capture.replay.untouched import copied

from .counterparts import Counterparts, error
from .mending import Trails
from .precision import search_for_rounding
from .runs import Arguments, Run, children_of, logged_run, without_trace_of_the_run
from .search import Lines, search
from .trail import Trail

# Two float32 values are the same if they differ by a small part of the fault, within these limits.
_PART_OF_THE_FAULT = 1 / 8
_LEAST_TOLERANCE = 2e-7  # two roundings
_MOST_TOLERANCE = 1e-5  # long sums in another order stay below it
_LEAST_FAULT = 6e-7  # `compare_models` passes more than this
_HALF_TOLERANCE = 2  # in eps of the half-precision dtype


def find_line(
    expected: Any,
    actual: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    given_to_expected: Arguments | None = None,
    key: str | None = None,
) -> Lines:
    """The line of `actual` from which its results differ, and the like line of `expected`.

    Each is a module or a plain function, and is known to differ. Both get copies of `args` and
    `kwargs`, in the dtypes that `actual` takes, unless `given_to_expected` has other arguments.
    Children that two modules have under one name are not looked into. `key` says which value is
    wrong, as a recording would: `output/1`, or `proj.input`. Without it, it is the first.

    Where no line can be told, or either side is TorchScript, both lines are None.
    """
    if is_scripted(expected) or is_scripted(actual):
        return Lines()
    given = tuple(args), dict(kwargs or {})
    sides = _Sides(expected, actual, given_to_expected or given, given, key)
    try:
        with torch.no_grad():
            return sides.lines()
    except Exception:  # the user's code may refuse float32 or the log; the verdict needs no line
        return Lines()


def is_scripted(callee: Any) -> bool:
    """Whether it, or a module within it, is TorchScript. Compiled code is run as it was written."""
    parts = list(callee.modules()) if isinstance(callee, torch.nn.Module) else [callee]
    return any(
        isinstance(part, torch.jit.ScriptModule | torch.jit.ScriptFunction) for part in parts
    )


def as_reference(expected: Any, actual: Any) -> AbstractContextManager[None]:
    """Float32 arithmetic, on weights that are rounded as those of `actual` are."""
    if not all(isinstance(each, torch.nn.Module) for each in (expected, actual)):
        return in_float32({})
    return in_float32(roundings(expected, weight_types(actual), "float32", computed_too=True))


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.float32 if tensor.dtype in HALVES else tensor.dtype, copy=True)


class _Sides:
    def __init__(
        self, expected: Any, actual: Any, to_expected: Any, to_actual: Any, key: str | None
    ) -> None:
        self._expected, self._actual, self._key = expected, actual, key
        self._to_expected, self._to_actual = to_expected, to_actual
        self._shared = children_of(expected).keys() & children_of(actual).keys()

    def lines(self) -> Lines:
        """In float32 even a small fault stands out. Half precision is for what shows only there."""
        if trails := self._trails(is_upcast=True):
            return search(trails)
        if trails := self._trails(is_upcast=False):
            return search_for_rounding(trails)
        return Lines()

    def _trails(self, is_upcast: bool) -> Trails | None:
        with without_trace_of_the_run(self._actual):
            given = copied(self._to_actual, widened if is_upcast else torch.clone)
            with in_float32({}) if is_upcast else nullcontext():
                actual = logged_run(self._actual, given, self._shared)
        halves = {value.tensor.dtype for value in actual.values}.intersection(HALVES)
        if not (is_upcast or halves):
            return None
        with without_trace_of_the_run(self._expected):
            given = copied(self._to_expected, widened)
            with as_reference(self._expected, self._actual):
                expected = logged_run(self._expected, given, self._shared, actual)
        noise = 0 if is_upcast else _HALF_TOLERANCE * max(torch.finfo(x).eps for x in halves)
        for key in self._keys(expected, actual):
            wanted, found = expected.handed_over[key], actual.handed_over[key]
            fault = error(wanted.tensor, found.tensor)
            if fault > (noise or _LEAST_FAULT):
                part = min(max(fault * _PART_OF_THE_FAULT, _LEAST_TOLERANCE), _MOST_TOLERANCE)
                tolerance = noise or part
                # From here on the children of both return the suspect's wrong values.
                of_actual = Counterparts(actual.values_apart_from([found]), tolerance)
                of_expected = Counterparts(expected.values_apart_from([wanted]), tolerance)
                return Trails(
                    Trail(expected, wanted, of_actual),
                    Trail(actual, found, of_expected),
                    tolerance,
                )
        return None

    def _keys(self, expected: Run, actual: Run) -> list[str]:
        """Of the values that may show the fault. A child's further arguments may differ soundly."""
        common = [key for key in actual.handed_over if key in expected.handed_over]
        if self._key in common:
            return [self._key]
        return [
            key
            for key in common
            if (key.endswith(".input") or key.startswith("output"))
            and expected.handed_over[key].tensor.shape == actual.handed_over[key].tensor.shape
        ]

"""What does not travel is no divergence.

A scale or a residual may move from one module into another. The value between them is then another
quantity in each run, and what is computed from it agrees again.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensordiff._base import keys
from tensordiff._model.calls import GRADIENT, Call, split_key
from tensordiff._model.pair import Pair

from .callers import Callers
from .trial import Trial

# A fault that is only diluted still makes the error jump. A value that agrees again has at most:
_MOST_UNITS = 2.0  # of rounding, or
_MOST_GROWTH = 2.5  # times the largest error before it


class _Value(NamedTuple):
    """A pair of tensors, under all the keys that hold it."""

    keys: list[str]
    call: Call  # of the first
    trial: Trial
    maker: str | None  # the module whose own code computed it
    holders: set[str | None]  # those whose own code had it in hand

    @property
    def pattern(self) -> str:
        """The same in every layer and step."""
        return keys.DIGITS.sub("#", split_key(self.keys[0]).rest, count=1)

    @property
    def could_be_another_quantity(self) -> bool:
        """The model's own inputs and results are what the runs are about."""
        return self.trial.is_gross and self.is_inner

    @property
    def is_inner(self) -> bool:
        return all(
            split_key(key).rest.split("/")[0] not in ("input", "output") for key in self.keys
        )


def other_quantities(judged: Sequence[tuple[Pair, Trial]], callers: Callers) -> set[str]:
    """The keys of the values that differ grossly, and of which nothing follows."""
    values = _values(judged, callers)
    # Where a value agrees in other layers, it is the same quantity in this one too.
    agreeing = {value.pattern for value in values if value.trial.passed}
    agrees_again = list(_without_a_jump(values))
    forgiven, next_fault = set[int](), len(values)
    for at, value in reversed(list(enumerate(values))):
        if value.trial.passed:
            continue
        if value.could_be_another_quantity and value.pattern not in agreeing:
            later = range(at + 1, min(next_fault + 1, len(values)))
            computed = [each for each in later if values[each].maker in value.holders]
            if computed and all(agrees_again[each] or each in forgiven for each in computed):
                forgiven.add(at)
                continue
        next_fault = at
    found = {key for at in forgiven for key in values[at].keys}
    return found | {key + GRADIENT for key in found}


def _values(judged: Sequence[tuple[Pair, Trial]], callers: Callers) -> list[_Value]:
    """Those of the forward pass."""
    values: dict[object, _Value] = {}
    for pair, trial in judged:
        call = pair.call
        if call is None or call.is_gradient:
            continue
        # Equal content shares a file. But a module that computes the same again still computes it.
        identity: object = (*pair.tensors, call.step, call.scope) if pair.tensors else pair.key
        if call.role == "output" and trial.passed:
            identity = pair.key
        value = values.setdefault(identity, _Value([], call, trial, callers.maker(call), set()))
        value.keys.append(pair.key)
        value.holders.update({callers.of(call.name)} - {None})
        if call.role == "input":
            value.holders.add(call.name)
    return list(values.values())


def _without_a_jump(values: Sequence[_Value]) -> Iterator[bool]:
    errors = [value.trial.median if value.trial.passed else 0.0 for value in values]
    before = itertools.accumulate(errors, max, initial=0.0)
    for value, largest in zip(values, before, strict=False):
        trial = value.trial
        yield trial.passed and trial.median <= max(_MOST_UNITS * trial.unit, _MOST_GROWTH * largest)

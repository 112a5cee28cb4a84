"""What does not travel is no divergence.

A scale or a residual may move from one module into another. The value between them is then another
quantity in each run, and what is computed from it agrees again.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensordiff._model.calls import GRADIENT, Call, pattern_of, split_key
from tensordiff._model.pair import Pair
from tensordiff._tensor.tensor import Tensor

from .callers import Callers
from .relations import differ_by_a_residual, differ_by_channels, relative_distance
from .rows import have_rows
from .trial import Trial

# A fault that is only diluted still makes the error jump. A value that agrees again has at most:
_MOST_UNITS = 2.0  # of rounding, or
_MOST_GROWTH = 2.5  # times the largest error before it
_CLEAR_EFFECT = 12.0  # times the noise, by which it must differ from every earlier value
_LOOK_BACK = 48  # values: about one block of a transformer


class _Value(NamedTuple):
    """A pair of tensors, under all the keys that hold it."""

    keys: list[str]
    tensors: tuple[Tensor, Tensor] | None  # if they are floats of one shape
    call: Call  # of the first
    trial: Trial
    maker: str | None  # the module whose own code computed it
    holders: set[str | None]  # those whose own code had it in hand

    @property
    def pattern(self) -> str:
        """The same in every layer and step."""
        return pattern_of(self.keys[0])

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
                agreeing_again = [values[each] for each in computed if each not in forgiven]
                if _is_no_fault(value, values[max(at - _LOOK_BACK, 0) : at], agreeing_again):
                    forgiven.add(at)
                    continue
        next_fault = at
    found = {key for at in forgiven for key in values[at].keys}
    return found | {key + GRADIENT for key in found}


def _is_no_fault(value: _Value, before: Sequence[_Value], computed: Sequence[_Value]) -> bool:
    """That the later values agree shows nothing where this one has no effect on them."""
    if value.tensors is None or value.call.role == "input":
        return True

    def earlier_like(tensor: Tensor) -> list[Tensor]:
        sound = (each.tensors[0] for each in before if each.tensors and each.trial.passed)
        return list(dict.fromkeys(each for each in sound if each.shape == tensor.shape))

    if differ_by_a_residual(*value.tensors, earlier_like(value.tensors[0])):
        return True
    # A layer that is given the same input and returns something unrelated has other weights.
    given = [each for each in before if value.call.name in each.holders]
    if value.call.is_operation and all(each.trial.passed for each in given):
        if not differ_by_channels(*value.tensors):
            return False
    for first in computed[:1]:
        if first.tensors:  # a stream to which a damped branch is added stays what it was
            stream, noise = first.tensors[0], max(first.trial.median, first.trial.unit)
            changes = (relative_distance(stream, each) for each in earlier_like(stream))
            if any(change < _CLEAR_EFFECT * noise for change in changes):
                return False
    return True


def _values(judged: Sequence[tuple[Pair, Trial]], callers: Callers) -> list[_Value]:
    """Those of the forward pass."""
    values: dict[object, _Value] = {}
    for pair, trial in judged:
        call = pair.call
        if call is None or call.is_gradient:
            continue
        tensors = pair.tensors if pair.tensors and have_rows(*pair.tensors) else None
        # Equal content shares a file. But a module that computes the same again still computes it.
        identity: object = (*pair.tensors, call.step, call.scope) if pair.tensors else pair.key
        if call.role == "output" and trial.passed:
            identity = pair.key
        value = values.setdefault(
            identity, _Value([], tensors, call, trial, callers.maker(call), set())
        )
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

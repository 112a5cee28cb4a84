"""Where a sound line got a wrong operand: a value that is right elsewhere, or a Python number."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from torch.utils._pytree import tree_leaves

from .frames import Assignment, Line
from .log import ARGUMENT, Step, Value
from .mending import Mend, Patch, Trails, fitted, is_equal
from .trail import Trail

_MOST_TRIALS = 256  # of the reference's values, in place of those that a line reads


class Swap(NamedTuple):
    """The suspect reads `taken` where the reference reads `wanted`."""

    taken: Value
    wanted: Value


def swap_that_mends(
    trails: Trails, operands: list[Value], result: Value, right: Patch, like: Line | None
) -> Swap | None:
    """Other operands, with which `result` is right. The reference makes it on line `like`."""
    passed_on = dict.fromkeys(
        _before(value, like)
        for step in reversed(trails.expected.steps_towards(right.partner))
        for value in step.reads
        if _line(value.step) != _line(step) or (value.step and value.step.is_alias)
    )
    partners = [value for value in passed_on if value and value.step]
    for mend in itertools.islice(_trials(operands, partners, trails), _MOST_TRIALS):
        if trails.gives(mend, result, right.tensor):
            taken, patch = next(iter(mend.items()))
            return Swap(taken, patch.partner)
    return None


def _before(value: Value, line: Line | None) -> Value | None:
    """The value as that line got it. None if the line made it."""
    while line and value.step and value.step.frame_at(line):
        if not value.step.is_alias:
            return None
        value = value.step.reads[0]
    return value


def _trials(operands: list[Value], partners: list[Value], trails: Trails) -> Iterator[Mend]:
    """One operand; one with its aliases; and two, as for swapped arguments."""
    by_maker: dict[object, list[Value]] = {}
    for value in sorted(operands, key=lambda value: len(history(value))):
        by_maker.setdefault(value.original, []).append(value)
    choices = []
    for aliases in by_maker.values():
        twins = trails.actual.other_side.twins(aliases[0])
        patches = fitted(aliases[0], [each for each in partners if each not in twins])
        choices.append([dict.fromkeys(aliases, patch) for patch in patches])
        yield from choices[-1]
        if len(aliases) > 1:
            yield from ({value: patch} for value in aliases for patch in patches)
    for first, second in itertools.combinations(choices, 2):
        yield from (one | other for one, other in itertools.product(first, second))


def _line(step: Step | None) -> Line | None:
    return step.stack[0].line if step and step.stack else None


def stand_in(swap: Swap, trails: Trails) -> tuple[Step, Step] | None:
    """The suspect's step that gave the wrong value where the reference's gave the wanted one."""
    taken, wanted = history(swap.taken), history(swap.wanted)
    if not (taken and wanted):
        return None
    is_computed = bool(trails.expected.other_side.twins(swap.wanted))
    if not is_computed:
        # Both sides hand a value on in the same way, which is then no fault.
        while taken[1:] and wanted[1:] and taken[0].name == wanted[0].name:
            taken, wanted = taken[1:], wanted[1:]
        last, maker = taken[0], wanted[-1]
        if last.name == maker.name and taken[1:]:
            # The same operation changed nothing. If it has another operand, that may be why.
            return (last, maker) if len(maker.reads) == 1 and maker.function else None
        if _stops_short(last, maker, trails.actual.other_side.twins(swap.taken)):
            return last, maker
    extra = [step for step in taken if _is_extra(step, swap.taken, trails.actual, trails.expected)]
    lacked = [
        step for step in wanted if _is_extra(step, swap.wanted, trails.expected, trails.actual)
    ]
    for step in reversed(extra) if is_computed else extra:
        for other in reversed(lacked):
            # An argument is wrong only if the reference has a function that takes it otherwise.
            is_argument = ARGUMENT in (step.name, other.name)
            if not is_argument or _kind(step) == _kind(other):
                return step, other
    return None


def _stops_short(last: Step, maker: Step, twins: list[Value]) -> bool:
    """Whether the reference does that step on a line which then goes on to the wanted value."""
    steps = (twin.step for twin in twins if twin.step and not twin.step.is_alias)
    line = _line(maker)
    return not last.is_alias and any(line and step.frame_at(line) for step in steps)


def history(value: Value) -> list[Step]:
    """The steps that handed it on, the latest first, and then the one that made it."""
    steps = []
    source: Value | None = value
    while source and source.step:
        steps.append(source.step)
        source = _handed_on(source)
    return steps


def _handed_on(value: Value) -> Value | None:
    """The operand that its step left as it was, as an alias, a copy or a dropout does."""
    assert value.step
    if value.step.is_alias:
        return value.step.reads[0]
    return next((each for each in value.step.reads if is_equal(each.tensor, value.tensor)), None)


def _kind(step: Step) -> object:
    if step.name == ARGUMENT:
        return step.variable
    return step.name if step.is_alias else "operation"


def _is_extra(step: Step, value: Value, own: Trail, other: Trail) -> bool:
    """Whether the other side makes the value, or hands it on in that way, fewer times than this."""

    def makers(twins: list[Value]) -> list[Step]:
        new = [t for t in twins if t.step and (t.step.is_alias or not _handed_on(t))]
        return [twin.step for twin in new if twin.step and _kind(twin.step) == _kind(step)]

    if not step.stack or not (step.is_alias or step is history(value)[-1]):
        return False
    ours = makers(other.other_side.twins(value))
    if step.is_alias:  # of two variables that get the same value, the later is the odd one
        ours = [each for each in ours if each.index <= step.index]
    return max(len(ours), 1) > len(makers(own.other_side.twins(value)))


def wrong_assignment(step: Step, trails: Trails) -> tuple[Assignment, Assignment] | None:
    """The first variable behind the step's numbers whose namesake holds another value."""
    alike = [each for each in trails.expected.steps if each.name == step.name]
    if not step.stack or any(_numbers(each) == _numbers(step) for each in alike[:1]):
        return None
    found, pending = None, step.stack[0].reads
    while pending:
        own, *pending = pending
        namesake = trails.expected.run.assignments.get(own.key)
        if namesake and own.number is not None and own.number != namesake.number:
            found, pending = (own, namesake), own.stack[0].reads if own.stack else ()
    return found


def takes_an_unknown_number(step: Step, trails: Trails) -> bool:
    """From a variable, so the fault may be here or where that was set."""
    held = {each.number for each in step.stack[0].reads}.intersection(_numbers(step))
    known = {each.number for each in trails.expected.run.assignments.values()}
    return bool(held - known - {x for each in trails.expected.steps for x in _numbers(each)})


def _numbers(step: Step) -> list[float]:
    return [leaf for leaf in tree_leaves(step.arguments) if isinstance(leaf, int | float)]

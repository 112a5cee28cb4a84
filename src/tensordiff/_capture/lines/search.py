"""Names a line if what it reads is right, and the reference's values in place of its own end the fault."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from torch.utils._pytree import tree_leaves

from tensordiff._model.results import Source

from .frames import Frame, Line, SharedCode
from .log import Step, Value
from .mending import Mend, Patch, Trails, fitted, mend_of
from .trail import Trail, lines_of

_MOST_LINES = 24  # that are tried. Sound lines come first only if their values have no twins.
_MOST_TRIALS = 64  # of the reference's values, in place of those that a line reads
# What torch adds around the operation that the user wrote.
_PLUMBING = {"_to_copy", "detach", "alias", "expand", "clone", "_unsafe_view", "lift_fresh"}


class Lines(NamedTuple):
    """With only `expected_source`, the suspect has nothing that does what that line does."""

    source: Source | None = None
    expected_source: Source | None = None


def search(trails: Trails) -> Lines:
    shared = SharedCode(frame for step in trails.expected.run.steps for frame in step.stack)
    suspects = (line for line in lines_of(trails.actual.steps) if _reads_right(line, trails.actual))
    callers: set[Line] | None = None
    for line in itertools.islice(suspects, _MOST_LINES):
        if (callers is not None and line not in callers) or not (mend := mend_of(line, trails)):
            continue
        step = _first_wrong(trails.actual, line)
        frame = step.frame_at(line)
        assert frame
        result, patch = next(iter(mend.items()))
        partner = _partner_frame(patch.partner, frame, step)
        if lacking := _lacking(trails, trails.actual.operands_of(line), result, patch, partner):
            return _of_lacking(lacking, trails, shared)
        is_innocent = shared.has(frame) or _is_right_elsewhere(line, step, trails.actual)
        if not (is_innocent or _is_given_a_wrong_number(frame, step, partner, trails.expected)):
            is_extra = _is_made_elsewhere(patch.partner, line, trails.expected)
            expected = None if is_extra else _source(partner, trails.expected)
            return Lines(frame.source(step.name), expected)
        # The fault is in what the line was given, so only a line that called it can hold it.
        callers = {each.line for each in step.stack[step.stack.index(frame) + 1 :]}
    if callers is None:
        read = dict.fromkeys(value for step in trails.actual.steps for value in step.reads)
        operands = [value for value in read if value not in trails.actual.values]
        end = Patch(trails.expected.end, trails.expected.end.tensor)
        if lacking := _lacking(trails, operands, trails.actual.end, end, None):
            return _of_lacking(lacking, trails, shared)
    return Lines()


def _reads_right(line: Line, trail: Trail) -> bool:
    for value in trail.operands_of(line):
        if trail.other_side.twins(value):
            continue
        relatives = trail.other_side.relatives(value)
        # A weight of the same shape with its elements in another order is a wrong weight.
        is_scrambled = value.step is None and any(
            each.tensor.shape == value.tensor.shape for each in relatives
        )
        if is_scrambled or not relatives:
            return False
    return True


def _first_wrong(trail: Trail, line: Line) -> Step:
    """The line's first step with new content; if it only moves elements, its first that matters."""
    steps = trail.steps_of(line)
    telling = [step for step in steps if step.name not in _PLUMBING] or steps
    is_known = trail.other_side.has_content_of
    return next((step for step in telling if not all(map(is_known, step.results))), telling[0])


def _partner_frame(partner: Value, frame: Frame, step: Step) -> Frame | None:
    """Of the lines that were running when the partner was made, the one that is like `frame`."""
    stack = partner.step.stack if partner.step else ()
    if not stack:
        return None
    namesakes = [each for each in stack if each.code.co_name == frame.code.co_name]
    return namesakes[0] if namesakes else stack[min(step.stack.index(frame), len(stack) - 1)]


def _source(frame: Frame | None, trail: Trail) -> Source | None:
    if frame is None:
        return None
    if trail.steps_of(frame.line):
        step = _first_wrong(trail, frame.line)
    else:
        step = [each for each in trail.run.steps if each.frame_at(frame.line)][-1]
    return (step.frame_at(frame.line) or frame).source(step.name)


def _is_made_elsewhere(partner: Value, line: Line, expected: Trail) -> bool:
    """Then the line spoils a value that was right, and the reference has none like it."""
    twins = expected.other_side.twins(partner)
    return bool(twins) and not any(twin.step and twin.step.frame_at(line) for twin in twins)


def _is_right_elsewhere(line: Line, wrong: Step, trail: Trail) -> bool:
    """Whether the same operation of a helper gives a right result when another line calls it."""

    def callers(step: Step) -> list[Line]:
        lines = [frame.line for frame in step.stack]
        return lines[lines.index(line) :]

    last = trail.steps_of(line)[-1]
    wrong_calls = [callers(step) for step in trail.steps_of(line)]
    calls = [step for step in trail.run.steps if step.frame_at(line)]
    return any(
        step.name == last.name
        and step.stack[0].instruction == last.stack[0].instruction
        and callers(step) not in wrong_calls
        and all(map(trail.other_side.twins, step.results))
        for step in calls
    ) and wrong.name != "call"


def _is_given_a_wrong_number(
    frame: Frame, step: Step, partner: Frame | None, expected: Trail
) -> bool:
    """Whether the step takes a Python number from a variable, which an earlier line set wrongly."""
    taken = {each for each in tree_leaves(step.arguments) if type(each) in (int, float)}
    held = {number for name, number in frame.numbers.items() if name in frame.names}
    of_expected = set(partner.numbers.values() if partner else ())
    for each in expected.steps_of(partner.line) if partner else ():
        of_expected.update(x for x in tree_leaves(each.arguments) if type(x) in (int, float))
    return bool((taken & held) - of_expected)


def _lacking(
    trails: Trails, operands: list[Value], result: Value, wanted: Patch, partner: Frame | None
) -> Mend | None:
    """Values that only the reference computes, and with which the steps to `result` are right.

    Those steps are then sound, and a step before them is missing.
    """
    expected = trails.expected
    own = set(expected.steps_of(partner.line) if partner else ())
    passed_on = {
        value
        for step in expected.steps
        for value in step.reads
        if value.step and value.step not in own and _innermost(value.step) != _innermost(step)
    }
    lacked = [value for value in expected.run.values if value in passed_on & expected.values]
    choices = {value: _replacements(value, lacked) for value in operands}
    trials = itertools.islice(_one_or_two(choices), _MOST_TRIALS)
    return next((each for each in trials if trails.gives(each, result, wanted.tensor)), None)


def _replacements(value: Value, lacked: list[Value]) -> list[Patch]:
    """Also in their own shapes, since the missing step may be a transposition."""
    count, shape = value.tensor.numel(), value.tensor.shape
    others = [p for p in lacked if p.tensor.numel() == count and p.tensor.shape != shape]
    alike = [p for p in lacked if p.tensor.shape == shape]
    return [*fitted(value, alike), *(Patch(p, p.tensor) for p in others), *fitted(value, others)]


def _one_or_two(choices: dict[Value, list[Patch]]) -> Iterator[Mend]:
    """Two, since a rotary embedding that is left out is missed by both queries and keys."""
    for count in (1, 2):
        for values in itertools.combinations(choices, count):
            for patches in itertools.product(*(choices[value] for value in values)):
                yield dict(zip(values, patches, strict=True))


def _innermost(step: Step) -> Line | None:
    return step.stack[0].line if step.stack else None


def _of_lacking(lacking: Mend, trails: Trails, shared: SharedCode) -> Lines:
    """The line that made the value which stands in for the lacking one, if it can be at fault."""
    value, (partner, _) = next(iter(lacking.items()))
    twins = trails.actual.other_side.twins(value)
    if not (twins and partner.step and partner.step.stack):
        return Lines()
    frame, partner_frame = _own_frame(value.step, shared), partner.step.stack[0]
    if frame and value.step:
        like = _partner_frame(partner, frame, value.step) or partner_frame
        stops_short = any(twin.step and twin.step.frame_at(like.line) for twin in twins)
        if stops_short or _is_made_twice(value, twins[0], trails):
            return Lines(frame.source(value.step.name), _source(like, trails.expected))
    ran = SharedCode(each for step in trails.actual.run.steps for each in step.stack)
    first = _first_on_the_way(partner, trails.expected)
    missing = [each for each in first.stack if not ran.has(each)]
    return Lines(None, _source(missing[-1], trails.expected) if missing else None)


def _own_frame(step: Step | None, shared: SharedCode) -> Frame | None:
    return next((frame for frame in step.stack if not shared.has(frame)), None) if step else None


def _is_made_twice(value: Value, twin: Value, trails: Trails) -> bool:
    """As when a line was copied for the next value, and not changed."""
    assert value.step

    def count(values: list[Value]) -> int:
        return sum(bool(each.step and value.step and each.step.name == value.step.name) for each in values)

    in_actual = trails.expected.other_side.twins(twin)
    return count(in_actual) > max(count(trails.actual.other_side.twins(value)), 1)


def _first_on_the_way(value: Value, trail: Trail) -> Step:
    """The earliest step of the trail that the value comes from."""
    wanted, first = {value}, value.step
    for step in reversed(trail.steps):
        if wanted.intersection(step.results):
            wanted.update(step.reads)
            first = step
    assert first
    return first

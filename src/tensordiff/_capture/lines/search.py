"""Names a line whose operands are right, and whose results are all that needs mending."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from tensordiff._model.results import Source

from .frames import Frame, Line, SharedCode
from .log import ASSIGNMENT, Step, Value
from .mending import Mend, Patch, Trails, mend_of
from .origins import (
    Swap,
    history,
    stand_in,
    swap_that_mends,
    takes_an_unknown_number,
    wrong_assignment,
)
from .trail import Trail, lines_of

_MOST_LINES = 24  # that are tried. Sound lines come first only if their values have no twins.
# What torch adds around the operation that the user wrote.
_PLUMBING = {"_to_copy", "detach", "alias", "expand", "clone", "_unsafe_view", "lift_fresh"}
_INDEXING = {"select", "slice"}


class Lines(NamedTuple):
    """With only `expected_source`, the suspect has nothing that does what that line does."""

    source: Source | None = None
    expected_source: Source | None = None


def search(trails: Trails) -> Lines:
    return _Search(trails).lines()


class _Search:
    def __init__(self, trails: Trails) -> None:
        self._trails, self._expected, self._actual = trails, trails.expected, trails.actual
        self._in_expected = SharedCode(self._expected.run.frames)
        self._in_actual = SharedCode(self._actual.run.frames)

    def lines(self) -> Lines:
        operations = [step for step in self._actual.steps if not step.is_alias]
        if lines := self._of_a_number(operations[0]):
            return lines
        suspects = (line for line in lines_of(operations) if _reads_right(line, self._actual))
        callers: set[Line] | None = None
        for line in itertools.islice(suspects, _MOST_LINES):
            if (callers is None or line in callers) and (mend := mend_of(line, self._trails)):
                if lines := self._of_mended(line, mend):
                    return lines
                # The fault is in what the line was given, so only a caller can hold it.
                around = [frame.line for frame in self._actual.steps_of(line)[0].stack]
                callers = set(around[around.index(line) + 1 :])
        return self._of_no_mend() if callers is None else Lines()

    def _of_mended(self, line: Line, mend: Mend) -> Lines | None:
        step = _first_wrong(self._actual, line)
        frame, (result, right) = step.frame_at(line), next(iter(mend.items()))
        assert frame
        if lines := self._of_a_number(step):
            return lines
        partner = _like(right.partner.step, frame, step)
        like = partner.line if partner else None
        operands = self._actual.operands_of(line)
        swap = swap_that_mends(self._trails, operands, result, right, like)
        if swap and (lines := self._of_swap(swap)):
            return lines
        if self._in_expected.has(frame) or _is_right_elsewhere(line, self._actual):
            return None
        if takes_an_unknown_number(step, self._trails):
            return Lines()
        is_extra = _is_made_elsewhere(right.partner, line, self._expected)
        source = frame.source(_operation(step, self._actual.steps_of(line)))
        return Lines(source, None if is_extra else self._in_reference(partner))

    def _of_no_mend(self) -> Lines:
        """Many lines, or none but the caller, may have read the wrong value."""
        read = dict.fromkeys(value for step in self._actual.steps for value in step.reads)
        operands = [value for value in read if value not in self._actual.values]
        right = Patch(self._expected.end, self._expected.end.tensor)
        swap = swap_that_mends(self._trails, operands, self._actual.end, right, None)
        return (swap and self._of_swap(swap)) or Lines()

    def _of_swap(self, swap: Swap) -> Lines | None:
        """None if the suspect has both values, so that the line which reads them chose wrongly."""
        if not self._actual.other_side.twins(swap.taken):
            return Lines()
        if steps := stand_in(swap, self._trails):
            step, other = steps
            if frame := self._own_frame(step.stack):
                return Lines(frame.source(step.name), self._in_reference(_like(other, frame, step)))
        if self._expected.other_side.twins(swap.wanted):
            return None
        maker = history(swap.wanted)[-1]
        missing = next((frame for frame in maker.stack if not self._in_actual.has(frame)), None)
        return Lines(None, self._in_reference(missing))

    def _of_a_number(self, step: Step) -> Lines | None:
        if not (pair := wrong_assignment(step, self._trails)):
            return None
        own, namesake = pair
        if not (own.stack and namesake.stack) or self._in_expected.has(own.stack[0]):
            return Lines()
        return Lines(own.stack[0].source(ASSIGNMENT), namesake.stack[0].source(ASSIGNMENT))

    def _own_frame(self, stack: tuple[Frame, ...]) -> Frame | None:
        return next((frame for frame in stack if not self._in_expected.has(frame)), None)

    def _in_reference(self, frame: Frame | None) -> Source | None:
        if frame is None:
            return None
        if self._expected.steps_of(frame.line):
            step = _first_wrong(self._expected, frame.line)
        else:
            step = [each for each in self._expected.run.steps if each.frame_at(frame.line)][-1]
        return (step.frame_at(frame.line) or frame).source(step.name)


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
    telling = [step for step in steps if not (step.is_alias or step.name in _PLUMBING)] or steps
    is_known = trail.other_side.has_content_of
    return next((step for step in telling if not all(map(is_known, step.results))), telling[0])


def _operation(first: Step, of_its_line: list[Step]) -> str:
    """A slice has new content, but what the line then computes with it says more."""
    later = (step for step in of_its_line if step.index >= first.index and not step.is_alias)
    names = (step.name for step in later if step.name not in _PLUMBING | _INDEXING)
    return next(names, first.name)


def _like(other: Step | None, frame: Frame, step: Step) -> Frame | None:
    """Of the lines that were running at the reference's step, the one that is like `frame`."""
    if not (other and other.stack):
        return None
    namesakes = [each for each in other.stack if each.code.co_qualname == frame.code.co_qualname]
    namesakes += [each for each in other.stack if each.code.co_name == frame.code.co_name]
    depth = [each.line for each in step.stack].index(frame.line)
    return namesakes[0] if namesakes else other.stack[min(depth, len(other.stack) - 1)]


def _is_made_elsewhere(partner: Value, line: Line, expected: Trail) -> bool:
    """Then the line spoils a value that was right, and the reference has no line like it."""
    makers = [twin.step for twin in expected.other_side.twins(partner)]
    return bool(makers) and not any(step and step.frame_at(line) for step in makers)


def _is_right_elsewhere(line: Line, trail: Trail) -> bool:
    """Whether a helper's line gives a right result when another line calls the helper."""
    last_by_caller: dict[tuple[Line, ...], Step] = {}
    for step in trail.run.steps:
        lines = tuple(frame.line for frame in step.stack)
        if line in lines and not step.is_alias:
            last_by_caller[lines[lines.index(line) :]] = step
    return len(last_by_caller) > 1 and any(
        all(map(trail.other_side.twins, step.results)) for step in last_by_caller.values()
    )

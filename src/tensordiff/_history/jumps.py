"""Whether a weight moved too far: for its own past, or else for its future and its peers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from . import limits
from .roles import Role
from .steps import Finding, Step, median_moves


class Pace:
    """How far a weight has moved in other steps."""

    def __init__(self) -> None:
        self.moves = 0
        self._largest: dict[float | None, float] = {}  # by the gap, where that is known

    def add(self, size: float, gap: float | None) -> None:
        self.moves += 1
        self._largest[gap] = max(size, self._largest.get(gap, 0.0))

    @property
    def largest(self) -> float:
        return max(self._largest.values(), default=0.0)

    def over(self, gap: float | None) -> float:
        """The largest move for that gap. In a warm-up, it grows with the square of the steps."""
        return max(
            size * (max(gap / its_gap, 1.0) ** 2 if gap and its_gap else 1.0)
            for its_gap, size in self._largest.items()
        )


def pace_of(steps: Iterable[Step], gaps: Mapping[int, float]) -> Pace:
    pace = Pace()
    for step in steps:
        pace.add(step.move.size, gaps.get(step.place))
    return pace


def is_too_far(step: Step, pace: Pace, gap: float | None, is_settled: bool = False) -> bool:
    """A weight `is_settled` if its first move was small beside it."""
    if step.is_negligible:
        return False
    factor = step.move.size / pace.over(gap)
    if is_settled and step.move.relative > limits.HALF:  # the end of a steady divergence
        return factor > limits.JUMP_OF_HALF
    return factor > (limits.JUMP if pace.moves > 1 else limits.JUMP_AFTER_ONE)


@dataclass
class Jumps:
    findings: list[Finding] = field(default_factory=list)
    unjudged: list[Step] = field(default_factory=list)  # nothing tells whether these went too far


def find_jumps(courses: Iterable[Sequence[Step]], gaps: Mapping[int, float]) -> Jumps:
    """`courses` has the steps of each weight, up to any other anomaly of it."""
    jumps, sound = Jumps(), list[Step]()
    unvouched: list[tuple[Step, Pace]] = []  # first moves, each with the pace of those after it
    for course in filter(None, courses):
        first, *later = _from_its_first_gradient(course)
        fitting, jump = _against_its_past(first, later, gaps)
        sound += fitting
        if jump:
            jumps.findings.append(jump)
        future = pace_of(fitting, gaps)
        if _fits_its_future(first, future, gaps):
            sound.append(first)
        else:
            unvouched.append((first, future))

    peers = median_moves(step for step in sound if step.track.role is Role.WEIGHT)
    for first, future in unvouched:
        if first.move.size <= limits.OVER_PEERS * peers.get(first.place, 0.0):
            continue
        if _is_a_first_jump(first, gaps):
            factor = first.move.size / future.largest if future.moves else math.inf
            jumps.findings.append(first.found("jump", factor))
        else:
            jumps.unjudged.append(first)
    return jumps


def _from_its_first_gradient(course: Sequence[Step]) -> Sequence[Step]:
    """A LoRA's A only decays while its B is zero, and an expert does until it gets a token."""
    is_idle = [step.is_decay and step.is_broad for step in course]
    return course if all(is_idle) else course[is_idle.index(False) :]


def _against_its_past(
    first: Step, later: Sequence[Step], gaps: Mapping[int, float]
) -> tuple[Sequence[Step], Finding | None]:
    """The later steps that fit those before them, up to the first jump; and that jump."""
    past, is_settled = pace_of([first], gaps), first.move.relative < limits.SETTLED
    for count, step in enumerate(later):
        if is_too_far(step, past, gaps.get(step.place), is_settled):
            return later[:count], step.found("jump", step.move.size / past.largest)
        past.add(step.move.size, gaps.get(step.place))
    return later, None


def _fits_its_future(first: Step, future: Pace, gaps: Mapping[int, float]) -> bool:
    """A statistic goes most of its way at once, and then only wavers."""
    if first.is_negligible or first.track.role is Role.STATISTIC:
        return True
    if not future.moves:
        return False
    return first.move.size <= limits.JUMP_AFTER_ONE * future.over(gaps.get(first.place))


def _is_a_first_jump(first: Step, gaps: Mapping[int, float]) -> bool:
    """Whether it moved by over half of its size, with two like gaps to show its true pace."""
    own_gap = gaps.get(first.place)
    others = [place for place in first.track.moves if place != first.place]
    if own_gap:
        others = [place for place in others if gaps.get(place, 0.0) >= own_gap / 2]
    return len(others) >= 2 and limits.HALF < first.move.relative < math.inf

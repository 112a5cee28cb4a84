"""Whether a weight moved too far: for its own past, or else for its future and its peers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from . import limits
from .damage import Finding, Step, median_moves
from .roles import Role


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
        return factor > 2
    return factor > (limits.JUMP if pace.moves > 1 else limits.JUMP_AFTER_ONE)


@dataclass
class Jumps:
    findings: list[Finding] = field(default_factory=list)
    unjudged: list[Step] = field(default_factory=list)  # nothing tells whether these went too far


def find_jumps(courses: Sequence[Sequence[Step]], gaps: Mapping[int, float]) -> Jumps:
    """`courses` has the steps of each weight, up to any other anomaly of it."""
    sound: list[Step] = []
    suspects: list[tuple[Step, Pace]] = []
    first_moves: list[tuple[Step, Pace]] = []
    for steps in filter(None, courses):
        passed, suspect = _against_its_past(steps, gaps)
        first, later = steps[0], pace_of(passed, gaps)
        sound += passed
        suspects += [suspect] if suspect else []
        if _fits_its_future(first, later, gaps):
            sound.append(first)
        else:
            first_moves.append((first, later))
    peers = median_moves(step for step in sound if step.track.role is Role.WEIGHT)
    jumps = Jumps()
    for step, pace in suspects:
        jumps.findings.append(step.found("jump", factor=step.move.size / pace.largest))
    for step, later in first_moves:
        if step.move.size <= limits.OVER_PEERS * peers.get(step.place, 0.0):
            continue
        if _is_a_first_jump(step, later, gaps):
            factor = step.move.size / later.largest if later.moves else math.inf
            jumps.findings.append(step.found("jump", factor=factor))
        else:
            jumps.unjudged.append(step)
    return jumps


def _against_its_past(
    steps: Sequence[Step], gaps: Mapping[int, float]
) -> tuple[list[Step], tuple[Step, Pace] | None]:
    """The steps after the first that fit its past; and the first that does not, with that past."""
    pace, passed = pace_of(steps[:1], gaps), list[Step]()
    is_settled = steps[0].move.relative < limits.SETTLED
    for step in steps[1:]:
        if is_too_far(step, pace, gaps.get(step.place), is_settled):
            return passed, (step, pace)
        pace.add(step.move.size, gaps.get(step.place))
        passed.append(step)
    return passed, None


def _fits_its_future(first: Step, later: Pace, gaps: Mapping[int, float]) -> bool:
    if first.is_negligible or first.track.role is Role.STATISTIC:
        return True
    allowed = limits.JUMP_AFTER_ONE * later.over(gaps.get(first.place)) if later.moves else 0.0
    return first.move.size <= allowed


def _is_a_first_jump(first: Step, later: Pace, gaps: Mapping[int, float]) -> bool:
    """Whether it lost most of its values in one move, with two others to show its true pace."""
    other_steps = len(first.track.moves) - 1
    return other_steps >= 2 and limits.HALF < first.move.relative < math.inf

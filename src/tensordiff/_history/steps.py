"""One move of one tensor, as the rules look at it, and what they find."""

from __future__ import annotations

import statistics
from collections.abc import Iterable
from typing import NamedTuple

from tensordiff._model.history import AnomalyKind

from . import limits
from .measuring import Move, State, Track


class Finding(NamedTuple):
    """An anomaly, by the places of its checkpoints in their family."""

    key: str
    place: int
    kind: AnomalyKind
    factor: float | None = None
    earlier: int | None = None
    scale: float | None = None


class Step(NamedTuple):
    """A tensor, from one checkpoint to the next."""

    track: Track
    place: int  # of the later checkpoint

    @property
    def move(self) -> Move:
        return self.track.moves[self.place]

    @property
    def before(self) -> State:
        return self.track.states[self.place - 1]

    @property
    def after(self) -> State:
        return self.track.states[self.place]

    @property
    def is_negligible(self) -> bool:
        """Whether the move is within the dtype's rounding, or too small to matter."""
        return self.move.relative <= max(self.move.eps, limits.LEAST_JUMP)

    @property
    def is_broad(self) -> bool:
        """Whether too many elements have changed for chance to give them a pattern."""
        return self.move.changed >= limits.FEWEST_ELEMENTS

    @property
    def is_decay(self) -> bool:
        """Whether it only shrank, as weight decay makes a weight that gets no gradient."""
        return self.before.size - self.after.size >= limits.DECAY * self.move.size

    @property
    def scale(self) -> float:
        """Its size over its size before; 1 if it was all zeros."""
        return self.after.size / self.before.size if self.before.size else 1.0

    def found(self, kind: AnomalyKind, factor: float | None = None) -> Finding:
        return Finding(self.track.key, self.place, kind, factor)


def steps_of(track: Track) -> list[Step]:
    """Those in which it moved. A cast to a coarser dtype is no move."""
    steps = (Step(track, place) for place, move in track.moves.items() if move.size)
    return [step for step in steps if not (step.move.is_recast and step.is_negligible)]


def median_moves(steps: Iterable[Step]) -> dict[int, float]:
    """How far these weights typically moved on the way to each checkpoint."""
    sizes: dict[int, list[float]] = {}
    for step in steps:
        sizes.setdefault(step.place, []).append(step.move.size)
    return {place: statistics.median(each) for place, each in sizes.items()}

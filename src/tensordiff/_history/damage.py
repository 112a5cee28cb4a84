"""What is wrong with a weight whatever its past and the gap: zeroed, fallen back or remade."""

from __future__ import annotations

import statistics
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tensordiff._model.history import AnomalyKind

from . import limits
from .measuring import Move, Series, State, Track
from .roles import Role
from .sketch import are_same, distance


class Finding(NamedTuple):
    """An anomaly, by the places of its checkpoints in their family."""

    key: str
    place: int
    kind: AnomalyKind
    factor: float | None = None
    earlier: int | None = None
    scale: float | None = None


class Step(NamedTuple):
    """One move of one tensor."""

    track: Track
    place: int  # of the checkpoint that it led to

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
    def scale(self) -> float:
        """Its size over its size before; 1 if it was all zeros."""
        return self.after.size / self.before.size if self.before.size else 1.0

    def found(self, kind: AnomalyKind, factor: float | None = None) -> Finding:
        return Finding(self.track.key, self.place, kind, factor)


def steps_of(track: Track) -> list[Step]:
    """Those in which it moved. A cast to another dtype is no move."""
    steps = (Step(track, place) for place, move in track.moves.items() if move.size)
    return [step for step in steps if not (step.move.is_recast and step.is_negligible)]


def median_moves(steps: Iterable[Step]) -> dict[int, float]:
    """How far these weights typically moved on the way to each checkpoint."""
    sizes: dict[int, list[float]] = {}
    for step in steps:
        sizes.setdefault(step.place, []).append(step.move.size)
    return {place: statistics.median(each) for place, each in sizes.items()}


def usual_moves(series: Series) -> dict[int, float]:
    """Of the trained weights that kept their values. No suspect is among those."""
    trained = (track for track in series.tracks.values() if track.role is Role.WEIGHT)
    steps = (step for track in trained for step in steps_of(track))
    return median_moves(step for step in steps if not (_is_unrelated(step) or _is_rescaled(step)))


def is_near_its_start(step: Step, usual_move: float) -> bool:
    """Whether training can overwrite it in one move, as it can a bias that began at zero."""
    return step.before.spread.std <= limits.NEAR_ITS_START * usual_move


def damage_in(step: Step, usual_move: float) -> Finding | None:
    """`usual_move` is how far the other weights moved meanwhile, or 0."""
    if _is_zeroed(step):
        return step.found("zeroed")
    if (earlier := _fell_back_to(step, usual_move)) is not None:
        return Finding(step.track.key, step.place, "fell_back", earlier=earlier)
    if _is_reset(step):
        return step.found("remade")
    if step.track.role is not Role.WEIGHT:
        return None
    if _is_unrelated(step) and not is_near_its_start(step, usual_move):
        return step.found("remade")
    if _is_rescaled(step) and not _is_small(step, usual_move):
        return Finding(step.track.key, step.place, "jump", scale=step.scale)
    return None


def _is_zeroed(step: Step) -> bool:
    """All of it, or a part, as when one rank's shard is lost."""
    before, after = step.before.spread, step.after.spread
    if after.zeros == after.finite:
        return True
    least = max(limits.ZEROED_SHARE * after.finite, limits.FEWEST_ELEMENTS)
    return after.zeros - before.zeros >= least and step.track.role is Role.WEIGHT


def _is_reset(step: Step) -> bool:
    """Whether all its values have become one number, as those of a new norm are."""
    before, after = step.before.spread, step.after.spread
    has_become_constant = before.min < before.max and after.min == after.max
    return has_become_constant and (step.is_broad or not step.is_negligible)


def _is_unrelated(step: Step) -> bool:
    correlation = step.move.correlation
    is_measurable = correlation is not None and step.is_broad and not step.is_negligible
    return is_measurable and (correlation or 0.0) < limits.UNRELATED


def _is_rescaled(step: Step) -> bool:
    return not 1 / limits.RESCALED <= step.scale <= limits.RESCALED


def _is_small(step: Step, usual_move: float) -> bool:
    """Whether a usual move, or a few, would take it from its size before to its size now."""
    return step.move.size <= limits.OVER_PEERS * usual_move


class Nearest(NamedTuple):
    """Of the checkpoints before the previous one, that in which a tensor was most as it is now."""

    place: int
    share: float  # its distance, over that of the previous checkpoint
    is_same: bool


def nearest_earlier(step: Step) -> Nearest | None:
    now, previous = step.after.sketch, step.before.sketch
    earlier = {
        place: state.sketch
        for place, state in step.track.states.items()
        if place < step.place - 1 and state.sketch is not None
    }
    if now is None or previous is None or not earlier or not distance(now, previous):
        return None
    distances = np.linalg.norm(np.array(list(earlier.values())) - now, axis=1)
    place = list(earlier)[int(distances.argmin())]
    share = float(distances.min()) / distance(now, previous)
    return Nearest(place, share, are_same(now, earlier[place]))


def _fell_back_to(step: Step, usual_move: float) -> int | None:
    """The place of an earlier checkpoint that it equals, or from which it has trained again."""
    if (nearest := nearest_earlier(step)) is None:
        return None
    if nearest.is_same:  # in a coarse dtype, a few elements may round back and forth
        return nearest.place if step.is_broad or not step.is_negligible else None
    is_near = nearest.share < limits.FELL_BACK and can_be_near_by_design_only(step, usual_move)
    return nearest.place if is_near else None


def can_be_near_by_design_only(step: Step, usual_move: float) -> bool:
    return step.track.role is Role.WEIGHT and step.is_broad and step.move.size >= usual_move / 3

"""What is wrong with a weight whatever its past and the gap: zeroed, fallen back or remade."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from . import limits
from .measuring import Series
from .roles import Role
from .sketch import are_same, distance
from .steps import Finding, Step, median_moves, steps_of


def usual_moves(series: Series) -> dict[int, float]:
    """The median move to each checkpoint, of the trained weights that kept their values."""
    trained = (track for track in series.weights if track.role is Role.WEIGHT)
    steps = (step for track in trained for step in steps_of(track))
    return median_moves(step for step in steps if not (_is_unrelated(step) or _is_rescaled(step)))


def damage_in(step: Step, usual_move: float) -> Finding | None:
    """`usual_move` is how far the other weights moved meanwhile, or 0."""
    if _is_zeroed(step):
        return step.found("zeroed")
    if _is_reset(step):
        return step.found("remade")
    if (earlier := _fell_back_to(step, usual_move)) is not None:
        return step.found("fell_back")._replace(earlier=earlier)
    if step.track.role is Role.STATISTIC or is_overwritten_by_training(step, usual_move):
        return None
    if _is_unrelated(step):
        return step.found("remade")
    if _is_rescaled(step):
        return step.found("jump")._replace(scale=step.scale)
    return None


def is_overwritten_by_training(step: Step, usual_move: float) -> bool:
    """Whether it was so near zero that a usual move outweighs it, as a bias or a LoRA's B is."""
    is_in_step = step.move.size <= limits.OVER_PEERS * usual_move
    return is_in_step and step.before.size <= _near_zero(step) * usual_move


def _near_zero(step: Step) -> float:
    """A matrix has to grow. A vector may also fade or waver, as a bias before a batch norm does."""
    has_grown, has_faded = step.scale > limits.GROWN, step.scale < 1 / limits.GROWN
    if step.move.is_matrix:
        return limits.NEAR_ZERO_MATRIX if has_grown else 0.0
    return limits.NEAR_ZERO_VECTOR if has_grown or has_faded else limits.NEAR_ZERO_WAVERING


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
    likeness = step.move.likeness
    return likeness is not None and step.is_broad and likeness < least_likeness(step)


def least_likeness(step: Step) -> float:
    """The fewer its elements, the more alike two random tensors can be."""
    return max(limits.UNRELATED, limits.CHANCE / math.sqrt(step.after.spread.finite))


def _is_rescaled(step: Step) -> bool:
    return not 1 / limits.RESCALED <= step.scale <= limits.RESCALED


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
    is_near = nearest.share < limits.FELL_BACK and has_a_course(step, usual_move)
    return nearest.place if is_near else None


def has_a_course(step: Step, usual_move: float) -> bool:
    """Whether training drives it. What only wavers comes near its earlier values by chance."""
    is_driven = step.move.size >= limits.DRIVEN * usual_move
    return step.track.role is Role.WEIGHT and step.is_broad and is_driven

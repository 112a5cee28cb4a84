"""A run in which nothing trains: from its start, or from some checkpoint on."""

from __future__ import annotations

from collections.abc import Sequence

from . import limits
from .measuring import Series, Track
from .roles import Role
from .steps import Finding, steps_of


def stalls_in(series: Series, is_gated: bool) -> list[Finding]:
    """A finding for each trained weight, or none. Batch norm's statistics move without training."""
    trained = [track for track in series.weights if track.role is Role.WEIGHT and track.moves]
    if series.home or not trained:  # a stray may be a copy
        return []
    if not any(track.has_moved for track in trained):
        # The gate itself says which weights have to move.
        return [] if is_gated else [_never_trained(track) for track in trained]
    if _only_decay(trained):
        return [_never_trained(track)._replace(scale=_shrinkage(track)) for track in trained]
    place = _first_stop(series, trained) if series.is_ordered else None
    if place is None:
        return []
    stopped = (track for track in trained if track.has_moved and place in track.moves)
    return [Finding(track.key, place, "stalled", earlier=place - 1) for track in stopped]


def _never_trained(track: Track) -> Finding:
    return Finding(track.key, max(track.moves), "stalled", earlier=min(track.states))


def _only_decay(trained: Sequence[Track]) -> bool:
    """Whether the optimizer steps, and all gradients are zero."""
    steps = [step for track in trained for step in steps_of(track)]
    # Any move of a few values, or of equal ones, may look like a decay.
    is_telling = any(step.is_broad and step.before.spread.std for step in steps)
    return is_telling and all(step.is_decay for step in steps)


def _shrinkage(track: Track) -> float:
    first, last = track.states[min(track.states)], track.states[max(track.states)]
    return last.size / first.size if first.size else 1.0


def _first_stop(series: Series, trained: Sequence[Track]) -> int | None:
    """The first checkpoint with a later step than the one before it, and the very same weights."""
    gaps, last_moving = series.gaps(), None
    for place, visit in enumerate(series.visits):
        if any(track.moves[place].changed for track in trained if place in track.moves):
            last_moving = place
        elif last_moving and place in gaps and not visit.has_no_learning_rate:
            shorter = min(gaps[place] / gaps.get(last_moving, gaps[place]), 1.0)
            if not _may_round_away(trained, last_moving, shorter):
                return place
    return None


def _may_round_away(trained: Sequence[Track], last_moving: int, shorter: float) -> bool:
    """Whether a decay of the learning rate can explain that no element has changed.

    The gap is `shorter` times that of the last move. A cosine's last moves go with its cube.
    """
    moved = [t for t in trained if last_moving in t.moves and t.moves[last_moving].changed]
    changed = sum(track.moves[last_moving].changed for track in moved)
    elements = sum(track.states[last_moving].spread.finite for track in moved)
    is_half_precision = all(track.moves[last_moving].eps > limits.LEAST_JUMP for track in moved)
    return is_half_precision and changed * shorter**3 < limits.FADED * elements

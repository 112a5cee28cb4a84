"""--frozen: what matches must not move, and every other weight must."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensordiff._base import keys
from tensordiff._base.errors import TensorDiffError
from tensordiff._base.phrases import some
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice, Staged

from .measuring import Series, Track
from .roles import Role


class Breaches(NamedTuple):
    moved_though_frozen: tuple[str, ...] = ()
    still_though_trained: tuple[str, ...] = ()


def refuse_idle_globs(frozen: Sequence[str], run: Sequence[Series]) -> None:
    """A misspelt glob would freeze nothing. The empty one is meant to."""
    names = [key for series in run for key in series.tracks]
    for glob in filter(None, frozen):
        if not any(keys.matches(glob, name) for name in names):
            weights = (track.key for series in run for track in series.weights)
            like = next(weights, None)
            hint = f"; keys look like {like}" if like else ""
            raise TensorDiffError(f"--frozen {glob} matches no key{hint}")


def _is_frozen(track: Track, frozen: Sequence[str]) -> bool:
    """A glob such as `*norm*` is meant for the model, and not for `grad_norm` or a moment."""
    key = track.replica_of or track.key
    is_a_matrix = any(move.is_matrix for move in track.moves.values())
    may_be_meant = track.role.is_of_the_model or (is_a_matrix and track.role is not Role.OPTIMIZER)
    return key in frozen or (may_be_meant and any(keys.matches(glob, key) for glob in frozen))


def _has_changed_its_shape(track: Track) -> bool:
    return any(at - 1 in track.states and at not in track.moves for at in track.states)


def check_gate(series: Series, frozen: Sequence[str]) -> Staged[Breaches]:
    if not frozen:
        return Staged(Breaches())
    moved, still, unseen = [], [], []
    for track in sorted(series.tracks.values(), key=lambda track: keys.natural(track.key)):
        if _is_frozen(track, frozen):
            if track.has_moved or _has_changed_its_shape(track):
                moved.append(track.key)
            elif not track.moves:
                unseen.append(track.key)
        # A stray may well be a copy of the checkpoint that it is held against.
        elif track.role.is_weight and track.moves and not track.has_moved and not series.home:
            still.append(track.key)
    notices = [Notice(Code.AGAINST_FROZEN)] if moved or still else []
    if unseen:
        text = f"frozen, but in no two checkpoints that follow each other: {some(unseen)}"
        label = "frozen tensors were seen only once"
        notices.append(Notice(Code.TOO_LITTLE_PAST, text, keys=tuple(unseen), label=label))
    return Staged(Breaches(tuple(moved), tuple(still)), notices)

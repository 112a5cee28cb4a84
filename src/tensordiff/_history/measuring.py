"""Follows each tensor along a family of checkpoints. It measures, and judges nothing.

Two checkpoints are open at a time. Each is read once against the one before it, and once
against the one after.
"""

from __future__ import annotations

import itertools
import math
import posixpath
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tensordiff._base.errors import TensorDiffError
from tensordiff._kernel.spread import Spread
from tensordiff._kernel.tally import Bounds, Moments, Tally
from tensordiff._model.dump import Fault
from tensordiff._outcome.inventory import Things
from tensordiff._scan.jobs import Workers
from tensordiff._scan.scan import scan
from tensordiff._scan.task import Task
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import Tensor

from .families import Family
from .numbers import NonFinite
from .reading import Checkpoint, Contents, Held, Reader
from .roles import Role
from .sketch import Sketch, Summary, distance

_EXACTLY = Bounds(0.0, 0.0)


class State(NamedTuple):
    """A tensor in one checkpoint."""

    spread: Spread
    has_positive_infinity: bool
    sketch: Array | None  # of a weight

    @property
    def size(self) -> float:
        """The root mean square of its finite values."""
        return math.hypot(self.spread.mean, self.spread.std)

    @property
    def nonfinite(self) -> NonFinite:
        return NonFinite(self.spread.nan, self.spread.inf)


class Move(NamedTuple):
    """A tensor from one checkpoint to the next. Figures cover the values finite in both."""

    changed: int  # elements
    size: float  # the root mean square of the change
    relative: float  # to the size of the tensor before
    likeness: float | None  # of its values before and after, from -1 to 1; None if it has none
    is_matrix: bool  # two of its axes or more are longer than 1
    eps: float  # of the coarser dtype
    is_recast: bool  # to a coarser dtype


@dataclass
class Track:
    """One tensor along a family. Both tables go by the place of a checkpoint in the family."""

    key: str
    role: Role
    replica_of: str | None
    states: dict[int, State] = field(default_factory=dict)
    moves: dict[int, Move] = field(default_factory=dict)  # that led to that checkpoint

    @property
    def has_moved(self) -> bool:
        return any(move.changed for move in self.moves.values())


class Visit(NamedTuple):
    """What is kept of a checkpoint beside its tensors."""

    checkpoint: Checkpoint
    name: str  # as reports show it
    numbers: dict[str, NonFinite]
    own_step: float | None
    best: str | None
    has_no_learning_rate: bool

    @property
    def short_name(self) -> str:
        return posixpath.basename(self.name.rstrip("/"))


@dataclass
class Series:
    """All measurements of one family."""

    name: str
    is_ordered: bool = True
    visits: list[Visit] = field(default_factory=list)
    tracks: dict[str, Track] = field(default_factory=dict)
    things: list[Things] = field(default_factory=list)  # all that was measured
    # Of a stray, which is the second visit: its family. The first is the nearest checkpoint there.
    home: Series | None = None

    @property
    def weights(self) -> list[Track]:
        return [track for track in self.tracks.values() if track.role.is_weight]

    def gaps(self) -> dict[int, float]:
        """The training steps that led to each checkpoint, where names or contents tell."""
        by_name = _differences([visit.checkpoint.step for visit in self.visits])
        by_contents = _differences([visit.own_step for visit in self.visits])
        return max(by_name, by_contents, key=len)


def _differences(steps: Sequence[float | None]) -> dict[int, float]:
    return {
        place: after - before
        for place, (before, after) in enumerate(itertools.pairwise(steps), start=1)
        if before is not None and after is not None and after > before
    }


class Measurer:
    def __init__(self, reader: Reader, workers: Workers, advance: Callable[[], None]) -> None:
        """`advance` is called after each checkpoint."""
        self._reader, self._workers, self._advance = reader, workers, advance

    def measure(self, family: Family) -> Iterator[Series]:
        """The family's series, then one for each of its strays."""
        series, before = Series(family.name, family.is_ordered), None
        for checkpoint in family.checkpoints:
            after = self._reader.open(checkpoint)
            self._extend(series, checkpoint, before, after)
            before = after
            self._advance()
        yield series
        for stray in family.strays:
            yield self._stray(stray, series)
            self._advance()

    def _stray(self, stray: Checkpoint, home: Series) -> Series:
        """It is read once to find the nearest checkpoint, and once against that."""
        contents, alone = self._reader.open(stray), Series(stray.in_run)
        self._extend(alone, stray, None, contents)
        place = min(range(len(home.visits)), key=lambda at: _remoteness(alone, home, at))
        nearest = home.visits[place]
        series = Series(stray.in_run, visits=[nearest], home=home)
        for key, track in home.tracks.items():
            if place in track.states:
                series.tracks[key] = Track(
                    key, track.role, track.replica_of, {0: track.states[place]}
                )
        self._extend(series, stray, self._reader.preview(nearest.checkpoint), contents)
        return series

    def _extend(
        self, series: Series, checkpoint: Checkpoint, before: Contents | None, after: Contents
    ) -> None:
        place, earlier = len(series.visits), before.tensors if before else {}
        tasks = [_task(earlier.get(key), held) for key, held in after.tensors.items()]
        outcomes = scan(tasks, self._workers)
        for (key, held), task, outcome in zip(after.tensors.items(), tasks, outcomes, strict=True):
            if isinstance(outcome, Fault):
                raise TensorDiffError(f"{key}: {outcome.cause}")
            track = series.tracks.setdefault(key, Track(key, held.role, held.replica_of))
            summary, sketch = outcome.needed(Summary), outcome.of(Sketch)
            track.states[place] = State(
                summary.spread, summary.has_positive_infinity, sketch.sums if sketch else None
            )
            if len(task.tensors) == 2:
                track.moves[place] = _move(outcome.tally, *task.tensors)
        series.things += after.things
        series.visits.append(
            Visit(
                checkpoint=checkpoint,
                name=after.name,
                numbers=after.numbers,
                own_step=after.own_step,
                best=after.best,
                has_no_learning_rate=after.has_no_learning_rate,
            )
        )


def _task(before: Held | None, after: Held) -> Task:
    """A tensor that is new, or has a new shape, is read alone."""
    makers = (Summary, Sketch) if after.role.is_weight else (Summary,)
    if before is None or before.tensor.shape != after.tensor.shape:
        return Task((after.tensor,), makers=makers)
    return Task((before.tensor, after.tensor), _EXACTLY, makers)


def _move(tally: Tally, before: Tensor, after: Tensor) -> Move:
    moments, is_matrix = tally.moments, sum(extent > 1 for extent in after.shape) > 1
    return Move(
        changed=tally.mismatched,
        size=moments.error_rms if moments else 0.0,
        relative=moments.rel_l2 if moments else 0.0,
        likeness=_likeness(moments, is_matrix) if moments else None,
        is_matrix=is_matrix,
        eps=max(before.element_type.eps, after.element_type.eps),
        is_recast=after.element_type.eps > before.element_type.eps,
    )


def _likeness(moments: Moments, is_matrix: bool) -> float | None:
    """A matrix's correlation. For a vector it is the cosine: most of a norm is in its mean."""
    if not (moments.expected_rms and moments.actual_rms):
        return None
    if not is_matrix:
        return moments.cosine
    before = moments.expected_mean / moments.expected_rms
    after = moments.actual_mean / moments.actual_rms
    variances = 1 - before**2, 1 - after**2
    if min(variances) < 1e-12:  # what is left is the rounding of the sums
        return None
    return (moments.cosine - before * after) / math.sqrt(variances[0] * variances[1])


def _remoteness(alone: Series, home: Series, place: int) -> tuple[int, float]:
    """A sort key: how many weights of a stray a checkpoint lacks, and how far the others are."""
    distances = []
    for track in alone.weights:
        state = home.tracks[track.key].states.get(place) if track.key in home.tracks else None
        own = track.states[0].sketch
        if state and state.sketch is not None and own is not None:
            distances.append(distance(own, state.sketch))
    return len(alone.weights) - len(distances), math.hypot(*distances)

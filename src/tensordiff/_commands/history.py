"""Compares each checkpoint of a run with the one before it."""

from __future__ import annotations

import itertools
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from tensordiff._base import keys
from tensordiff._base.errors import TensorDiffError
from tensordiff._base.phrases import counted, some
from tensordiff._conventions.training import is_optimizer_state
from tensordiff._kernel.tally import Bounds, Tally
from tensordiff._loading.load import load_dump
from tensordiff._model.dump import Fault
from tensordiff._model.history import Anomaly, Course, History
from tensordiff._options.options import Options
from tensordiff._outcome.codes import Code
from tensordiff._outcome.inventory import Inventory, Kind
from tensordiff._outcome.notices import Notice
from tensordiff._outcome.verdict import decide
from tensordiff._pairing.select import readable_items
from tensordiff._scan.jobs import Workers
from tensordiff._scan.scan import Progress, scan
from tensordiff._scan.task import Task
from tensordiff._scan.workers import workers_for
from tensordiff._storage.inputs import Inputs
from tensordiff._tensor.tensor import Tensor

# Over the largest earlier change. A linear warm-up gives at most 3, or more from its very start.
_JUMP, _JUMP_AFTER_ONE = 10.0, 30.0
# Relative changes: of a weight that is past its start, and of one that is lost.
_SETTLED, _REMADE = 0.1, 0.5
_LEAST_JUMP = 1e-4  # relative, and at least the dtype's rounding


def checkpoints_in(folder: str) -> tuple[list[str], list[str]]:
    """The largest family of names that differ only in their numbers; and the other names."""
    if not os.path.isdir(folder):
        raise TensorDiffError("history needs two or more checkpoints, or a run's folder")
    names, families = sorted(os.listdir(folder), key=keys.natural), dict[str, list[str]]()
    for name in names:
        is_beside = re.search(r"-of-\d|rank|^events\.|\.(json|txt|log|csv|png|ya?ml)$", name)
        if keys.DIGITS.search(name) and not is_beside:
            families.setdefault(keys.DIGITS.sub("#", name), []).append(name)
    family = max(families.values(), key=len, default=[])
    if len(family) < 2:
        raise TensorDiffError(f"{folder}: it holds no two checkpoints with numbered names")
    return [os.path.join(folder, name) for name in family], [n for n in names if n not in family]


def _gaps(names: Sequence[str]) -> list[float]:
    """The training steps between checkpoints, where their names tell."""
    numbers = [[int(n[:18]) for n in keys.DIGITS.findall(name)] for name in names]
    for column in reversed(list(zip(*numbers, strict=False))):
        gaps = [float(b - a) for a, b in itertools.pairwise(column)]
        if min(gaps) > 0:
            return gaps
    return [1.0] * (len(names) - 1)


@dataclass
class _Track:
    is_weight: bool
    changes: dict[int, float] = field(default_factory=dict)  # relative, by step
    has_moved: bool = False
    first_size: float = 0.0  # of the change at the first step
    past: list[tuple[float, float]] = field(default_factory=list)  # each change's size and gap

    is_settled: bool = False  # it was not near zero at first, as a bias or an adapter is

    def jump(self, size: float, relative: float, gap: float) -> float | None:
        """Its factor over the past, if that is far."""
        # In a warm-up the change grows with the square of the steps.
        allowed = max((was * max(gap / its_gap, 1) ** 2 for was, its_gap in self.past), default=0.0)
        is_far = self.past and size > (_JUMP if self.past[1:] else _JUMP_AFTER_ONE) * allowed
        if is_far or (self.is_settled and relative > _REMADE and size > 2 * allowed):
            return size / max(was for was, _ in self.past) if self.past else math.inf
        return None

    def jumped_at_first(self) -> float | None:
        """The first step has no past, so it is held against all that follow."""
        first, *later = (
            self.changes.get(step, 0.0) for step in range(max(self.changes, default=0) + 1)
        )
        if self.is_weight and len(later) >= 2 and _REMADE < first < math.inf and self.first_size:
            largest = max((was for was, _ in self.past if was != self.first_size), default=0.0)
            if self.first_size > _JUMP_AFTER_ONE * largest:
                return self.first_size / largest if largest else math.inf
        return None


class _Run:
    def __init__(self, options: Options, inputs: Inputs, workers: Workers) -> None:
        self._options, self._inputs, self._workers = options, inputs, workers
        self.tracks: dict[str, _Track] = {}
        self.notices: list[Notice] = []
        self.inventories: list[Inventory] = []

    def load(self, path: str) -> tuple[str, dict[str, Tensor]]:
        dump = load_dump(path, self._options, self._inputs)
        items, _ = readable_items(dump, self._options)
        everything = tuple(dump.inventory.all_of(kind) for kind in Kind)
        self.inventories.append(dump.inventory)
        self.notices += [*dump.notices, Notice(Code.NOT_A_WEIGHT, settles=everything)]
        tensors = {
            i.key: i.leaf
            for i in items
            if isinstance(i.leaf, Tensor) and i.leaf.element_type.numeric and i.leaf.size
        }
        if not tensors:
            raise TensorDiffError(f"{dump.name}: it holds no tensors")
        for key, tensor in tensors.items():
            self.tracks.setdefault(
                key, _Track(tensor.element_type.inexact and not is_optimizer_state(key))
            )
        return dump.name, tensors

    def step(
        self,
        number: int,
        gap: float,
        names: Sequence[str],
        before: dict[str, Tensor],
        after: dict[str, Tensor],
    ) -> Iterator[Anomaly]:
        shared = [key for key in before if key in after and before[key].shape == after[key].shape]
        tasks = [Task((before[key], after[key]), Bounds(0.0, 0.0)) for key in shared]
        for key, outcome in zip(shared, scan(tasks, self._workers), strict=True):
            if isinstance(outcome, Fault):
                raise TensorDiffError(f"{key}: {outcome.cause}")
            if not number and outcome.tally.nonfinite.expected_nan:
                yield Anomaly(names[0], key, "nonfinite")
            eps = max(before[key].element_type.eps, after[key].element_type.eps)
            yield from self._judge(Anomaly(names[1], key, "jump"), outcome.tally, number, gap, eps)
        for key in before.keys() - set(shared):
            if self.tracks[key].is_weight:
                yield Anomaly(names[1], key, "lost")
        if new := [key for key in after if key not in before and self.tracks[key].is_weight]:
            self.notices.append(Notice(Code.NOTE, f"{names[1]} has new tensors: {some(new)}"))

    def _judge(
        self, place: Anomaly, tally: Tally, number: int, gap: float, eps: float
    ) -> Iterator[Anomaly]:
        track, moments, odd = self.tracks[place.key], tally.moments, tally.nonfinite
        track.has_moved |= tally.mismatched > 0
        if moments and not number:
            track.first_size = moments.error_rms
            track.is_settled = moments.expected_rms > 0 and moments.rel_l2 < _SETTLED
        track.changes[number] = moments.rel_l2 if moments and tally.mismatched else 0.0
        if odd.actual_nan > odd.expected_nan or odd.actual_inf > odd.expected_inf:
            track.changes[number] = math.nan
            yield replace(place, kind="nonfinite")
        elif track.is_weight and moments and moments.error_rms:
            factor = track.jump(moments.error_rms, moments.rel_l2, gap)
            if factor and moments.rel_l2 > max(eps, _LEAST_JUMP):
                yield replace(place, factor=factor)
            track.past = sorted([*track.past, (moments.error_rms, gap)], reverse=True)[:8]


def history_of(
    paths: Sequence[str],
    frozen: Sequence[str],
    options: Options,
    inputs: Inputs,
    progress: Progress,
) -> History:
    paths, beside = checkpoints_in(paths[0]) if len(paths) == 1 else (paths, [])
    first: Anomaly | None = None
    with workers_for(options, remote=any("://" in path for path in paths)) as workers:
        run = _Run(options, inputs, workers)
        name, before = run.load(paths[0])
        names = [name]
        for number, gap in enumerate(_gaps(paths)):
            name, after = run.load(paths[number + 1])
            names.append(name)
            found = list(run.step(number, gap, names[-2:], before, after))
            first, before = first or _foremost(found, names, run.tracks), after
            progress(number + 1, len(paths) - 1)
    early = [
        Anomaly(names[1], key, "jump", factor)
        for key, track in run.tracks.items()
        if (factor := track.jumped_at_first())
    ]
    if early and not (first and first.checkpoint in names[:2]):
        first = _foremost(early, names, run.tracks)
    entries = tuple(
        Course(
            key,
            tuple(map(track.changes.get, range(len(paths) - 1))),
            bool(track.changes) and not track.has_moved,
            track.is_weight,
        )
        for key, track in sorted(run.tracks.items(), key=lambda each: keys.natural(each[0]))
    )
    if not any(track.changes for track in run.tracks.values()):
        raise TensorDiffError("no tensor is in two checkpoints that follow each other")
    notices = run.notices
    if len(paths) == 2:
        notices.append(
            Notice(
                Code.NOTE, "a jump is judged against a tensor's past, which takes three checkpoints"
            )
        )
    if beside:
        notices.append(
            Notice(
                Code.NOTE,
                f"not taken for checkpoints: {counted(len(beside), 'name')}, {some(beside)}",
            )
        )
    moved, still = _gate(entries, frozen)
    if first or moved or still:
        notices.append(Notice(Code.DIFFERS))
    return History(tuple(names), entries, first, moved, still, decide(run.inventories, notices))


def _foremost(found: list[Anomaly], names: list[str], tracks: dict[str, _Track]) -> Anomaly | None:
    def rank(each: Anomaly) -> tuple[object, ...]:
        is_later, is_weight = each.checkpoint == names[-1], tracks[each.key].is_weight
        return (
            is_later,
            each.kind != "nonfinite",
            not is_weight,
            -(each.factor or 0),
            keys.natural(each.key),
        )

    if not found:
        return None
    best = min(found, key=rank)
    return replace(best, others=sum(each.checkpoint == best.checkpoint for each in found) - 1)


def _gate(
    entries: Sequence[Course], frozen: Sequence[str]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Those that moved though they are frozen, and those that did not though they are not."""
    for glob in frozen:
        if glob and not any(keys.matches(glob, entry.key) for entry in entries):
            raise TensorDiffError(
                f"--frozen {glob} matches no key; keys look like {entries[0].key}"
            )
    moved, still = [], []
    for entry in entries if frozen else ():
        if any(keys.matches(glob, entry.key) for glob in frozen):
            moved += [] if entry.unchanged or is_optimizer_state(entry.key) else [entry.key]
        elif entry.unchanged and entry.is_weight:
            still.append(entry.key)
    return tuple(moved), tuple(still)

"""A run's history from start to end: find its checkpoints, measure, judge and decide."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from tensordiff._base.errors import TensorDiffError
from tensordiff._base.progress import Progress, no_progress
from tensordiff._history.families import Family
from tensordiff._history.finding import find_families
from tensordiff._history.gate import check_gate, refuse_idle_globs
from tensordiff._history.judging import judge
from tensordiff._history.measuring import Measurer, Series
from tensordiff._history.reading import Reader
from tensordiff._history.results import Judged, anomalies_in_order, family_histories
from tensordiff._model.history import History
from tensordiff._options.options import Options
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._outcome.verdict import decide
from tensordiff._scan.workers import workers_for
from tensordiff._storage.inputs import Inputs


def history_of(
    paths: Sequence[str],
    frozen: Sequence[str],
    options: Options,
    inputs: Inputs,
    progress: Progress = no_progress,
) -> History:
    """`paths` is a run's folder, or its checkpoints in order. Trouble is raised."""
    reader = Reader(options, inputs)
    families = find_families(paths, reader)
    run = measured(families, reader, progress)  # the tensors are read here
    refuse_idle_globs(frozen, run)
    notices = [*reader.notices, *reader.selection.finish(), *_lack_of_weights(run)]

    judged = []
    for series in run:
        findings, of_judging = judge(series, is_gated=bool(frozen))
        breaches, of_the_gate = check_gate(series, frozen)
        judged.append(Judged(series, findings, breaches))
        notices += [*of_judging, *of_the_gate]

    outcome = decide(reader.inventories, notices, allow_undecided=options.allow_undecided)
    return History(family_histories(judged), anomalies_in_order(judged), outcome)


def measured(families: Sequence[Family], reader: Reader, progress: Progress) -> list[Series]:
    paths = [each.path for family in families for each in (*family.checkpoints, *family.strays)]
    done = itertools.count(1)
    with workers_for(reader.options, remote=any("://" in path for path in paths)) as workers:
        measurer = Measurer(reader, workers, lambda: progress(next(done), len(paths)))
        return [series for family in families for series in measurer.measure(family)]


def _lack_of_weights(run: Sequence[Series]) -> Iterator[Notice]:
    """A pass needs weights that could be followed from one checkpoint to the next."""
    tracks = [track for series in run for track in series.tracks.values()]
    if any(track.role.is_weight and track.moves for track in tracks):
        return
    if any(track.role.is_weight for track in tracks) and not any(track.moves for track in tracks):
        raise TensorDiffError("no tensor is in two consecutive checkpoints")
    text = "no weight is in two consecutive checkpoints, so no training was seen"
    yield Notice(Code.NO_WEIGHTS, text, label="no weights were compared")

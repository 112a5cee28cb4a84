"""Histograms and heat maps of the worst tensors: the one measurement that needs a second scan."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial

from tensordiff._base import keys
from tensordiff._model.dump import Fault
from tensordiff._model.results import Picture
from tensordiff._scan.heat import ErrorMap
from tensordiff._scan.jobs import Workers
from tensordiff._scan.profile import Bins, common_range
from tensordiff._scan.scan import scan
from tensordiff._scan.task import Task
from tensordiff._tensor import views

from .case import Case

_MOST_PICTURES = 16
_BINS = 48


def pictures(cases: Sequence[Case], first: Collection[str], workers: Workers) -> dict[str, Picture]:
    """The divergences, the worst of each cause and of each kind of key, and then the next worst."""

    def badness(case: Case) -> tuple[bool, bool, bool, float]:
        assert case.tally
        moments, has_new_nan = case.tally.moments, bool(case.tally.nonfinite.mismatched)
        return case.pair.key in first, case.failed, has_new_nan, moments.rel_l2 if moments else 0.0

    # One picture stands for a tensor that is passed from module to module.
    ranked = sorted(filter(_is_drawable, cases), key=badness, reverse=True)
    distinct = list({case.tally: case for case in reversed(ranked)}.values())
    distinct.sort(key=badness, reverse=True)
    by_cause: dict[object, Case] = {}
    by_kind: dict[object, Case] = {}
    for case in (case for case in ranked if case.failed):
        by_cause.setdefault(case.pair.key if case.pair.key in first else case.findings, case)
        by_kind.setdefault((case.findings, keys.DIGITS.sub("", case.pair.key)), case)
    wanted = [*by_cause.values(), *(() if first else by_kind.values()), *distinct]
    chosen = list({case.pair.key: case for case in wanted}.values())[:_MOST_PICTURES]
    drawn = {}
    for case, outcome in zip(chosen, scan(list(map(_task, chosen)), workers), strict=True):
        if not isinstance(outcome, Fault):
            errors = outcome.needed(ErrorMap)
            drawn[case.pair.key] = Picture(
                outcome.needed(Bins).result(), errors.errors, errors.heat
            )
    return drawn


def _is_drawable(case: Case) -> bool:
    tally = case.tally
    return bool(tally and case.spreads and not tally.equal and tally.pairs > 1)


def _task(case: Case) -> Task:
    tensors = case.pair.tensors
    assert tensors and case.tally
    largest = case.tally.moments.max_abs if case.tally.moments else 0.0
    columns = next((extent for extent in reversed(tensors[0].shape) if extent > 1), 1)
    matrix = tensors[0].size // columns, columns
    return Task(
        tuple(t if t.shape == matrix else views.reshape(t, matrix) for t in tensors),
        makers=(
            partial(Bins, *common_range(case.spreads), _BINS, sides=2),
            partial(ErrorMap, matrix, largest, _BINS),
        ),
    )

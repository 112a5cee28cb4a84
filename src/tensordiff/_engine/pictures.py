"""Histograms and heat maps of the worst tensors: the one measurement that needs a second scan."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from .._core import views
from .._core.dump import Fault
from .._core.results import Picture
from .._scan.heat import ErrorMap
from .._scan.jobs import Workers
from .._scan.profile import Bins, common_range
from .._scan.scan import scan
from .._scan.task import Task
from .case import Case

_MOST_PICTURES = 12
_BINS = 48


def pictures(cases: Sequence[Case], first: str | None, workers: Workers) -> dict[str, Picture]:
    """The first divergence, then those that fail, by relative error."""

    def badness(case: Case) -> tuple[bool, bool, bool, float]:
        assert case.tally and case.tally.moments
        moments, has_new_nan = case.tally.moments, bool(case.tally.nonfinite.mismatched)
        return case.pair.key == first, case.failed, has_new_nan, moments.rel_l2

    # One picture stands for a cause, and for a tensor that is passed from module to module.
    distinct: dict[object, Case] = {}
    for case in sorted(filter(_is_drawable, cases), key=badness, reverse=True):
        distinct.setdefault(case.findings or case.tally, case)
    chosen = list(distinct.values())[:_MOST_PICTURES]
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
    return bool(tally and tally.moments and not tally.equal and tally.pairs > 1)


def _task(case: Case) -> Task:
    tensors = case.pair.tensors
    assert tensors and case.tally and case.tally.moments
    columns = next((extent for extent in reversed(tensors[0].shape) if extent > 1), 1)
    matrix = tensors[0].size // columns, columns
    return Task(
        tuple(t if t.shape == matrix else views.reshape(t, matrix) for t in tensors),
        makers=(
            partial(Bins, *common_range(case.spreads), _BINS, sides=2),
            partial(ErrorMap, matrix, case.tally.moments.max_abs, _BINS),
        ),
    )

"""--align: line the tokens up, propose pairs, judge them on trial, and keep those that stand."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from tensordiff._activations.align import pairs
from tensordiff._activations.align.alignment import Alignment, Trial
from tensordiff._activations.align.line_up import line_up
from tensordiff._activations.align.values import values_of
from tensordiff._base import keys
from tensordiff._base.errors import TensorDiffError, cause_of
from tensordiff._base.phrases import counted
from tensordiff._model.dump import Dump, Fault, Item
from tensordiff._model.pair import SIDES, Pair
from tensordiff._outcome.notices import Caution, LeftOut, Notice, Staged
from tensordiff._pairing.plan import Plan
from tensordiff._pairing.request import Request
from tensordiff._tensor.tensor import Tensor

from .case import Case

TrialRun = Callable[[Plan], Iterable[Case]]


def needs_aligning(plan: Plan, request: Request) -> bool:
    """--auto-pair knows no order, so in a trace it cannot tell where the pairs stop."""
    options = request.options
    if not (options.trace and options.auto_pair and request.expected.ordered) or options.shards:
        return options.align
    lone = (pair.expected.leaf for pair in plan.pairs if pair.expected and not pair.actual)
    return any(isinstance(leaf, Tensor) and leaf.element_type.inexact for leaf in lone)


def aligned(by_name: Plan, request: Request, try_out: TrialRun) -> Staged[Plan]:
    options, notices = request.options, list[Notice]()
    unreadable = [
        pair for pair in by_name.pairs if any(isinstance(i.leaf, Fault) for i in pair.items)
    ]
    if unreadable:  # nobody can say what they would have paired with
        return Staged(Plan(unreadable, ordered=False))
    sides = []
    for side, dump in zip(SIDES, request[:2], strict=True):
        sides.append(values_of(by_name.pairs, side, _order(dump, by_name, side, options.order)))
        if not (dump.ordered or options.order):
            text = f"{side} has no order of its own, so --align takes that of its keys; see --order"
            notices.append(Caution(text))
    if plain := sum(len(pair.items) for pair in by_name.pairs) - sum(map(len, sides)):
        notices.append(LeftOut("plain values", plain))
    try:
        lined, more = line_up(*sides)
        alignment = Alignment(lined.expected, lined.actual)
    except OSError as error:
        raise TensorDiffError(cause_of(error)) from error
    plan = Plan(list(pairs.expected_pairs(alignment)), ordered=True, positions=lined.positions)
    cases = enumerate(try_out(plan))
    alignment.settle({at: _trial(case) for at, case in cases if at in alignment.pairs})
    settled = [*pairs.expected_pairs(alignment), *pairs.actual_pairs(alignment)]
    if lined.lacking:
        settled.append(_lacking_tokens(lined.lacking, request))
    first = alignment.first_failure
    plan = plan._replace(
        pairs=settled, first_failure=None if first is None else lined.expected[first].item.key
    )
    return Staged(plan, [*notices, *more, *pairs.notices(alignment)])


def _order(dump: Dump, plan: Plan, side: str, order_file: str | None) -> Sequence[str]:
    if order_file is not None:
        return [item.key for pair in plan.pairs if (item := getattr(pair, side))]
    return list(dump.items) if dump.ordered else sorted(dump.items, key=keys.natural)


def _trial(case: Case) -> Trial:
    if case.error:
        raise TensorDiffError(case.error)
    drift = case.verdict and case.verdict.drift
    median, worst = (drift.error, drift.worst_row) if drift else (math.inf, math.inf)
    return Trial(
        not case.failed, median, worst, bool(case.tally and case.tally.nonfinite.mismatched)
    )


def _lacking_tokens(count: int, request: Request) -> Pair:
    policy = request.options.policy._replace(allow_missing=request.options.allow_missing)
    text = f"{counted(count, 'token')} that actual was never fed"
    return Pair("(tokens)", Item("(tokens)", text, None), None, policy)

"""Three plans for two runs of a model, with one judge and one blame."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property

from tensordiff._activations.align.plan import Proposal
from tensordiff._activations.align.trial import Trial
from tensordiff._activations.baseline import Baseline
from tensordiff._activations.blame import Blame, JudgedValue
from tensordiff._activations.order import in_listed_order
from tensordiff._activations.padding import read_mask, recorded_mask
from tensordiff._activations.replayed import pair_as_replayed
from tensordiff._activations.tokens import Tokens
from tensordiff._base.errors import TensorDiffError
from tensordiff._compare.case import Case
from tensordiff._compare.criteria.criterion import Setting
from tensordiff._compare.criteria.noise import Noise
from tensordiff._compare.criteria.replayed import Replayed
from tensordiff._compare.criteria.traced import Traced
from tensordiff._compare.judge import Judge
from tensordiff._compare.measure import RememberingMeasurer
from tensordiff._model.pair import Pair
from tensordiff._model.results import Divergence, Trace
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice, Staged
from tensordiff._pairing.plan import Plan, pair_by_name
from tensordiff._pairing.request import Request
from tensordiff._tensor.dtypes import Array

from .weights import Means, Mode


class Traces(Mode):
    """--trace: pairs by name, held to the noise gathered so far. The first to fail is blamed."""

    errors_travel = True

    def __init__(self, request: Request, means: Means) -> None:
        super().__init__(request, means)
        self._baseline: Baseline | None = None

    def plan(self) -> Staged[Plan]:
        plan, notices = self._in_order(pair_by_name(self.request))
        if self.request.actual.replay and not self.request.expected.replay:
            text = "actual is a replay; give it as EXPECTED to judge each module alone"
            notices = [Notice(Code.NOTE, text), *notices]
        return Staged(plan, notices)

    def _in_order(self, planned: Staged[Plan]) -> Staged[Plan]:
        if (order := self.request.options.order) is None:
            return planned
        plan, notices = in_listed_order(planned.result, order, self._means.inputs)
        return Staged(plan, [*planned.notices, *notices])

    @cached_property
    def _mask(self) -> Array | None:
        key, baseline = self.request.options.mask, self._means.baseline
        return (
            None
            if key is None
            else read_mask(key, [*self.request.dumps, *filter(None, [baseline])])
        )

    def _limits(self, setting: Setting, plan: Plan, is_trial: bool) -> Noise:
        tokens = Tokens.of(plan.pairs, plan.positions)
        if self._means.baseline and self._baseline is None:
            self._baseline = Baseline(
                self._baseline_pairs(), setting.mask, tokens, self._means.workers
            )
        return Traced(setting, tokens, plan.ordered, self._baseline, is_trial)

    def _baseline_pairs(self) -> list[Pair]:
        """The reference against the good run, paired as it is against actual."""
        assert self._means.baseline
        request = self.request._replace(actual=self._means.baseline)
        mode = type(self)(request, Means(self._means.inputs, self._means.workers))
        mode._mask = self._mask
        with closing(mode.measurer):
            return mode.plan().result.pairs

    def may_have_relatives(self, cases: Sequence[Case], plan: Plan) -> Sequence[Case]:
        diverged = [case for case in cases if case.has_diverged] if plan.ordered else []
        # An activation equals its neighbour's input without being tied to it.
        return diverged[:1] or [case for case in cases if len(case.pair.items) == 2]

    def divergences(self, cases: Sequence[Case], plan: Plan) -> tuple[Divergence, ...]:
        """The first; or where no error has travelled, the first of each module."""
        diverged = [at for at, case in enumerate(cases) if case.has_diverged]
        if not (diverged and plan.ordered):
            return ()
        blame = Blame([_as_judged_value(case) for case in cases], self.errors_travel)
        blamed, downstream = (
            (diverged[:1], len(diverged) - 1) if self.errors_travel else (diverged, 0)
        )
        by_module: dict[str | None, Divergence] = {}
        for at in blamed:
            found = blame.of(at, downstream)
            by_module.setdefault(found.module, replace(found, findings=cases[at].findings))
        return tuple(by_module.values())

    def described(self, judge: Judge, plan: Plan) -> Trace:
        assert judge.noise
        return Trace(judge.noise.precision.name, plan.ordered, aligned=self.request.options.align)


class Aligned(Traces):
    """--align: a trace whose pairs come from content and order.

    The proposed pairs are measured and judged on trial. Those that stand are judged again from the
    same measurements.
    """

    def __init__(self, request: Request, means: Means) -> None:
        # Names that are only inferred would pass for the same name, which --align takes on trust.
        options = replace(request.options, auto_pair=False)
        super().__init__(request._replace(options=options), means)
        self.measurer = RememberingMeasurer(means.workers, means.progress)

    def plan(self) -> Staged[Plan]:
        by_name, notices = super().plan()
        if unreadable := [pair for pair in by_name.pairs if any(item.error for item in pair.items)]:
            # Nobody can say what they would have paired with.
            return Staged(Plan(unreadable, ordered=False), notices)
        proposal = Proposal(by_name, self.request)
        judge = self.judge_of(proposal.on_trial, is_trial=True)
        trials = [
            _as_trial(each.case)
            for each in judge.judge_each(proposal.on_trial.pairs, self.measurer)
        ]
        plan, more = proposal.settled(trials)
        return Staged(plan, [*notices, *more])


class Replays(Traces):
    """Expected is a replay of actual, so each module is judged and blamed alone."""

    errors_travel = False

    def __init__(self, request: Request, means: Means) -> None:
        if means.baseline:
            raise TensorDiffError("--baseline has no effect on a replay, in which no noise gathers")
        super().__init__(request, means)
        assert request.expected.replay
        self._replay = request.expected.replay

    def plan(self) -> Staged[Plan]:
        return self._in_order(pair_as_replayed(self._replay, self.request))

    @cached_property
    def _mask(self) -> Array | None:
        key = self.request.options.mask
        return (
            recorded_mask(self.request.expected)
            if key is None
            else read_mask(key, self.request.dumps)
        )

    def _limits(self, setting: Setting, plan: Plan, is_trial: bool) -> Noise:
        is_torch = bool(self.request.actual.weight_types)
        return Replayed(setting, Tokens.of(plan.pairs, plan.positions), self._replay, is_torch)

    def may_have_relatives(self, cases: Sequence[Case], plan: Plan) -> Sequence[Case]:
        return ()  # each value was fed on, and so is its neighbour's too

    def described(self, judge: Judge, plan: Plan) -> Trace:
        return replace(super().described(judge, plan), aligned=True, replayed=True)


def _as_judged_value(case: Case) -> JudgedValue:
    if case.status in ("equal", "close"):
        return JudgedValue(case.pair, "good")
    return JudgedValue(case.pair, "unpaired" if case.status == "missing" else "bad")


def _as_trial(case: Case) -> Trial:
    if case.error:
        raise TensorDiffError(case.error)
    drift = case.ruling and case.ruling.drift
    return Trial(
        passed=not case.failed,
        median=drift.error if drift else math.inf,
        worst=drift.worst_row if drift else math.inf,
        is_nonfinite=bool(case.tally and case.tally.nonfinite.mismatched),
    )

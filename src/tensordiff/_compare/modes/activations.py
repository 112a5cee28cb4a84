"""Two runs of a model, paired by name or by content, with one judge and one blame."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property

from tensordiff._activations.align.plan import Proposal
from tensordiff._activations.baseline import Baseline
from tensordiff._activations.blame import Blame, JudgedValue
from tensordiff._activations.interfaces import (
    reconciled,
    without_a_cache_that_stays_inside,
    without_unrecorded_results,
)
from tensordiff._activations.limits import unit_of
from tensordiff._activations.order import in_listed_order
from tensordiff._activations.outline import Outline, callers_in, says_what_is_returned
from tensordiff._activations.padding import Padding
from tensordiff._activations.parallel.origins import with_reduced_values
from tensordiff._activations.parallel.run import OneRun, as_one_run
from tensordiff._activations.precision import Precisions
from tensordiff._activations.ties import Ties
from tensordiff._activations.travel import other_quantities
from tensordiff._activations.trial import Trial
from tensordiff._compare.case import Case
from tensordiff._compare.criteria.criterion import Setting
from tensordiff._compare.criteria.noise import Noise
from tensordiff._compare.criteria.traced import Traced
from tensordiff._compare.measure import RememberingMeasurer
from tensordiff._compare.nonfinite import fail_from_the_overflow, ruined_in_both
from tensordiff._conventions.tokens import CACHE
from tensordiff._explain.places import rank_finding
from tensordiff._model.pair import Pair, Reason
from tensordiff._model.results import Divergence, Finding, Trace
from tensordiff._options.options import SIDES
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice, Staged
from tensordiff._pairing.plan import Plan, pair_by_name
from tensordiff._pairing.request import Request
from tensordiff._tensor.tensor import Tensor

from .weights import Means, Mode

_WITHIN_EXPERTS = Reason(Code.WITHIN_EXPERTS, "values within experts, after a near tie")
_ANOTHER_QUANTITY = Reason(
    Code.ANOTHER_QUANTITY, "values that differ although everything after them agrees"
)
_SHUFFLED = Trial(passed=True, median=math.inf, worst=math.inf)


class Traces(Mode):
    """--trace: pairs by name, held to the noise gathered so far. The first to fail is blamed."""

    errors_travel = True

    def __init__(self, request: Request, means: Means) -> None:
        self._as_recorded, self._one_run = request, as_one_run(request)
        super().__init__(self._one_run.request, means)
        self._baseline: Baseline | None = None
        self._precisions: Precisions | None = None  # of the latest plan

    def plan(self) -> Staged[Plan]:
        plan, notices = self._by_name()
        if not (plan.ordered and says_what_is_returned(plan.pairs)):
            return Staged(plan, notices)  # any value may be a result, so all must agree
        return Staged(self._after_a_trial(plan.with_pairs(reconciled(plan.pairs))), notices)

    def _by_name(self) -> Staged[Plan]:
        plan, notices = self._in_order(pair_by_name(self.request))
        plan = plan.with_pairs(without_unrecorded_results(plan.pairs, self.request.dumps))
        if self.request.actual.replay and not self.request.expected.replay:
            text = "actual is a replay; give it as EXPECTED to judge each module alone"
            notices = [Notice(Code.NOTE, text), *notices]
        return Staged(plan, [*self._one_run.notices, *notices])

    def _on_trial(self, plan: Plan, pairs: Sequence[Pair]) -> tuple[list[Trial], Ties]:
        """How these of its pairs come out, and the near ties that were found on the way."""
        self._remember_measurements()
        judge = self.judge_of(plan, is_trial=True)
        cases = (each.case for each in judge.judge_each(pairs, self.measurer))
        trials = list(map(_as_trial, cases))
        assert judge.noise
        return trials, judge.noise.ties

    def _remember_measurements(self) -> None:
        if not isinstance(self.measurer, RememberingMeasurer):
            self.measurer = RememberingMeasurer(self._means.workers, self._means.progress)

    def _after_a_trial(self, plan: Plan) -> Plan:
        """Sets aside what fails and is no fault. Only the later values can show that."""
        pairs = [p for p in plan.pairs if len(p.items) == 2 and not (p.set_aside or p.by_rank)]
        trials, ties = self._on_trial(plan, pairs)
        aside = {p.key: _WITHIN_EXPERTS for p in plan.pairs if ties.is_within_experts(p)}
        if self.errors_travel:
            judged = [each for each in zip(pairs, trials, strict=True) if each[0].key not in aside]
            forgiven = other_quantities(judged, callers_in(plan.pairs))
            aside |= dict.fromkeys(forgiven, _ANOTHER_QUANTITY)
        return plan.with_pairs(_set_aside(plan.pairs, aside))

    def _in_order(self, planned: Staged[Plan]) -> Staged[Plan]:
        if (order := self.request.options.order) is None:
            return planned
        plan, notices = in_listed_order(planned.result, order, self._means.inputs)
        return Staged(plan, [*planned.notices, *notices])

    @cached_property
    def _padding(self) -> Padding | None:
        if (key := self.request.options.mask) is None:
            return Padding.recorded(self.request.expected)
        return Padding.given(key, [*self.request.dumps, *filter(None, [self._means.baseline])])

    def _setting(self, plan: Plan) -> Setting:
        # Where tokens were lined up, their padding is gone.
        is_lined_up = plan.positions is not None and self.request.options.mask is None
        self._precisions = precisions = Precisions(
            plan.pairs, plan.ordered, self._as_recorded.dumps, self.request.options.precision
        )
        return Setting(self.request.options, None if is_lined_up else self._padding, precisions)

    def _limits(self, setting: Setting, plan: Plan, is_trial: bool) -> Noise:
        outline = Outline(plan.pairs, plan.ordered, plan.positions)
        if self._means.baseline and self._baseline is None:
            assert setting.precisions
            unit, workers = unit_of(setting.precisions.of_the_run.eps), self._means.workers
            pairs = self._baseline_pairs()
            self._baseline = Baseline(pairs, setting.padding, outline.tokens, unit, workers)
        return Traced(setting, outline, self._baseline, is_trial)

    def _baseline_pairs(self) -> list[Pair]:
        """The reference against the good run, paired as it is against actual."""
        assert self._means.baseline
        request = as_one_run(self._as_recorded._replace(actual=self._means.baseline)).request
        request = request._replace(options=self.request.options)
        mode = type(self)(request, Means(self._means.inputs, self._means.workers))
        mode._padding = self._padding
        with closing(mode):
            return mode.plan().result.pairs

    def may_have_relatives(self, cases: Sequence[Case], plan: Plan) -> Sequence[Case]:
        diverged = [case for case in cases if case.has_diverged] if plan.ordered else []
        # An activation equals its neighbour's input without being tied to it.
        return diverged[:1] or [case for case in cases if len(case.pair.items) == 2]

    def divergences(self, cases: Sequence[Case], plan: Plan) -> tuple[Divergence, ...]:
        """The first; or where no error has travelled, the first of each module."""
        if not (plan.ordered and any(case.has_diverged for case in cases)):
            return ()
        ruined = ruined_in_both(cases)
        if self.errors_travel:
            fail_from_the_overflow(cases, ruined)
        diverged = [at for at, case in enumerate(cases) if case.has_diverged]
        values = [as_judged_value(case, case.pair.key in ruined) for case in cases]
        blame = Blame(values, callers_in(plan.pairs), self.errors_travel)
        blamed, downstream = (
            (diverged[:1], len(diverged) - 1) if self.errors_travel else (diverged, 0)
        )
        by_module: dict[str | None, Divergence] = {}
        for at in blamed:
            if by_module and CACHE.search(cases[at].pair.key):
                continue  # it only holds what a faulty module put there
            found = blame.of(at, downstream)
            cases[at].findings += tuple(_parts_off(cases[at], self._one_run))
            by_module.setdefault(found.module, replace(found, findings=cases[at].findings))
        return tuple(by_module.values())

    def described(self, plan: Plan) -> Trace:
        assert self._precisions
        return Trace(
            self._precisions.of_the_run.name, plan.ordered, aligned=self.request.options.align
        )


class Aligned(Traces):
    """--align: a trace whose pairs come from content and order.

    The proposed pairs are measured and judged on trial. Those that stand are judged again from the
    same measurements.
    """

    def __init__(self, request: Request, means: Means) -> None:
        # Names that are only inferred would pass for the same name, which --align takes on trust.
        options = replace(request.options, auto_pair=False)
        super().__init__(request._replace(options=options), means)

    def plan(self) -> Staged[Plan]:
        by_name, notices = self._by_name()
        if unreadable := [pair for pair in by_name.pairs if any(item.error for item in pair.items)]:
            # Nobody can say what they would have paired with.
            return Staged(Plan(unreadable, ordered=False), notices)
        pairs = without_a_cache_that_stays_inside(by_name.pairs, self.request.actual)
        proposal = Proposal(by_name.with_pairs(pairs), self.request)
        pairs = proposal.on_trial.pairs
        trials, ties = self._on_trial(proposal.on_trial, pairs)
        aside = {p.key: _WITHIN_EXPERTS for p in pairs if p.actual and ties.is_within_experts(p)}
        trials = [
            _SHUFFLED if pair.key in aside else trial
            for pair, trial in zip(pairs, trials, strict=True)
        ]
        plan, more = proposal.settled(trials)
        pairs = with_reduced_values(plan.pairs, self._one_run.origins.get("actual", {}))
        return Staged(plan.with_pairs(_set_aside(pairs, aside)), [*notices, *more])


def _parts_off(case: Case, run: OneRun) -> Iterator[Finding]:
    """Which ranks or micro-batches of a joined value differ."""
    pair, drift = case.pair, case.ruling and case.ruling.drift
    for side, item, other in zip(SIDES, pair.items, pair.items[::-1], strict=False):
        origin = run.origins.get(side, {}).get(item.key) if pair.tensors else None
        if origin is None or not origin.pieces[1:]:
            continue
        is_turned = any(step.kind == "permuted" for each in pair.items for step in each.transforms)
        partner = origin.partner or (None if is_turned else other.leaf)
        if isinstance(partner, Tensor):
            if off := origin.parts_off(partner, drift.limit if drift else 0.0):
                yield rank_finding(off, len(origin.names), f" of {side}", origin.noun)


def as_judged_value(case: Case, is_ruined: bool = False) -> JudgedValue:
    if case.status in ("equal", "close"):
        return JudgedValue(case.pair, "good", is_ruined)
    return JudgedValue(case.pair, "unpaired" if case.status == "missing" else "bad", is_ruined)


def _set_aside(pairs: Sequence[Pair], reasons: Mapping[str, Reason]) -> list[Pair]:
    return [p._replace(set_aside=reasons[p.key]) if p.key in reasons else p for p in pairs]


def _as_trial(case: Case) -> Trial:
    ruling, drift = case.ruling, case.ruling and case.ruling.drift
    exact = 0.0 if case.status == "equal" else math.inf
    return Trial(
        passed=not case.failed,
        median=drift.error if drift else exact,
        worst=drift.worst_row if drift else math.inf,
        is_nonfinite=bool(case.tally and case.tally.nonfinite.mismatched),
        is_gross=ruling.is_gross if ruling else case.error is None,
        unit=ruling.unit if ruling else 0.0,
    )

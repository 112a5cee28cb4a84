"""The plain comparison, on which the other modes build."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tensordiff._base.progress import Progress, no_progress
from tensordiff._base.records import NamedTuple
from tensordiff._compare.case import Case
from tensordiff._compare.criteria.criterion import Setting
from tensordiff._compare.judge import Judge
from tensordiff._compare.logits import LogitsFinder
from tensordiff._compare.measure import Measurer
from tensordiff._model.dump import Dump
from tensordiff._model.results import Divergence, Trace
from tensordiff._outcome.notices import Notice, Staged
from tensordiff._pairing.plan import Plan, pair_by_name
from tensordiff._pairing.request import Request
from tensordiff._scan.jobs import Workers
from tensordiff._storage.inputs import Inputs

if TYPE_CHECKING:
    from tensordiff._compare.criteria.noise import Noise


class Means(NamedTuple):
    """What a comparison works with, beside its request."""

    inputs: Inputs
    workers: Workers
    progress: Progress = no_progress
    with_pictures: bool = False
    baseline: Dump | None = None


class Mode:
    """Pairs by name, each held to a tolerance. No pair is blamed for another."""

    # Whether the pairs after the first failure only echo it.
    errors_travel = False

    def __init__(self, request: Request, means: Means) -> None:
        self.request, self._means = request, means
        self.measurer = Measurer(means.workers, means.progress)

    def close(self) -> None:
        self.measurer.close()

    def plan(self) -> Staged[Plan]:
        return pair_by_name(self.request)

    def second_opinion(self) -> Mode | None:
        """Another way to judge the same inputs, which can only fail them."""
        return None

    def judge_of(self, plan: Plan, is_trial: bool = False) -> Judge:
        setting = self._setting(plan)
        logits = LogitsFinder(setting.options, plan.pairs, self._means.inputs)
        if is_trial:
            logits = logits.without_gates()
        noise = self._limits(setting, plan, is_trial)
        return Judge(self.request, setting, logits, noise, self._means.with_pictures)

    def _setting(self, plan: Plan) -> Setting:
        return Setting(self.request.options)

    def _limits(self, setting: Setting, plan: Plan, is_trial: bool) -> Noise | None:
        return None

    def may_have_relatives(self, cases: Sequence[Case], plan: Plan) -> Sequence[Case]:
        """The cases for which a swap or a tie with another key would mean something."""
        return cases

    def with_causes(self, notices: list[Notice], cases: Sequence[Case]) -> list[Notice]:
        """All that has been said, after what went wrong first."""
        if not any(case.failed and "/" in case.pair.key for case in cases):
            return notices
        from tensordiff._compare.checkpoints import where_checkpoints_part

        return [*where_checkpoints_part(cases), *notices]

    def divergences(self, cases: Sequence[Case], plan: Plan) -> tuple[Divergence, ...]:
        return ()

    def described(self, plan: Plan) -> Trace | None:
        return None

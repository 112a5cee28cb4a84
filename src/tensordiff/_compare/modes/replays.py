"""Expected is a replay of actual: each module is judged alone, and then the two whole runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tensordiff._activations.outline import Outline
from tensordiff._activations.replayed import as_untouched, pair_as_replayed
from tensordiff._base.errors import TensorDiffError
from tensordiff._compare.case import Case
from tensordiff._compare.criteria.criterion import Setting
from tensordiff._compare.criteria.noise import Noise
from tensordiff._compare.criteria.replayed import Replayed
from tensordiff._model.dump import Replay
from tensordiff._model.results import Trace
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice, Staged
from tensordiff._pairing.plan import Plan
from tensordiff._pairing.request import Request

from .activations import Traces
from .weights import Means, Mode


class Replays(Traces):
    """Expected is a replay of actual, so each module is judged and blamed alone."""

    errors_travel = False

    def __init__(self, request: Request, means: Means) -> None:
        if means.baseline:
            raise TensorDiffError(
                "--baseline has no effect on a replay, since errors do not accumulate there"
            )
        super().__init__(request, means)
        assert request.expected.replay
        self._replay = request.expected.replay

    def plan(self) -> Staged[Plan]:
        plan, notices = self._in_order(pair_as_replayed(self._replay, self.request))
        if not self._has_an_untouched_run:
            text = (
                "this replay was made by an earlier release, which did not save the reference's"
                " ordinary run; replay again"
            )
            notices = [*notices, Notice(Code.NO_UNTOUCHED_RUN, text, label="the replay is too old")]
        return Staged(self._after_a_trial(plan), notices)

    @property
    def _has_an_untouched_run(self) -> bool:
        return any(link.untouched is not None for link in self._replay.links.values())

    def second_opinion(self) -> Mode | None:
        if not self._has_an_untouched_run:
            return None
        return UntouchedRuns(self.request, self._means, self._replay)

    def _limits(self, setting: Setting, plan: Plan, is_trial: bool) -> Noise:
        is_torch = bool(self.request.actual.weight_types)
        return Replayed(
            setting, Outline(plan.pairs, plan.ordered, plan.positions), self._replay, is_torch
        )

    def may_have_relatives(self, cases: Sequence[Case], plan: Plan) -> Sequence[Case]:
        return ()  # each value was fed on, and so is its neighbour's too

    def described(self, plan: Plan) -> Trace:
        return replace(super().described(plan), aligned=True, replayed=True)


class UntouchedRuns(Traces):
    """A trace of actual against what the reference computed when nothing was overwritten.

    Errors that are too small in each module may add up, and a wrong value that is fed to both sides
    looks right from there on.
    """

    def __init__(self, request: Request, means: Means, replay: Replay) -> None:
        super().__init__(request, means)
        self._replay = replay

    def plan(self) -> Staged[Plan]:
        plan, notices = self._in_order(pair_as_replayed(self._replay, self.request))
        plan = plan._replace(pairs=list(as_untouched(plan.pairs, self._replay)))
        text = "each module agrees when it is fed the same inputs, but the two whole runs differ"
        return Staged(self._after_a_trial(plan), [Notice(Code.NOTE, text), *notices])

    def described(self, plan: Plan) -> Trace:
        return replace(super().described(plan), aligned=True)

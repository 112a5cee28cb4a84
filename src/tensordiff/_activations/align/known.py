"""What the trial of the proposed pairs has shown: which are good, and what they vouch for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from tensordiff._activations.relations import differ_by_a_bias
from tensordiff._activations.trial import Trial

from .anchors import Anchors
from .flow import Flow
from .proposal import Matching
from .samples import Likeness

SLACK = 3  # good pairs that may lie on the wrong side of a value: k and v may come before q


class Known:
    """Values are given by their places in expected. `pairs` changes as they are settled."""

    def __init__(self, proposal: Matching, trials: Mapping[int, Trial]) -> None:
        runs = self.runs = proposal.runs
        self.expected, self.actual, self.trials = runs.expected, runs.actual, trials
        self.pairs = dict(proposal.pairs)
        self.matching = Matching(runs, self.pairs)
        # The error of each pair that passed, and could not have by chance.
        self.good = {
            at: trial.worst
            for at, trial in trials.items()
            if trial.passed and at in self.expected.distinctive and self.expected[at].is_float
        }
        in_order = [(at, self.pairs[at].actual) for at in sorted(self.good)]
        self.anchors = Anchors(in_order, len(self.actual))
        self._check_plain_last_results()
        self.flow = Flow(self.expected.values, self.expected.originals)
        self.downstream = self.flow.downstream_errors(self.good)
        # By the patterns of both keys: one good pair, and in how many layers they passed.
        self.example = {self.patterns(self.pairs[at]): self.pairs[at] for at in self.good}
        self.passed = Counter(self.patterns(self.pairs[at]) for at in self.good)
        self.but_for_a_bias = Counter[tuple[str, str]]()
        self.get_a_bias_later: dict[int, int] = {}  # with the value of actual that lacks it

    def _check_plain_last_results(self) -> None:
        """One with few distinct values may agree by chance, so its partner must be in its place."""
        for at in (self.runs.results & self.pairs.keys()) - self.good.keys():
            pair, trial = self.pairs[at], self.trials[at]
            if not trial.passed:
                continue
            is_in_place = pair.actual in self.anchors.gap(at) or pair.actual in self.actual.results
            if is_in_place or self.runs.has_same_name(pair):
                self.good[at] = trial.worst
            else:
                del self.pairs[at]

    def patterns(self, pair: Likeness) -> tuple[str, str]:
        return self.expected[pair.expected].pattern, self.actual[pair.actual].pattern

    def differ_by_a_bias(self, pair: Likeness) -> bool:
        expected, actual = self.expected[pair.expected].tensor, self.actual[pair.actual].tensor
        is_alike = not pair.is_turned and expected.shape[-1:] == actual.shape[-1:]
        return is_alike and differ_by_a_bias(expected, actual)

    def is_its_node(self, in_expected: int, in_actual: int) -> bool:
        """Whether an exporter made that value of the module that returned this one."""
        call, node = self.expected[in_expected].call, self.actual[in_actual].call
        if not (call and node and call.module and (call.role, node.role) == ("output", "inner")):
            return False
        return f".{node.module}".endswith(f".{call.module}")

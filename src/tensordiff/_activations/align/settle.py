"""Once the proposed pairs are judged, settles which of them stand, and where the port went wrong.

A pair that failed is either a fault or two different quantities, such as a product before and after
its bias. What tells them apart is whether later values that depend on it are good. The constants
were set on the ports of benchmarks/ports.py.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from tensordiff._activations.relations import differ_by_a_bias
from tensordiff._activations.trial import Trial
from tensordiff._tensor.boxes import Shape

from .anchors import Anchors
from .flow import Flow
from .proposal import BY_PLACE, Matching
from .samples import Likeness
from .values import are_named_alike

# A later value that is this many times as exact as a miss cannot have been computed from it.
_CLEARLY_BETTER = 30.0
_ANOTHER_QUANTITY = 0.3  # median row error; a fault this large would not leave later values good
_UNDONE = 4.0  # times as exact as a value that lacks its bias
_ONE_LAYER = 32  # values, at most
_SLACK = 3  # good pairs that may lie on the wrong side of a value: k and v may come before q
_USUALLY = 4  # times as many layers in which a value pairs as in which it does not
_SHOWS_ALL = (
    0.9  # values of the port for each of the reference's; with so many it hides next to none
)


class Alignment(NamedTuple):
    """Values are given by their places in expected."""

    matching: Matching
    anchors: Anchors
    first_failure: int | None
    required: set[int]  # they fail though they have no partner
    dismissed: list[int]  # they resemble a value, or share its name, and are another quantity
    not_returned: set[int]  # results that actual may be meant to lack


def settle(
    proposal: Matching, trials: Mapping[int, Trial], other_quantities: set[str]
) -> Alignment:
    """Values of the same name are `other_quantities` only by the rule of a trace."""
    return _Settling(proposal, trials, other_quantities).run()


class _Settling:
    def __init__(
        self, proposal: Matching, trials: Mapping[int, Trial], other_quantities: set[str]
    ) -> None:
        self._other_quantities = other_quantities
        runs = self._runs = proposal.runs
        self._expected, self._actual, self._trials = runs.expected, runs.actual, trials
        self._pairs = dict(proposal.pairs)
        self._matching = Matching(runs, self._pairs)
        self._required: set[int] = set()
        self._dismissed: list[int] = []
        self._but_for_a_bias = Counter[tuple[str, str]]()  # by patterns, as `_passed`
        # The error of each pair that passed, and could not have by chance.
        self._good = {
            at: trial.worst
            for at, trial in trials.items()
            if trial.passed and at in self._expected.distinctive and self._expected[at].is_float
        }
        in_order = [(at, self._pairs[at].actual) for at in sorted(self._good)]
        self._anchors = Anchors(in_order, len(self._actual))
        self._check_plain_last_results()
        self._flow = Flow(self._expected.values, self._expected.originals)
        self._downstream = self._flow.downstream_errors(self._good)
        # By the patterns of both keys: one good pair, and in how many layers they passed.
        self._example = {self._patterns(self._pairs[at]): self._pairs[at] for at in self._good}
        self._passed = Counter(self._patterns(self._pairs[at]) for at in self._good)

    def _check_plain_last_results(self) -> None:
        """One with few distinct values may agree by chance, so its partner must be in its place."""
        for at in (self._runs.results & self._pairs.keys()) - self._good.keys():
            pair, trial = self._pairs[at], self._trials[at]
            if not trial.passed:
                continue
            is_in_place = (
                pair.actual in self._anchors.gap(at) or pair.actual in self._actual.results
            )
            if is_in_place or self._runs.has_same_name(pair):
                self._good[at] = trial.worst
            else:
                del self._pairs[at]

    def _patterns(self, pair: Likeness) -> tuple[str, str]:
        return self._expected[pair.expected].pattern, self._actual[pair.actual].pattern

    def run(self) -> Alignment:
        failures = self._keep_only_faults()
        unpaired = sorted(self._expected.distinctive - self._pairs.keys())
        lone = [at for at in unpaired if self._expected[at].is_float]
        # By pattern, how many values have no partner though what follows them is good.
        unexposed = Counter(self._expected[at].pattern for at in lone if at in self._downstream)
        for (pattern, _), layers in self._but_for_a_bias.items():
            unexposed[pattern] -= layers
        failures += self._pair_as_in_other_layers(lone, unexposed)
        not_returned = set()
        for at in sorted(self._runs.results - self._pairs.keys()):
            if self._is_left_out_by_design(at):
                not_returned.add(at)
            else:
                self._require(at)
                failures.append(self._with_its_first_copy(at))
        first = None
        if failures:
            first = self._where_pairs_stopped(min(failures), lone, unexposed)
            self._require(first)
        return Alignment(
            self._matching, self._anchors, first, self._required, self._dismissed, not_returned
        )

    def _with_its_first_copy(self, result: int) -> int:
        """The module that made a wrong result is at fault, unless its own value has a partner."""
        first = self._expected.first_copies[result]
        if first in self._pairs or result not in self._pairs:
            return result
        self._pairs[first] = self._pairs[result]._replace(expected=first)
        return first

    def _keep_only_faults(self) -> list[int]:
        """Parts the pairs that failed and are different quantities. Returns the others."""
        failed = [at for at in sorted(self._pairs) if not self._trials[at].passed]
        missed = Counter(self._patterns(self._pairs[at]) for at in failed if at in self._downstream)
        for at in failed:
            if not self._is_a_fault(self._pairs[at], missed[self._patterns(self._pairs[at])]):
                del self._pairs[at]
        return [at for at in failed if at in self._pairs]

    def _is_a_fault(self, pair: Likeness, misses: int) -> bool:
        """`misses` counts the layers in which such a pair failed, and what followed was good."""
        at, passes = pair.expected, self._passed[self._patterns(pair)]
        if at in self._runs.results:
            return True
        if self._runs.has_same_name(pair):
            is_a_mask = (
                at not in self._expected.distinctive and self._expected[at].is_further_argument
            )
            if is_a_mask and at in self._downstream:
                return False  # of another spelling
            if self._expected[at].key in self._other_quantities:
                self._dismissed.append(at)
            return self._expected[at].key not in self._other_quantities
        if pair.actual not in self._anchors.gap(at, _SLACK):
            return False
        if at not in self._downstream or not self._expected[at].is_float:
            return True
        if self._gets_its_bias_later(pair):
            self._but_for_a_bias[self._patterns(pair)] += 1
            self._dismissed.append(at)
            return False
        if passes >= misses or self._is_its_last_node(pair):
            return True
        return pair.actual in self._anchors.gap(at) and self._is_only_diluted(pair)

    def _gets_its_bias_later(self, pair: Likeness) -> bool:
        """A fused operation adds the bias of the product before it, so what follows is exact."""
        is_undone = self._trials[pair.expected].worst > _UNDONE * self._downstream[pair.expected]
        return is_undone and self._differ_by_a_bias(pair)

    def _differ_by_a_bias(self, pair: Likeness) -> bool:
        expected, actual = self._expected[pair.expected].tensor, self._actual[pair.actual].tensor
        is_alike = not pair.is_turned and expected.shape[-1:] == actual.shape[-1:]
        return is_alike and differ_by_a_bias(expected, actual)

    def _is_only_diluted(self, pair: Likeness) -> bool:
        """Whether the good values after a miss may still hold its error."""
        trial, later_error = self._trials[pair.expected], self._downstream[pair.expected]
        if trial.median <= _ANOTHER_QUANTITY and trial.worst < _CLEARLY_BETTER * later_error:
            return True
        if trial.worst < _CLEARLY_BETTER**2 * later_error:
            self._dismissed.append(pair.expected)  # near enough to be worth a note
        return False

    def _is_its_node(self, in_expected: int, in_actual: int) -> bool:
        """Whether an exporter made that value of the module that returned this one."""
        call, node = self._expected[in_expected].call, self._actual[in_actual].call
        if not (call and node and call.module and (call.role, node.role) == ("output", "inner")):
            return False
        return f".{node.module}".endswith(f".{call.module}")

    def _is_its_last_node(self, pair: Likeness) -> bool:
        is_sole_result = self._expected[pair.expected].key.endswith("output")
        if not (is_sole_result and self._is_its_node(pair.expected, pair.actual)):
            return False
        following = pair.actual + 1
        return following == len(self._actual) or not self._is_its_node(pair.expected, following)

    def _free_partners(self, at: int, taken: set[int], slack: int = 0) -> Iterator[int]:
        """The values of actual that could be its partner, those in its own gap first."""
        gap = self._anchors.gap(at)
        around = (other for other in self._anchors.gap(at, slack) if other not in gap)
        for other in itertools.chain(gap, around if slack else ()):
            is_free = other in self._actual.samples and other not in taken
            if (
                is_free
                and self._runs.could_pair(at, other)
                and self._runs.may_go_by_content(at, other)
            ):
                yield other

    def _pair_by_place(self, in_expected: int, in_actual: int) -> None:
        """With the order of axes that the like values of other layers have."""
        pair = Likeness(BY_PLACE, in_expected, in_actual)
        example = self._example.get(self._patterns(pair))
        if example and self._shapes(example) == self._shapes(pair):
            pair = pair._replace(
                expected_axes=example.expected_axes, actual_axes=example.actual_axes
            )
        self._pairs[in_expected] = pair

    def _shapes(self, pair: Likeness) -> tuple[Shape, Shape]:
        return self._expected[pair.expected].tensor.shape, self._actual[pair.actual].tensor.shape

    def _pair_as_in_other_layers(self, lone: list[int], unexposed: Counter[str]) -> list[int]:
        """A value that pairs in the other layers has a partner here too, however unlike."""
        layers_of = self._passed + self._but_for_a_bias
        usual = {
            pattern: (partner, n) for (pattern, partner), n in reversed(layers_of.most_common())
        }
        passed_as = Counter(partner for _, partner in self._passed)
        first_paired: dict[str, int] = {}
        for at in sorted(self._good, reverse=True):
            first_paired[self._expected[at].pattern] = at
        taken, paired, seen = self._matching.taken, [], set()
        for at in lone:
            pattern = self._expected[at].pattern
            wanted, layers = usual.get(pattern, ("", 0))
            # After a fault, the later layers may pair no more.
            is_first_gap = pattern not in seen and first_paired.get(pattern, at) < at
            seen.add(pattern)
            if layers < (2 if is_first_gap else max(2, _USUALLY * (unexposed[pattern] - 1) + 2)):
                continue
            free = list(self._free_partners(at, taken))
            # Keys that only count their values say nothing, so the first must be the one.
            fit = free[:1] if passed_as[wanted] > 1 else free
            other = next((each for each in fit if self._actual[each].pattern == wanted), None)
            if other is not None and not self._differ_by_a_bias(Likeness(BY_PLACE, at, other)):
                self._pair_by_place(at, other)
                taken.add(other)
                paired.append(at)
        return paired

    def _is_left_out_by_design(self, result: int) -> bool:
        """Whether actual got to its end, and has nothing left that could stand for this result."""
        value, taken = self._expected[result], self._matching.taken
        if value.is_gradient:
            return next(self._free_partners(result, taken), None) is None
        of_its_call = (
            at for at in self._expected.results if self._expected[at].model_call == value.model_call
        )
        if not any(at in self._pairs and self._expected[at].tensor.size > 1 for at in of_its_call):
            return False
        if self._runs.actual_tells_results:
            return taken.issuperset(self._actual.results)
        return next(self._free_partners(result, taken), None) is None

    def _where_pairs_stopped(self, failure: int, lone: list[int], unexposed: Counter[str]) -> int:
        """After a gross fault values stop pairing, so it may lie before the first pair that failed.

        It is at the first value without a partner that the port would have shown.
        """
        # What passes after a failure does so by dilution, and clears nothing.
        earlier = {at: error for at, error in self._good.items() if at < failure}
        cleared, call = self._flow.downstream_errors(earlier), self._expected[failure].model_call
        suspects = [
            at
            for at in lone
            if at < failure and at not in cleared and self._expected[at].model_call == call
        ]
        hidden = unexposed.copy()
        hidden.subtract(self._expected[at].pattern for at in suspects if at in self._downstream)
        shown, taken = (
            Counter(self._expected[at].pattern for at in self._pairs),
            self._matching.taken,
        )
        shows_all = len(self._actual.distinctive) >= _SHOWS_ALL * len(self._expected.distinctive)
        by_name = self._partners_by_name(suspects, taken)
        taken |= set(by_name.values())
        for at in suspects:
            pattern = self._expected[at].pattern
            if at in by_name:
                self._pair_by_place(at, by_name[at])
            if at in by_name or shown[pattern] > hidden[pattern]:
                return at
            if (shows_all or self._ends_a_layer(at, taken)) and not hidden[pattern]:
                if next(self._free_partners(at, taken, _SLACK), None) is not None:
                    return at
        return failure

    def _partners_by_name(self, lone: list[int], taken: set[int]) -> dict[int, int]:
        """For values that are wrong in every layer, so that no other layer shows their partner."""
        found = {}
        for at in lone[:_ONE_LAYER]:
            free = self._free_partners(at, taken, _SLACK)
            alike = (
                other for other in free if are_named_alike(self._expected[at], self._actual[other])
            )
            if (other := next(alike, None)) is not None:
                found[at] = other
        return found

    def _ends_a_layer(self, at: int, taken: set[int]) -> bool:
        """A port that has any value of its size for each layer will have the layer's result."""
        if at not in self._layer_results:
            return False
        free = self._free_partners(at, taken, _SLACK)
        return any(self._actual[other].layer == self._expected[at].layer for other in free)

    @cached_property
    def _layer_results(self) -> set[int]:
        values = zip(self._expected.values, self._expected.originals, strict=True)
        return {original for value, original in values if value.is_a_layers_result}

    def _require(self, at: int) -> None:
        """Pairs it with the likeliest value in its place, so that the report names both sides."""
        if at in self._pairs:
            return
        value, is_last = self._expected[at], at in self._runs.results
        free = [
            other
            for other in self._free_partners(at, self._matching.taken, 0 if is_last else _SLACK)
            if self._actual[other].model_call in (value.model_call, "")
        ]

        def rank(other: int) -> tuple[bool, int, bool]:
            has_other_name = (at, other) not in self._runs.same_names
            # A module's result is the last of the nodes that an exporter made of it.
            lateness = other if is_last or self._is_its_node(at, other) else 0
            is_unusual = not self._passed[value.pattern, self._actual[other].pattern]
            return has_other_name, -lateness, is_unusual

        if free and at in self._expected.distinctive:
            self._pair_by_place(at, min(free, key=rank))
        else:
            self._required.add(at)

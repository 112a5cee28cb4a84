"""A value without a partner is either unexposed, or so wrong that nothing resembles it."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from functools import cached_property

from tensordiff._tensor.boxes import Shape

from .known import SLACK, Known
from .proposal import BY_PLACE
from .samples import Likeness
from .values import are_named_alike

_ONE_LAYER = 32  # values, at most
_USUALLY = 4  # times as many layers in which a value pairs as in which it does not
# Values of the port for each of the reference's. With so many, it hides next to none.
_SHOWS_ALL = 0.9


class Gaps:
    def __init__(self, known: Known) -> None:
        self._known, self._runs, self._pairs = known, known.runs, known.pairs
        self._expected, self._actual = known.expected, known.actual
        self.required: set[int] = set()
        self._without_a_bias = set(known.get_a_bias_later.values())
        unpaired = sorted(known.expected.distinctive - known.pairs.keys())
        floats = (at for at in unpaired if known.expected[at].is_float)
        self._lone = [at for at in floats if at not in known.get_a_bias_later]
        # By pattern, how many values have no partner though what follows them is good.
        self._unexposed = Counter(
            known.expected[at].pattern for at in self._lone if at in known.downstream
        )

    def with_its_first_copy(self, result: int) -> int:
        """The module that made a wrong result is at fault, unless its own value has a partner."""
        first = self._expected.first_copies[result]
        if first in self._pairs or result not in self._pairs:
            return result
        self._pairs[first] = self._pairs[result]._replace(expected=first)
        return first

    def _free_partners(self, at: int, taken: set[int], slack: int = 0) -> Iterator[int]:
        """The values of actual that could be its partner, those in its own gap first."""
        gap = self._known.anchors.gap(at)
        around = (other for other in self._known.anchors.gap(at, slack) if other not in gap)
        for other in itertools.chain(gap, around if slack else ()):
            is_free = other in self._actual.samples and other not in taken
            is_free = is_free and other not in self._without_a_bias
            if (
                is_free
                and self._runs.could_pair(at, other)
                and self._runs.may_go_by_content(at, other)
            ):
                yield other

    def _pair_by_place(self, in_expected: int, in_actual: int) -> None:
        """With the order of axes that the like values of other layers have."""
        pair = Likeness(BY_PLACE, in_expected, in_actual)
        example = self._known.example.get(self._known.patterns(pair))
        if example and self._shapes(example) == self._shapes(pair):
            pair = pair._replace(
                expected_axes=example.expected_axes, actual_axes=example.actual_axes
            )
        self._pairs[in_expected] = pair

    def _shapes(self, pair: Likeness) -> tuple[Shape, Shape]:
        return self._expected[pair.expected].tensor.shape, self._actual[pair.actual].tensor.shape

    def pair_as_in_other_layers(self) -> list[int]:
        """A value that pairs in the other layers has a partner here too, however unlike."""
        layers_of = self._known.passed + self._known.but_for_a_bias
        usual = {
            pattern: (partner, n) for (pattern, partner), n in reversed(layers_of.most_common())
        }
        passed_as = Counter(partner for _, partner in self._known.passed)
        first_paired: dict[str, int] = {}
        for at in sorted(self._known.good, reverse=True):
            first_paired[self._expected[at].pattern] = at
        taken, paired, seen = self._known.matching.taken, [], set()
        for at in self._lone:
            pattern = self._expected[at].pattern
            wanted, layers = usual.get(pattern, ("", 0))
            # After a fault, the later layers may pair no more.
            is_first_gap = pattern not in seen and first_paired.get(pattern, at) < at
            seen.add(pattern)
            if layers < (
                2 if is_first_gap else max(2, _USUALLY * (self._unexposed[pattern] - 1) + 2)
            ):
                continue
            free = list(self._free_partners(at, taken))
            # Keys that only count their values say nothing, so the first must be the one.
            fit = free[:1] if passed_as[wanted] > 1 else free
            other = next((each for each in fit if self._actual[each].pattern == wanted), None)
            if other is not None and not self._known.differ_by_a_bias(
                Likeness(BY_PLACE, at, other)
            ):
                self._pair_by_place(at, other)
                taken.add(other)
                paired.append(at)
        return paired

    def is_left_out_by_design(self, result: int) -> bool:
        """Whether actual got to its end, and has nothing left that could stand for this result."""
        value, taken = self._expected[result], self._known.matching.taken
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

    def where_pairs_stopped(self, failure: int) -> int:
        """After a gross fault values stop pairing, so it may lie before the first pair that failed.

        It is at the first value without a partner that the port would have shown.
        """
        # What passes after a failure does so by dilution, and clears nothing.
        earlier = {at: error for at, error in self._known.good.items() if at < failure}
        cleared, call = (
            self._known.flow.downstream_errors(earlier),
            self._expected[failure].model_call,
        )
        suspects = [
            at
            for at in self._lone
            if at < failure and at not in cleared and self._expected[at].model_call == call
        ]
        hidden = self._unexposed.copy()
        hidden.subtract(
            self._expected[at].pattern for at in suspects if at in self._known.downstream
        )
        shown, taken = (
            Counter(self._expected[at].pattern for at in self._pairs),
            self._known.matching.taken,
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
                if next(self._free_partners(at, taken, SLACK), None) is not None:
                    return at
        return failure

    def _partners_by_name(self, lone: list[int], taken: set[int]) -> dict[int, int]:
        """For values that are wrong in every layer, so that no other layer shows their partner."""
        found = {}
        for at in lone[:_ONE_LAYER]:
            free = self._free_partners(at, taken, SLACK)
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
        free = self._free_partners(at, taken, SLACK)
        return any(self._actual[other].layer == self._expected[at].layer for other in free)

    @cached_property
    def _layer_results(self) -> set[int]:
        values = zip(self._expected.values, self._expected.originals, strict=True)
        return {original for value, original in values if value.is_a_layers_result}

    def require(self, at: int) -> None:
        """Pairs it with the likeliest value in its place, so that the report names both sides."""
        if at in self._pairs:
            return
        value, is_last = self._expected[at], at in self._runs.results
        free = [
            other
            for other in self._free_partners(
                at, self._known.matching.taken, 0 if is_last else SLACK
            )
            if self._actual[other].model_call in (value.model_call, "")
        ]

        def rank(other: int) -> tuple[bool, int, bool]:
            has_other_name = (at, other) not in self._runs.same_names
            # A module's result is the last of the nodes that an exporter made of it.
            lateness = other if is_last or self._known.is_its_node(at, other) else 0
            is_unusual = not self._known.passed[value.pattern, self._actual[other].pattern]
            return has_other_name, -lateness, is_unusual

        if free and at in self._expected.distinctive:
            self._pair_by_place(at, min(free, key=rank))
        else:
            self.required.add(at)

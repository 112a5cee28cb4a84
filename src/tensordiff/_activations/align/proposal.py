"""Proposes a partner for each value of the reference, by likeness, name and role."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from .samples import Likeness, Run, likenesses, likenesses_among
from .values import Value

BY_PLACE = math.inf  # the distance of a pair that its name or place alone has made
_COST_OF_TURNING = 1.2  # factor on the distance, so that the stored order of axes wins a close race
# A value may share a partner that is taken, as after a cast, if it is about as near to it.
_AS_NEAR = 1.5  # factor over the nearest value's distance
_FARTHEST_TO_SHARE = 0.05  # relative distance
_LEAST_EQUAL_INTEGERS = 0.75  # share of the sample


class Runs:
    """Both runs, and what is known of their values without judging any."""

    def __init__(self, expected: Sequence[Value], actual: Sequence[Value]) -> None:
        self.expected, self.actual = Run(expected), Run(actual)
        named = {value.key: self.actual.originals[at] for at, value in enumerate(actual)}
        # The places, in expected and in actual, of the values that both have under one key.
        self.same_names = {
            (self.expected.originals[at], named[value.key])
            for at, value in enumerate(expected)
            if value.key in named
        }
        self.last_results = self._last_results()

    def _last_results(self) -> set[int]:
        """What each call of the reference made last. A scalar counts only if it is all."""
        calls: dict[object, list[int]] = {}
        with_gradients = any(value.is_gradient for value in self.actual.values)
        for at, value in enumerate(self.expected.values):
            is_of_a_merged_step = value.is_stray and value.model_call
            if (with_gradients or not value.is_gradient) and not is_of_a_merged_step:
                calls.setdefault((value.model_call, value.is_gradient), []).append(at)
        last = set()
        for members in calls.values():
            returned = [at for at in members if self.expected[at].is_result]
            floats = [at for at in members if self.expected[at].is_float]
            originals = (self.expected.originals[at] for at in returned or floats or members)
            last.add(max(originals, key=lambda at: (self.expected[at].tensor.size > 1, at)))
        return last

    def is_result(self, in_expected: int) -> bool:
        return in_expected in self.last_results or in_expected in self.expected.results

    def has_same_name(self, pair: Likeness) -> bool:
        return (pair.expected, pair.actual) in self.same_names

    def could_pair(self, in_expected: int, in_actual: int) -> bool:
        expected, actual = self.expected[in_expected], self.actual[in_actual]
        return expected.tensor.size == actual.tensor.size and expected.is_float == actual.is_float


class Matching(NamedTuple):
    """Which value of actual stands for which of expected."""

    runs: Runs
    pairs: dict[int, Likeness]  # by the place in expected

    @property
    def taken(self) -> set[int]:
        """The values of actual that have a partner."""
        return {pair.actual for pair in self.pairs.values()}


def propose(expected: Sequence[Value], actual: Sequence[Value]) -> Matching:
    runs = Runs(expected, actual)
    matching = Matching(runs, _nearest_first(runs))
    _pair_same_names(matching)
    _pair_results(matching)
    return matching


def _nearest_first(runs: Runs) -> dict[int, Likeness]:
    def rank(offer: Likeness) -> tuple[object, ...]:
        distance = offer.distance * (_COST_OF_TURNING if offer.is_turned else 1)
        # A last result is the last of the values that look alike, and any other the first.
        place = -offer.actual if offer.expected in runs.last_results else offer.actual
        has_other_name = not runs.has_same_name(offer)
        return round(distance, 9), has_other_name, offer.is_turned, offer.expected, place

    offers = (each for each in likenesses(runs.expected, runs.actual) if _is_plausible(runs, each))
    pairs: dict[int, Likeness] = {}
    nearest: dict[int, float] = {}  # for each value of actual that is taken
    for offer in sorted(offers, key=rank):
        if offer.expected in pairs:
            continue
        best = nearest.get(offer.actual)
        if best is None or offer.distance <= _AS_NEAR * best + 1e-7 < _FARTHEST_TO_SHARE:
            pairs[offer.expected] = offer
            nearest.setdefault(offer.actual, offer.distance)
    return pairs


def _is_plausible(runs: Runs, offer: Likeness) -> bool:
    expected, actual = runs.expected[offer.expected], runs.actual[offer.actual]
    if runs.is_result(offer.expected) or runs.has_same_name(offer):
        # In the same shape, other axes are a fault: a view where a permute was meant.
        return not (offer.is_turned and expected.tensor.shape == actual.tensor.shape)
    if offer.expected not in runs.expected.distinctive:
        return False
    if expected.is_float:
        return True
    are_equal = runs.expected.samples[offer.expected] == runs.actual.samples[offer.actual]
    return bool(are_equal.mean() >= _LEAST_EQUAL_INTEGERS)


def _pair_same_names(matching: Matching) -> None:
    """However unlike they are. Only a result gives up a nearer partner for the one of its name."""
    runs, taken = matching.runs, matching.taken
    for in_expected, in_actual in sorted(runs.same_names):
        is_free = in_expected not in matching.pairs or runs.is_result(in_expected)
        if is_free and in_actual not in taken and runs.could_pair(in_expected, in_actual):
            matching.pairs[in_expected] = _forced_pair(runs, in_expected, in_actual)
            taken.add(in_actual)


def _pair_results(matching: Matching) -> None:
    """What actual returns counts, and not a value within it that happens to be right."""
    runs, pairs = matching
    used = {pairs[at].actual for at in runs.expected.results if at in pairs}
    for in_actual in runs.actual.results:
        if in_actual in used:
            continue
        for in_expected in runs.expected.results:
            has_a_result = in_expected in pairs and pairs[in_expected].actual in runs.actual.results
            same_call = runs.expected[in_expected].model_call == runs.actual[in_actual].model_call
            if same_call and not has_a_result and runs.could_pair(in_expected, in_actual):
                pairs[in_expected] = _forced_pair(runs, in_expected, in_actual)
                break


def _forced_pair(runs: Runs, in_expected: int, in_actual: int) -> Likeness:
    """In the order of axes in which they are most alike, if there is one."""
    offers = likenesses_among(runs.expected, [in_expected], runs.actual, [in_actual])
    plausible = (offer for offer in offers if _is_plausible(runs, offer))
    return min(plausible, default=Likeness(BY_PLACE, in_expected, in_actual))

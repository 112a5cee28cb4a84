"""Proposes a partner for each value of the reference, by likeness, name and role."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensordiff._base import keys

from .results import partners_of_results, partners_of_weight_gradients
from .samples import Likeness, Run, likenesses, likenesses_among
from .values import Value

BY_PLACE = math.inf  # the distance of a pair that its name or place alone has made
_COST_OF_TURNING = 1.2  # factor on the distance, so that the stored order of axes wins a close race
# A value may share a partner that is taken, as after a cast, if it is about as near to it.
_AS_NEAR = 1.5  # factor over the nearest value's distance
_FARTHEST_TO_SHARE = 0.05  # relative distance
_LEAST_CORRELATION = 0.6  # of a plain dump's first value with the reference's input
_LEAST_EQUAL_INTEGERS = 0.75  # share of the sample


class Runs:
    """Both runs, and what is known of their values without judging any."""

    def __init__(self, expected: Sequence[Value], actual: Sequence[Value]) -> None:
        # Whether the reference tells which values it returned, as a recording does.
        self.knows_results = any(value.is_result for value in expected)
        # A recording of the whole model does, even if the model returned nothing.
        self.actual_tells_results = any(v.is_result or v.is_a_recorded_argument for v in actual)
        self.expected, self.actual = (Run(side, self.knows_results) for side in (expected, actual))
        named = {value.key: self.actual.originals[at] for at, value in enumerate(actual)}
        # The places, in expected and in actual, of the values that both have under one key.
        self.same_names = {
            (self.expected.originals[at], named[value.key])
            for at, value in enumerate(expected)
            if value.key in named
        }
        self.results = self._results()

    def _results(self) -> set[int]:
        """The values of the reference that need a partner.

        Those are what it returned and its weights' gradients. A call that does not say what it
        returned has its last float for that, and a scalar only if that is all.
        """
        run, calls = self.expected, dict[object, list[int]]()
        found = {
            run.originals[at] for at, v in enumerate(run.values) if v.is_a_result_or_weight_gradient
        }
        with_gradients = any(value.is_gradient for value in self.actual.values)
        for at, value in enumerate(run.values):
            is_of_a_merged_step = value.is_stray and value.model_call
            if (with_gradients or not value.is_gradient) and not is_of_a_merged_step:
                calls.setdefault((value.model_call, value.is_gradient), []).append(at)
        for members in calls.values():
            if not any(run[at].is_a_result_or_weight_gradient for at in members):
                floats = [at for at in members if run[at].is_float]
                originals = (run.originals[at] for at in floats or members)
                found.add(max(originals, key=lambda at: (run[at].tensor.size > 1, at)))
        return found

    def may_go_by_content(self, in_expected: int, in_actual: int) -> bool:
        """A result may only where actual does not say what it returns, and in its own step."""
        if in_expected not in self.results:
            return True
        expected, actual = self.expected[in_expected], self.actual[in_actual]
        if expected.is_result and self.actual_tells_results:
            return False
        return expected.model_call == actual.model_call or (
            expected.is_gradient and actual.is_gradient
        )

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
    _pair_inputs(matching)
    _pair_results(matching)
    _share_with_copies(matching)
    return matching


def _nearest_first(runs: Runs) -> dict[int, Likeness]:
    def rank(offer: Likeness) -> tuple[object, ...]:
        distance = offer.distance * (_COST_OF_TURNING if offer.is_turned else 1)
        # A last result is the last of the values that look alike, and any other the first.
        place = -offer.actual if offer.expected in runs.results else offer.actual
        has_other_name = not runs.has_same_name(offer)
        return round(distance, 9), has_other_name, offer.is_turned, offer.expected, place

    offers = (
        each
        for each in likenesses(runs.expected, runs.actual)
        if _is_plausible(runs, each) and runs.may_go_by_content(each.expected, each.actual)
    )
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
    if offer.expected in runs.results or runs.has_same_name(offer):
        # In the same shape, other axes are a fault: a view where a permute was meant.
        return not (offer.is_turned and expected.tensor.shape == actual.tensor.shape)
    if offer.expected not in runs.expected.distinctive:
        return False
    if expected.is_float:
        return True
    are_equal = runs.expected.samples[offer.expected] == runs.actual.samples[offer.actual]
    return bool(are_equal.mean() >= _LEAST_EQUAL_INTEGERS)


def _pair_same_names(matching: Matching) -> None:
    """However unlike they are.

    A value on the way keeps a nearer partner. In a plain dump any value may be a result.
    """
    runs, pairs = matching
    taken, is_shifted = matching.taken, _are_numbers_shifted(matching)
    for in_expected, in_actual in sorted(runs.same_names):
        if runs.expected[in_expected].is_result or not runs.could_pair(in_expected, in_actual):
            continue
        is_free = in_actual not in taken
        may_be_a_result = in_expected in runs.results or not runs.knows_results
        if in_expected in pairs and pairs[in_expected].actual == in_actual:
            continue
        if (is_free and in_expected not in pairs) or (may_be_a_result and not is_shifted):
            pairs[in_expected] = _forced_pair(runs, in_expected, in_actual)
            taken.add(in_actual)


def _are_numbers_shifted(matching: Matching) -> bool:
    """Whether both runs only count their values, as `arr_0`, `arr_1`, and one has more of them."""
    runs, pairs = matching
    sides = runs.expected.values, runs.actual.values
    patterns = {keys.DIGITS.sub("#", value.key) for side in sides for value in side}
    partners = [pairs[at].actual for at in sorted(pairs)]
    is_shifted = len(runs.expected) != len(runs.actual) and partners == sorted(partners)
    return len(patterns) == 1 and is_shifted


def _pair_inputs(matching: Matching) -> None:
    """The model's inputs may be unlike, as pixels of 0 to 255 are to those of 0 to 1."""
    runs, pairs = matching
    given = [at for at in runs.actual.samples if runs.actual[at].is_a_recorded_argument]
    for at in sorted(runs.expected.distinctive - pairs.keys()):
        if not (runs.expected[at].is_a_recorded_argument and runs.expected[at].is_float):
            continue
        free = (
            other for other in given or [0] if other in runs.actual.distinctive - matching.taken
        )
        for other in (other for other in free if runs.could_pair(at, other)):
            samples = runs.expected.samples[at], runs.actual.samples[other]
            if given or abs(np.corrcoef(*samples)[0, 1]) > _LEAST_CORRELATION:
                pairs[at] = Likeness(BY_PLACE, at, other)
                break


def _pair_results(matching: Matching) -> None:
    """What actual returns counts, and not a value within it that happens to be right."""
    runs, pairs = matching
    sides = runs.expected, runs.actual
    forced = partners_of_results(*sides, runs.could_pair)
    forced |= partners_of_weight_gradients(*sides, pairs, runs.could_pair)
    for in_expected, in_actual in forced.items():
        pairs[runs.expected.originals[in_expected]] = _forced_pair(
            runs, runs.expected.originals[in_expected], in_actual
        )


def _share_with_copies(matching: Matching) -> None:
    """A result is mostly what the last module returned. One's partner may serve the other."""
    runs, pairs = matching
    for result in runs.expected.results:
        first = runs.expected.first_copies[result]
        if result in pairs and first not in pairs and not runs.expected[first].is_result:
            pairs[first] = pairs[result]._replace(expected=first)
        elif result not in pairs and first in pairs:
            offer = pairs[first]._replace(expected=result)
            if runs.may_go_by_content(result, offer.actual) and _is_plausible(runs, offer):
                pairs[result] = offer


def _forced_pair(runs: Runs, in_expected: int, in_actual: int) -> Likeness:
    """In the order of axes in which they are most alike, if there is one."""
    offers = likenesses_among(runs.expected, [in_expected], runs.actual, [in_actual])
    plausible = (offer for offer in offers if _is_plausible(runs, offer))
    return min(plausible, default=Likeness(BY_PLACE, in_expected, in_actual))

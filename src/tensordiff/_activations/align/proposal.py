"""Proposes a partner for each value of the reference, by likeness, name and role."""

from __future__ import annotations

import math
import re

from .samples import Likeness, Run, likenesses
from .values import Value

BY_PLACE = math.inf  # the distance of a pair that its name or place alone has made
_AS_NEAR, _TO_TURN = 1.5, 1.2


class Proposal:
    """Values are known by their place in their run; copies by that of the first."""

    def __init__(self, expected: list[Value], actual: list[Value]) -> None:
        self.expected, self.actual = expected, actual
        self.ours, self.theirs = (Run([v.tensor for v in side]) for side in (expected, actual))
        self.pairs: dict[int, Likeness] = {}  # by expected's value
        self.results, self.declared = _results(expected, self.ours), _results(actual, self.theirs)
        self.ends = self._ends()
        named = {value.key: self.theirs.originals[at] for at, value in enumerate(actual)}
        self.namesakes = {
            (self.ours.originals[at], named[value.key])
            for at, value in enumerate(expected)
            if value.key in named
        }
        self._pair_the_nearest()
        self._pair_namesakes()
        self._pair_results()

    @property
    def taken(self) -> set[int]:
        return {pair.actual for pair in self.pairs.values()}

    def fit(self, ours: int, theirs: int) -> bool:
        first, second = self.expected[ours], self.actual[theirs]
        return first.tensor.size == second.tensor.size and first.is_float == second.is_float

    def _ends(self) -> set[int]:
        """What each call of the model made last; a scalar, such as the loss, only if it is all."""
        groups: dict[object, list[int]] = {}
        with_gradients = any(value.is_gradient for value in self.actual)
        for at, value in enumerate(self.expected):
            if (with_gradients or not value.is_gradient) and not (value.is_stray and value.group):
                groups.setdefault((value.group, value.is_gradient), []).append(at)
        ends = set()
        for members in groups.values():
            returned = [at for at in members if self.expected[at].is_result]
            floats = [at for at in members if self.expected[at].is_float]
            originals = (self.ours.originals[at] for at in returned or floats or members)
            ends.add(max(originals, key=lambda at: (self.expected[at].tensor.size > 1, at)))
        return ends

    def _pair_the_nearest(self) -> None:
        """The nearest first, each value once. Then a value that is as near may share a partner."""

        def rank(each: Likeness) -> tuple[object, ...]:
            # A last result is the last of the values that look alike.
            place = -each.actual if each.expected in self.ends else each.actual
            is_stranger = each[1:3] not in self.namesakes
            distance = each.distance * (_TO_TURN if each.is_turned else 1)
            return round(distance, 9), is_stranger, each.is_turned, each.expected, place

        taken: dict[int, float] = {}
        for offer in sorted(
            filter(self._is_plausible, likenesses(self.ours, self.theirs)), key=rank
        ):
            if offer.expected not in self.pairs:
                best = taken.get(offer.actual)
                if best is None or offer.distance <= _AS_NEAR * best + 1e-7 < 0.05:
                    self.pairs[offer.expected] = offer
                    taken.setdefault(offer.actual, offer.distance)

    def _is_plausible(self, offer: Likeness) -> bool:
        _, ours, theirs, *_ = offer
        if ours in self.ends or ours in self.results or (ours, theirs) in self.namesakes:
            # In the same shape, other axes are a fault: a view where a permute was meant.
            same_shape = self.expected[ours].tensor.shape == self.actual[theirs].tensor.shape
            return not (same_shape and offer.is_turned)
        if not self.expected[ours].is_float:
            same = self.ours.samples[ours] == self.theirs.samples[theirs]
            return ours in self.ours.telling and same.mean() >= 0.75
        return ours in self.ours.telling

    def _pair_namesakes(self) -> None:
        """However unlike they are. Only a result leaves a better partner for its namesake."""
        taken = self.taken
        for ours, theirs in sorted(self.namesakes):
            if theirs not in taken and self.fit(ours, theirs):
                if ours not in self.pairs or ours in self.ends or ours in self.results:
                    self.pairs[ours] = self.likeness(ours, theirs)
                    taken.add(theirs)

    def _pair_results(self) -> None:
        """What a model returns counts, not a value within it that happens to be right."""
        used = {pair.actual for at, pair in self.pairs.items() if at in self.results}
        for theirs in (at for at in self.declared if at not in used):
            for ours in self.results:
                pair = self.pairs.get(ours)
                is_like = (
                    self.fit(ours, theirs)
                    and self.expected[ours].group == self.actual[theirs].group
                )
                if is_like and not (pair and pair.actual in self.declared):
                    self.pairs[ours] = self.likeness(ours, theirs)
                    break

    def likeness(self, ours: int, theirs: int) -> Likeness:
        runs = Run([self.expected[ours].tensor]), Run([self.actual[theirs].tensor])
        offers = (each._replace(expected=ours, actual=theirs) for each in likenesses(*runs))
        return min(filter(self._is_plausible, offers), default=Likeness(BY_PLACE, ours, theirs))


def pattern_of(value: Value) -> str:
    """The same in every layer."""
    return re.sub(r"\d+", "#", value.key.removeprefix(value.group), count=1)


def _results(values: list[Value], run: Run) -> list[int]:
    return list(dict.fromkeys(run.originals[at] for at, v in enumerate(values) if v.is_result))

"""A pair that failed is either a fault or two different quantities.

What tells them apart is whether later values that depend on it are good. The constants were set on
the ports of benchmarks/ports.py.
"""

from __future__ import annotations

from collections import Counter
from functools import cached_property

from .known import SLACK, Known
from .samples import Likeness

# A later value that is this many times as exact as a miss cannot have been computed from it.
_CLEARLY_BETTER = 30.0
_ANOTHER_QUANTITY = 0.3  # median row error; a fault this large would not leave later values good
# What follows a value that lacks its bias is exact again if its worst row is:
_UNDONE = 4.0  # times as small as that value's, and
_MOST_GROWTH = 3.0  # at most this many times the worst before it, or
_MOST_UNITS = 1.0  # of rounding


class Misses:
    def __init__(self, known: Known, other_quantities: set[str]) -> None:
        """Values of the same name are `other_quantities` only by the rule of a trace."""
        self._known, self._runs, self._pairs = known, known.runs, known.pairs
        self._expected, self._actual = known.expected, known.actual
        self._other_quantities = other_quantities
        self.dismissed: list[int] = []
        failed = (pair for at, pair in known.pairs.items() if not known.trials[at].passed)
        floats = (pair for pair in failed if known.expected[pair.expected].is_float)
        self._lack_a_bias = {pair.expected for pair in floats if known.differ_by_a_bias(pair)}

    def keep_only_faults(self) -> list[int]:
        """Parts the pairs that failed and are different quantities. Returns the others."""
        failed = [at for at in sorted(self._pairs) if not self._known.trials[at].passed]
        missed = Counter(
            self._known.patterns(self._pairs[at]) for at in failed if at in self._known.downstream
        )
        for at in failed:
            if not self._is_a_fault(self._pairs[at], missed[self._known.patterns(self._pairs[at])]):
                del self._pairs[at]
        return [at for at in failed if at in self._pairs]

    def _is_a_fault(self, pair: Likeness, misses: int) -> bool:
        """`misses` counts the layers in which such a pair failed, and what followed was good."""
        at, passes = pair.expected, self._known.passed[self._known.patterns(pair)]
        if at in self._runs.results:
            return True
        if self._runs.has_same_name(pair):
            is_a_mask = (
                at not in self._expected.distinctive and self._expected[at].is_further_argument
            )
            if is_a_mask and at in self._known.downstream:
                return False  # of another spelling
            if self._expected[at].key in self._other_quantities:
                self.dismissed.append(at)
            return self._expected[at].key not in self._other_quantities
        if pair.actual not in self._known.anchors.gap(at, SLACK):
            return False
        if at in self._lack_a_bias and self._gets_its_bias_later(pair):
            self._known.but_for_a_bias[self._known.patterns(pair)] += 1
            self._known.get_a_bias_later[at] = pair.actual
            self.dismissed += [at] if at in self._known.downstream else []
            return False
        if at not in self._known.downstream or not self._expected[at].is_float:
            return True
        if at in self._lack_a_bias and passes < misses:
            return True  # and it was not added later
        if passes >= misses or self._is_its_last_node(pair):
            return True
        return pair.actual in self._known.anchors.gap(at) and self._is_only_diluted(pair)

    def _gets_its_bias_later(self, pair: Likeness) -> bool:
        """A fused operation adds the bias of the product before it, so what follows is exact."""
        at, known = pair.expected, self._known
        if at not in known.downstream:
            # A fault follows. Whether it is this one, only the port's other layers can tell.
            fresh = self._lack_a_bias & self._with_a_good_input
            kinds = {self._expected[each].pattern for each in fresh}
            return (at in fresh and len(kinds) > 1) or known.patterns(pair) in known.but_for_a_bias
        trial, later = known.trials[at], known.downstream[at]
        before = max((error for place, error in known.good.items() if place < at), default=0.0)
        has_not_grown = later <= max(_MOST_GROWTH * before, _MOST_UNITS * trial.unit)
        return has_not_grown and trial.worst > _UNDONE * later

    @cached_property
    def _with_a_good_input(self) -> set[int]:
        """What modules returned whose first argument agrees."""
        run = self._expected
        calls = list(zip((value.call for value in run.values), run.originals, strict=True))
        fed_well = {c.name for c, at in calls if c and c.role == "input" and at in self._known.good}
        return {at for c, at in calls if c and c.is_operation and c.name in fed_well}

    def _is_only_diluted(self, pair: Likeness) -> bool:
        """Whether the good values after a miss may still hold its error."""
        trial, later_error = (
            self._known.trials[pair.expected],
            self._known.downstream[pair.expected],
        )
        if trial.median <= _ANOTHER_QUANTITY and trial.worst < _CLEARLY_BETTER * later_error:
            return True
        if trial.worst < _CLEARLY_BETTER**2 * later_error:
            self.dismissed.append(pair.expected)  # near enough to be worth a note
        return False

    def _is_its_last_node(self, pair: Likeness) -> bool:
        is_sole_result = self._expected[pair.expected].key.endswith("output")
        if not (is_sole_result and self._known.is_its_node(pair.expected, pair.actual)):
            return False
        following = pair.actual + 1
        return following == len(self._actual) or not self._known.is_its_node(
            pair.expected, following
        )

"""Proposes pairs by their likeness; once those are judged, settles which of them stand."""

from __future__ import annotations

import bisect
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from .flow import Flow
from .samples import Likeness, Run, likenesses
from .values import Value

# A later good value that is this many times as exact shows that a miss was another quantity.
_CLEARLY_BETTER = 30.0
_ANOTHER_QUANTITY = 0.3  # a miss this far would not have left the later values good
_AS_NEAR = 1.5
_SLACK = 3  # good pairs that may lie on the wrong side of a value: k and v may come before q
_USUALLY = 4  # times as many layers in which a value pairs as in which it does not
_BY_PLACE = float("inf")  # the distance of a pair that its place alone has made


class Trial(NamedTuple):
    passed: bool
    median: float
    worst: float


def _pattern(value: Value) -> str:
    """The same in every layer."""
    return re.sub(r"\d+", "#", re.sub(r"^\d+/", "", value.key), count=1)


class Alignment:
    """Values are known by their place in their run; copies by that of the first."""

    def __init__(self, expected: list[Value], actual: list[Value]) -> None:
        self.expected, self.actual = expected, actual
        self.ours, self.theirs = (Run([v.tensor for v in side]) for side in (expected, actual))
        self.pairs: dict[int, Likeness] = {}  # by expected's value
        self.required: set[int] = set()  # they fail though they have no partner
        self.dismissed: list[int] = []  # they resemble a value without agreeing with it
        self.unreached: int | None = None  # a last result that actual is not meant to have
        self._flow = Flow([value.call for value in expected], self.ours.originals)
        self._results = _results(expected, self.ours)
        self._last = self._last_result()
        self._anchors: list[tuple[int, int]] = []
        named = {value.key: self.theirs.originals[at] for at, value in enumerate(actual)}
        self._namesakes = {
            (self.ours.originals[at], named[value.key])
            for at, value in enumerate(expected)
            if value.key in named
        }
        self._propose()

    def _last_result(self) -> int | None:
        """What the model made last; a scalar such as the loss only if there is nothing else."""
        floats = [at for at in self.ours.samples if self.expected[at].is_float]
        if any(value.call and value.call.is_gradient for value in self.actual):
            candidates = floats
        else:
            candidates = self._results or [
                at for at in floats if not ((call := self.expected[at].call) and call.is_gradient)
            ]
        candidates = candidates or list(self.ours.samples)
        return max(candidates, key=lambda at: (self.expected[at].tensor.size > 1, at), default=None)

    def _propose(self) -> None:
        """The nearest first, each value once. Then a value that is as near may share a partner."""

        def rank(each: Likeness) -> tuple[object, ...]:
            is_turned = bool(each.expected_axes or each.actual_axes)
            # The last result is the last of the values that look alike.
            place = -each.actual if each.expected == self._last else each.actual
            return (
                round(each.distance, 9),
                each[1:3] not in self._namesakes,
                is_turned,
                each.expected,
                place,
            )

        offers = sorted(filter(self._is_plausible, likenesses(self.ours, self.theirs)), key=rank)
        taken: dict[int, float] = {}
        for offer in offers:
            if offer.expected not in self.pairs:
                best = taken.get(offer.actual)
                if best is None or offer.distance <= _AS_NEAR * best + 1e-7 < 0.05:
                    self.pairs[offer.expected] = offer
                    taken.setdefault(offer.actual, offer.distance)
        self._pair_results()

    def _is_plausible(self, offer: Likeness) -> bool:
        if offer.expected == self._last or offer[1:3] in self._namesakes:
            return True
        if not self.expected[offer.expected].is_float:
            same = self.ours.samples[offer.expected] == self.theirs.samples[offer.actual]
            return offer.expected in self.ours.telling and same.mean() >= 0.75
        return offer.expected in self.ours.telling

    def _pair_results(self) -> None:
        """What a model returns counts, not a value within it that happens to be right."""
        declared = _results(self.actual, self.theirs)
        used = {pair.actual for at, pair in self.pairs.items() if at in self._results}
        for theirs in (at for at in declared if at not in used):
            for ours in self._results:
                pair = self.pairs.get(ours)
                if self._fit(ours, theirs) and not (pair and pair.actual in declared):
                    if not (pair and self._is_rearranged(pair.actual, theirs)):
                        self.pairs[ours] = self._likeness(ours, theirs)
                    break

    def _is_rearranged(self, first: int, second: int) -> bool:
        runs = Run([self.actual[first].tensor]), Run([self.actual[second].tensor])
        return self.actual[first].tensor.shape != self.actual[second].tensor.shape and any(
            not each.distance for each in likenesses(*runs)
        )

    def _likeness(self, ours: int, theirs: int) -> Likeness:
        runs = Run([self.expected[ours].tensor]), Run([self.actual[theirs].tensor])
        best = min(likenesses(*runs), default=Likeness(_BY_PLACE, 0, 0))
        return best._replace(expected=ours, actual=theirs)

    def _fit(self, ours: int, theirs: int) -> bool:
        first, second = self.expected[ours], self.actual[theirs]
        return first.tensor.size == second.tensor.size and first.is_float == second.is_float

    def settle(self, trials: Mapping[int, Trial]) -> None:
        """`trials` says how each proposed pair was judged."""
        good = {
            at: trial.worst
            for at, trial in trials.items()
            if trial.passed and at in self.ours.telling and self.expected[at].is_float
        }
        self._anchors = _rising([(at, self.pairs[at].actual) for at in sorted(good)])
        if (last := self._last) in self.pairs and last not in good and trials[last].passed:
            if self.pairs[last].actual in self._gap(last):  # a few values can agree by chance
                good[last] = trials[last].worst
            else:
                del self.pairs[last]
        vouchers = self._flow.vouchers(good)
        usual = Counter(self._patterns(self.pairs[at]) for at in good)
        failed = [at for at in sorted(self.pairs) if not trials[at].passed]
        missed = Counter(self._patterns(self.pairs[at]) for at in failed if at in vouchers)
        for at in failed:
            if not self._stands(at, trials[at], vouchers.get(at), usual, missed):
                del self.pairs[at]
        lone = [
            at for at in sorted(self.ours.telling - self.pairs.keys()) if self.expected[at].is_float
        ]
        hidden = Counter(_pattern(self.expected[at]) for at in lone if at in vouchers)
        self._pair_the_usual(lone, usual, hidden)
        failures = [
            at
            for at, pair in self.pairs.items()
            if pair.distance == _BY_PLACE or not trials[at].passed
        ]
        if last is not None and last not in self.pairs:
            if not failures and self._is_left_out_by_design(last, good):
                self.unreached = last
                return
            self._require(last, usual)
            failures.append(last)
        if failures:  # what passes after a failure does so by dilution, and vouches for nothing
            first = min(failures)
            vouched = self._flow.vouchers({at: error for at, error in good.items() if at < first})
            suspects = [at for at in lone if at < first and at not in vouched]
            hidden.subtract(_pattern(self.expected[at]) for at in suspects if at in vouchers)
            self._require_the_first_exposed(suspects, usual, hidden)

    def _patterns(self, pair: Likeness) -> tuple[str, str]:
        return _pattern(self.expected[pair.expected]), _pattern(self.actual[pair.actual])

    def _stands(
        self,
        at: int,
        trial: Trial,
        voucher: float | None,
        usual: Counter[tuple[str, str]],
        missed: Counter[tuple[str, str]],
    ) -> bool:
        """Whether a pair that failed is a fault, and not two different quantities."""
        pair = self.pairs[at]
        if at == self._last or at in self._results:
            return True
        if pair.actual not in self._gap(at, _SLACK) and pair[1:3] not in self._namesakes:
            return False
        if voucher is None or (at in self.ours.telling and not self.expected[at].is_float):
            return True
        if at not in self.ours.telling:
            return False
        patterns = self._patterns(pair)
        if usual[patterns] > missed[patterns]:
            return True
        if pair[1:3] in self._namesakes and missed[patterns] == 1:
            return True
        if pair.actual not in self._gap(at):
            return False
        if trial.median <= _ANOTHER_QUANTITY and trial.worst < _CLEARLY_BETTER * voucher:
            return True
        if trial.worst < _CLEARLY_BETTER * voucher * _CLEARLY_BETTER:
            self.dismissed.append(at)
        return False

    def _gap(self, at: int, slack: int = 0) -> range:
        """The values of actual between the partners of the good pairs around this one."""
        before = bisect.bisect_left(self._anchors, (at, -1)) - 1 - slack
        after = bisect.bisect_left(self._anchors, (at + 1, -1)) + slack
        first = self._anchors[before][1] + 1 if before >= 0 else 0
        return range(
            first, self._anchors[after][1] if after < len(self._anchors) else len(self.actual)
        )

    def _free(self, ours: int, taken: set[int], slack: int = _SLACK) -> Iterator[int]:
        """The values of actual that could be its partner, those in its own gap first."""
        gap = self._gap(ours)
        for theirs in itertools.chain(gap, (at for at in self._gap(ours, slack) if at not in gap)):
            if theirs in self.theirs.samples and theirs not in taken and self._fit(ours, theirs):
                yield theirs

    @property
    def taken(self) -> set[int]:
        return {pair.actual for pair in self.pairs.values()}

    def _pair_the_usual(
        self, lone: list[int], usual: Counter[tuple[str, str]], hidden: Counter[str]
    ) -> None:
        """A value that pairs in the other layers has a partner here too, however unlike."""
        partners = {
            ours: theirs
            for (ours, theirs), count in reversed(usual.most_common())
            if count >= 2 and count >= _USUALLY * (hidden[ours] - 1) + 2
        }
        taken = self.taken
        for ours in lone:
            if wanted := partners.get(_pattern(self.expected[ours])):
                for theirs in self._free(ours, taken, 0):
                    if _pattern(self.actual[theirs]) == wanted:
                        self.pairs[ours] = Likeness(_BY_PLACE, ours, theirs)
                        taken.add(theirs)
                    break

    def _is_left_out_by_design(self, last: int, good: Mapping[int, float]) -> bool:
        """Actual returned all that it meant to, and each is a result of the reference too."""
        reached = {self.pairs[at].actual for at in self._results if at in good}
        declared = set(_results(self.actual, self.theirs))
        is_whole = bool(declared) and declared <= reached
        return (
            is_whole
            and last in self._results
            and next(self._free(last, self.taken, 0), None) is None
        )

    def _require_the_first_exposed(
        self, suspects: list[int], usual: Counter[tuple[str, str]], hidden: Counter[str]
    ) -> None:
        """Where the port went wrong, values stop pairing. Pass over those that it never shows."""
        shown = Counter(_pattern(self.expected[at]) for at in self.pairs)
        shows_all = len(self.theirs.telling) >= 0.9 * len(self.ours.telling)
        taken = self.taken
        for at in suspects:
            pattern = _pattern(self.expected[at])
            if shown[pattern] > hidden[pattern]:
                return self._require(at, usual)
            if shows_all and not hidden[pattern] and next(self._free(at, taken), None) is not None:
                return self._require(at, usual)

    def _require(self, ours: int, usual: Counter[tuple[str, str]]) -> None:
        """With the likeliest of the values in its place, so that the report names both sides."""
        if ours in self.pairs:
            return
        free, pattern = list(self._free(ours, self.taken)), _pattern(self.expected[ours])
        if ours == self._last:
            free = list(self._free(ours, self.taken, 0))[-1:]

        def rank(theirs: int) -> tuple[bool, bool]:
            is_usual = usual[pattern, _pattern(self.actual[theirs])] > 0
            return (ours, theirs) not in self._namesakes, not is_usual

        if free and ours in self.ours.telling:
            self.pairs[ours] = Likeness(_BY_PLACE, ours, min(free, key=rank))
        else:
            self.required.add(ours)


def _results(values: list[Value], run: Run) -> list[int]:
    returned = (run.originals[at] for at, v in enumerate(values) if v.is_result and v.is_float)
    return list(dict.fromkeys(returned))


def _rising(pairs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The longest chain of them whose second halves rise too."""
    ends: list[int] = []  # for each length, the least partner that a chain can end in
    lasts: list[int] = []
    earlier: list[int] = []
    for at, (_, theirs) in enumerate(pairs):
        length = bisect.bisect_right(ends, theirs)
        ends[length : length + 1], lasts[length : length + 1] = [theirs], [at]
        earlier.append(lasts[length - 1] if length else -1)
    chain, at = [], lasts[-1] if lasts else -1
    while at >= 0:
        chain.append(pairs[at])
        at = earlier[at]
    return chain[::-1]

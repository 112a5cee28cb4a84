"""Once the proposed pairs are judged, settles which of them stand, and where they stop."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from .anchors import Anchors
from .flow import Flow
from .proposal import BY_PLACE, Proposal, pattern_of
from .samples import Likeness
from .values import Value

# A later good value that is this many times as exact shows that a miss was another quantity.
_CLEARLY_BETTER = 30.0
_ANOTHER_QUANTITY = 0.3  # a miss this far would not have left the later values good
_SLACK = 3  # good pairs that may lie on the wrong side of a value: k and v may come before q
_USUALLY = 4  # times as many layers in which a value pairs as in which it does not
_SHOWS_ALL = 0.9  # a port with this many values for each of the reference's hides next to none


class Trial(NamedTuple):
    passed: bool
    median: float
    worst: float
    is_nonfinite: bool = False  # where the other side is not


class Alignment(Proposal):
    def __init__(self, expected: list[Value], actual: list[Value]) -> None:
        super().__init__(expected, actual)
        self.required: set[int] = set()  # they fail though they have no partner
        self.dismissed: list[int] = []  # they resemble a value, or share its name, and do not agree
        self.unreached: list[int] = []  # last results that actual is not meant to have
        self.first_failure: int | None = None
        self.anchors = Anchors([], len(actual))
        self._flow = Flow(expected, self.ours.originals)
        # By the patterns of both keys: a good pair, how many are good, and how many only missed.
        self._models: dict[tuple[str, str], Likeness] = {}
        self._usual, self._missed = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
        self._hidden = Counter[str]()  # by pattern, the values that are sound and have no partner

    def settle(self, trials: Mapping[int, Trial]) -> None:
        """`trials` says how each proposed pair was judged."""
        good = self._good(trials)
        vouchers = self._flow.vouchers(good)
        self._models = {self._patterns(self.pairs[at]): self.pairs[at] for at in good}
        self._usual.update(self._patterns(self.pairs[at]) for at in good)
        failed = [at for at in sorted(self.pairs) if not trials[at].passed]
        self._missed.update(self._patterns(self.pairs[at]) for at in failed if at in vouchers)
        for at in failed:
            if not self._stands(at, trials[at], vouchers.get(at)):
                del self.pairs[at]
        lone = [
            at for at in sorted(self.ours.telling - self.pairs.keys()) if self.expected[at].is_float
        ]
        self._hidden.update(pattern_of(self.expected[at]) for at in lone if at in vouchers)
        failures = [at for at in failed if at in self.pairs] + list(self._pair_the_usual(lone))
        for end in sorted(self.ends - self.pairs.keys()):
            if not failures and self._is_left_out_by_design(end, good):
                self.unreached.append(end)
            else:
                self._require(end)
                failures.append(end)
        if failures:  # what passes after a failure does so by dilution, and vouches for nothing
            first = min(failures)
            vouched = self._flow.vouchers({at: error for at, error in good.items() if at < first})
            group = self.expected[first].group
            suspects = [
                at
                for at in lone
                if at < first and at not in vouched and self.expected[at].group == group
            ]
            self._hidden.subtract(
                pattern_of(self.expected[at]) for at in suspects if at in vouchers
            )
            self.first_failure = next(self._exposed(suspects), first)
            self._require(self.first_failure)

    def _good(self, trials: Mapping[int, Trial]) -> dict[int, float]:
        """The error of each pair that passed, and could not have by chance."""
        good = {
            at: trial.worst
            for at, trial in trials.items()
            if trial.passed and at in self.ours.telling and self.expected[at].is_float
        }
        self.anchors = Anchors(
            [(at, self.pairs[at].actual) for at in sorted(good)], len(self.actual)
        )
        for end in (self.ends & self.pairs.keys()) - good.keys():
            if trials[end].passed:
                theirs = self.pairs[end].actual
                if (
                    theirs in self.anchors.gap(end)
                    or theirs in self.declared
                    or (end, theirs) in self.namesakes
                ):
                    good[end] = trials[end].worst
                else:
                    del self.pairs[end]
        return good

    def _patterns(self, pair: Likeness) -> tuple[str, str]:
        return pattern_of(self.expected[pair.expected]), pattern_of(self.actual[pair.actual])

    def _stands(self, at: int, trial: Trial, voucher: float | None) -> bool:
        """Whether a pair that failed is a fault, and not two different quantities."""
        pair, value = self.pairs[at], self.expected[at]
        patterns = self._patterns(pair)
        if at in self.ends or at in self.results:
            return True
        if pair[1:3] in self.namesakes:
            if at not in self.ours.telling and value.is_further_argument and voucher is not None:
                return False  # two spellings of a mask
            if (
                voucher is None
                or trial.is_nonfinite
                or self._missed[patterns] <= max(self._usual[patterns], 1)
            ):
                return True
        elif pair.actual not in self.anchors.gap(at, _SLACK):
            return False
        elif (
            voucher is None
            or not value.is_float
            or self._usual[patterns] >= self._missed[patterns]
            or self._is_its_last_node(at, pair.actual)
        ):
            return True
        elif pair.actual not in self.anchors.gap(at):
            return False
        if trial.median <= _ANOTHER_QUANTITY and trial.worst < _CLEARLY_BETTER * voucher:
            return True
        if pair[1:3] in self.namesakes or trial.worst < _CLEARLY_BETTER**2 * voucher:
            self.dismissed.append(at)
        return False

    def _is_its_node(self, ours: int, theirs: int) -> bool:
        """Whether an exporter made that value of the module that returned this one."""
        first, second = self.expected[ours].call, self.actual[theirs].call
        if not (
            first and second and first.module and (first.role, second.role) == ("output", "inner")
        ):
            return False
        return f".{second.module}".endswith(f".{first.module}")

    def _is_its_last_node(self, ours: int, theirs: int) -> bool:
        later = range(theirs + 1, min(theirs + 2, len(self.actual)))
        is_plain = self.expected[ours].key.endswith("output")
        return (
            is_plain
            and self._is_its_node(ours, theirs)
            and not any(self._is_its_node(ours, at) for at in later)
        )

    def _free(self, ours: int, taken: set[int], slack: int = 0) -> Iterator[int]:
        """The values of actual that could be its partner, those in its own gap first."""
        gap = self.anchors.gap(ours)
        around = (at for at in self.anchors.gap(ours, slack) if at not in gap)
        for theirs in itertools.chain(gap, around if slack else ()):
            if theirs in self.theirs.samples and theirs not in taken and self.fit(ours, theirs):
                yield theirs

    def _pair_by_place(self, ours: int, theirs: int) -> None:
        """With the order of axes that the like values of other layers have."""
        pair = Likeness(BY_PLACE, ours, theirs)
        if model := self._models.get(self._patterns(pair)):
            shapes = (
                (self.expected[each.expected].tensor.shape, self.actual[each.actual].tensor.shape)
                for each in (pair, model)
            )
            if len(set(shapes)) == 1:
                pair = model._replace(distance=BY_PLACE, expected=ours, actual=theirs)
        self.pairs[ours] = pair

    def _pair_the_usual(self, lone: list[int]) -> Iterator[int]:
        """A value that pairs in the other layers has a partner here too, however unlike."""
        partners = {
            ours: theirs
            for (ours, theirs), count in reversed(self._usual.most_common())
            if count >= max(2, _USUALLY * (self._hidden[ours] - 1) + 2)
        }
        taken = self.taken
        for ours in lone:
            if wanted := partners.get(pattern_of(self.expected[ours])):
                theirs = next(self._free(ours, taken), None)
                if theirs is not None and pattern_of(self.actual[theirs]) == wanted:
                    self._pair_by_place(ours, theirs)
                    taken.add(theirs)
                    yield ours

    def _is_left_out_by_design(self, end: int, good: Mapping[int, float]) -> bool:
        """Actual returned all that it meant to, and the reference's first result is among that."""
        results = [at for at in self.results if self.expected[at].group == self.expected[end].group]
        main = next((at for at in results if self.expected[at].tensor.size > 1), None)
        reached = {self.pairs[at].actual for at in self.results if at in self.pairs}
        is_whole = bool(self.declared) and set(self.declared) <= reached and main in good
        return is_whole and next(self._free(end, self.taken), None) is None

    def _exposed(self, suspects: list[int]) -> Iterator[int]:
        """Where the port went wrong, values stop pairing. Pass over those that it never shows."""
        shown, taken = Counter(pattern_of(self.expected[at]) for at in self.pairs), self.taken
        shows_all = len(self.theirs.telling) >= _SHOWS_ALL * len(self.ours.telling)
        for at in suspects:
            pattern = pattern_of(self.expected[at])
            if shown[pattern] > self._hidden[pattern]:
                yield at
            elif shows_all and not self._hidden[pattern]:
                yield from (at for _ in itertools.islice(self._free(at, taken, _SLACK), 1))

    def _require(self, ours: int) -> None:
        """With the likeliest of the values in its place, so that the report names both sides."""
        if ours in self.pairs:
            return
        value, is_end = self.expected[ours], ours in self.ends
        free = list(self._free(ours, self.taken, 0 if is_end else _SLACK))
        free = [
            at for at in free if self.actual[at].group == value.group or not self.actual[at].group
        ]

        def rank(theirs: int) -> tuple[bool, int, bool]:
            other = self.actual[theirs]
            # A module's result is the last of the nodes that an exporter made of it.
            is_its_node = self._is_its_node(ours, theirs)
            is_usual = self._usual[pattern_of(value), pattern_of(other)] > 0
            return (
                (ours, theirs) not in self.namesakes,
                -theirs if is_its_node or is_end else 0,
                not is_usual,
            )

        if free and ours in self.ours.telling:
            self._pair_by_place(ours, min(free, key=rank))
        else:
            self.required.add(ours)

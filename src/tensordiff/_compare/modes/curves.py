"""Two logs of a training run: series are paired by name, and their points by step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from tensordiff._base.phrases import counted, some
from tensordiff._compare.case import Case
from tensordiff._compare.criteria.criterion import Ruling
from tensordiff._conventions import metrics
from tensordiff._curves.causes import cause_of_parting, step_text
from tensordiff._curves.drift import dense_among, leap_in, only_drift
from tensordiff._curves.gaps import Gaps, shared_steps
from tensordiff._model.pair import Pair, Reason
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice, Staged
from tensordiff._pairing.plan import Plan, pair_by_name
from tensordiff._pairing.request import Request
from tensordiff._tensor.logged import Series, Steps
from tensordiff._tensor.tensor import Tensor

from .ruled import TOLD_BY_ANOTHER_PAIR, Ruled, is_the_same, on_one_side, with_arrays
from .weights import Means

_HARMLESS = Reason(Code.HARMLESS_DIFFERENCE, "times, throughput and remarks")
_OF_ONE_FORMAT = Reason(
    Code.NOT_IN_THIS_FORMAT, "settings that the other log's format does not store"
)


class Curves(Ruled):
    def __init__(self, request: Request, means: Means) -> None:
        super().__init__(request, means)
        self._gaps: dict[str, Gaps] = {}
        self._may_be_times: list[str] = []

    def plan(self) -> Staged[Plan]:
        plan, notices = pair_by_name(self.request)
        pairs: list[Pair] = []
        with np.errstate(all="ignore"):
            for pair in map(self._unless_harmless, _across_formats(plan.pairs)):
                pairs += [pair] if pair.set_aside else self._by_step(pair)
            doubts = [*self._rule(), *self._unjudged()]
        return Staged(Plan(self._with_coverage(pairs), ordered=False), [*notices, *doubts])

    def _unless_harmless(self, pair: Pair) -> Pair:
        leaves = [item.leaf for item in pair.items]
        if all(isinstance(leaf, Steps) for leaf in leaves):
            return pair._replace(set_aside=TOLD_BY_ANOTHER_PAIR)
        is_lone, is_plain = len(leaves) == 1, not any(isinstance(leaf, Tensor) for leaf in leaves)
        is_a_line = pair.key.startswith(metrics.LINES_WITHOUT_A_STEP)
        if is_a_line and metrics.TROUBLE.fullmatch(pair.key):
            return pair
        is_a_remark = is_a_line and type(leaves[0]) is str
        if metrics.is_harmless_metric(pair.key) or (is_lone and is_a_remark):
            return pair._replace(set_aside=TOLD_BY_ANOTHER_PAIR if is_the_same(pair) else _HARMLESS)
        if self._is_in_doubt(pair):
            self._may_be_times.append(pair.key)
            return pair._replace(set_aside=TOLD_BY_ANOTHER_PAIR)
        formats = [dump.packaging.formats for dump in self.request.dumps]
        is_a_setting = is_plain and not isinstance(leaves[0], list)
        if is_lone and is_a_setting and formats[0] != formats[1]:
            return pair._replace(set_aside=_OF_ONE_FORMAT)
        return pair

    def _is_in_doubt(self, pair: Pair) -> bool:
        """Whether they differ, and only the user knows if that matters."""
        if not metrics.may_be_a_time(pair.key) or pair.has_own_tolerance:
            return False
        expected, actual = pair.tensors or (None, None)
        if not (isinstance(expected, Series) and isinstance(actual, Series)):
            return len(pair.items) == 2 and not is_the_same(pair)
        shared = shared_steps(expected, actual)
        return bool(len(shared.in_expected)) and (
            Gaps(expected, actual, shared, pair.policy).first is not None
        )

    def _by_step(self, pair: Pair) -> list[Pair]:
        expected, actual = pair.tensors or (None, None)
        if not (isinstance(expected, Series) and isinstance(actual, Series)):
            return [pair]
        shared, pairs = shared_steps(expected, actual), []
        if len(shared.in_expected):
            self._gaps[pair.key] = gaps = Gaps(expected, actual, shared, pair.policy)
            shares = (
                1 - len(lone) / series.size
                for lone, series in ((shared.only_expected, expected), (shared.only_actual, actual))
            )
            # The gaps heed a rule's rtol and atol themselves.
            is_by_norms = pair.has_own_tolerance and pair.policy.has_norm_gates
            pair = pair._replace(
                stands_for=(next(shares), next(shares)), has_own_tolerance=is_by_norms
            )
            pairs.append(with_arrays(pair, gaps.expected, gaps.actual))
        else:
            pairs.append(pair._replace(set_aside=TOLD_BY_ANOTHER_PAIR))
        for steps in (shared.only_expected, shared.only_actual):
            if len(steps):
                ends = " to ".join(dict.fromkeys(str(step.item()) for step in steps[[0, -1]]))
                key = f"{pair.key} at {expected.unit}{'s' * (len(steps) > 1)} {ends}"
                text = counted(len(steps), "point")
                pairs.append(on_one_side(pair, key, text, steps is shared.only_expected))
        return pairs

    def _with_coverage(self, pairs: list[Pair]) -> list[Pair]:
        """The share that was judged is of the points that matter, not of steps and times."""
        matter = [p for p in pairs if not p.set_aside and any(_is_a_tensor(p))]
        each = [
            dump.tensor_elements / max(sum(getattr(p, side) is not None for p in matter), 1)
            for side, dump in zip(("expected", "actual"), self.request.dumps, strict=True)
        ]
        # A little more, so that the shares add up to 1 in spite of rounding.
        in_expected, in_actual = (size * (1 + 1e-9) for size in each)
        return [
            pair._replace(stands_for=(shares[0] * in_expected, shares[1] * in_actual))
            if (shares := pair.stands_for)
            else pair
            for pair in pairs
        ]

    def _rule(self) -> Iterator[Notice]:
        causes = {k: cause_of_parting(g) for k, g in self._gaps.items() if g.first is not None}
        parted = {key: self._gaps[key] for key in causes}
        is_all_noise = only_drift(parted) and not any(causes.values())
        for key, gaps in self._gaps.items():
            findings = (cause,) if (cause := causes.get(key)) else ()
            passes = is_all_noise or key not in causes
            self.rulings[key] = Ruling(passes, findings=findings, parting=gaps.curve())
        if causes and is_all_noise:
            widest = max(float(self._gaps[key].relative.max()) for key in causes)
            yield Notice(Code.CAUSE, self._where_they_part(list(causes)))
            text = (
                f"the curves differ by up to {widest:.2%}, in both directions, which half"
                " precision or amplified rounding could explain. Run the reference twice, and"
                " give the difference between those runs as --rtol"
            )
            yield Notice(
                Code.CURVES_DRIFT, text, keys=tuple(causes), label="the curves drift apart"
            )
        coarse = [
            k for k, gaps in self._gaps.items() if k not in causes and gaps.has_too_few_digits
        ]
        if coarse:
            text = (
                f"{some(coarse)} differ by less than their last logged digit, which is too coarse"
                " to tell; log more digits"
            )
            yield Notice(Code.TOO_FEW_DIGITS, text, keys=tuple(coarse), label="too few digits")

    def _unjudged(self) -> Iterator[Notice]:
        if keys := self._may_be_times:
            text = (
                f"the runs differ in {some(keys)}, which could be timings or results; --exclude"
                " them if they are timings"
            )
            yield Notice(Code.MAY_BE_A_TIME, text, label="a metric that may be a time differs")
        for key, gaps in self._gaps.items():
            if gaps.first is not None:
                continue
            if (at := gaps.nan_from) is not None:
                step = step_text(gaps.step_at(at), gaps.unit)
                text = f"{key} is NaN in both runs from {step} on, so nothing shows that they agree"
                yield Notice(Code.NAN_IN_A_RESULT, text, keys=(key,), label="both end in NaN")
            elif (at := gaps.apart_near_zero) is not None and not metrics.SCHEDULE.fullmatch(key):
                step = step_text(gaps.step_at(at), gaps.unit)
                text = (
                    f"from {step} on, {key} is near 0, and differs by a large share of that small"
                    " value; give the difference that you accept as --atol"
                )
                yield Notice(Code.TOO_NOISY, text, keys=(key,), label="they differ near 0")

    def _where_they_part(self, keys: Sequence[str]) -> str:
        firsts = {key: self._gaps[key].step_at(self._gaps[key].first) for key in keys}
        step = min(firsts.values())
        leading = [key for key in keys if firsts[key] == step]
        gaps = self._gaps[leading[0]]
        earlier = np.concatenate([each.steps[each.steps < step] for each in self._gaps.values()])
        text = f"diverge at {step_text(step, gaps.unit)}, in {some(leading)}"
        if not len(earlier):
            return f"the runs {text}; that is the first {gaps.unit} that both logged"
        return f"the runs agree up to {step_text(earlier.max().item(), gaps.unit)}, and {text}"

    def with_causes(self, notices: list[Notice], cases: Sequence[Case]) -> list[Notice]:
        failing = [case.pair.key for case in cases if case.failed and case.pair.key in self._gaps]
        with np.errstate(all="ignore"):
            if not (keys := [key for key in failing if self._gaps[key].first is not None]):
                return notices
            texts = [self._where_they_part(keys), *self._later_leap(keys)]
        return [*(Notice(Code.CAUSE, text) for text in texts), *notices]

    def _later_leap(self, keys: Sequence[str]) -> Iterator[str]:
        """Where noise parts them first, a fault may come later."""
        parted = {key: self._gaps[key] for key in keys}
        first = min(gaps.step_at(gaps.first) for gaps in parted.values())
        places = ((key, gaps, leap_in(gaps)) for key, gaps in dense_among(parted).items())
        leaps = [(gaps.step_at(at), key, gaps.unit) for key, gaps, at in places if at is not None]
        if leaps and min(leaps)[0] > first:
            step, key, unit = min(leaps)
            yield f"the gap in {key} is small until it jumps at {step_text(step, unit)}"


def _is_a_tensor(pair: Pair) -> Iterator[bool]:
    return (isinstance(item.leaf, Tensor) for item in pair.items)


def _across_formats(pairs: Sequence[Pair]) -> list[Pair]:
    """A Trainer's tags in TensorBoard pair with the names in its trainer_state.json."""
    lone = {pair.key: pair for pair in pairs if len(pair.items) == 1 and any(_is_a_tensor(pair))}
    joined: dict[str, Pair | None] = {}
    for tag, pair in lone.items():
        name = metrics.as_in_a_trainers_state(tag)
        other = lone.get(name)
        if other and name not in joined and bool(other.expected) != bool(pair.expected):
            sides = pair.expected or other.expected, pair.actual or other.actual
            joined |= {tag: None, name: other._replace(expected=sides[0], actual=sides[1])}
    return list(filter(None, (joined.get(pair.key, pair) for pair in pairs)))

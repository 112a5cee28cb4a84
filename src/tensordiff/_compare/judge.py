"""Gives each pair its verdict: by its structure, and by its criterion after the one scan."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from tensordiff._base.phrases import counted
from tensordiff._explain.diagnose import evidence_for
from tensordiff._explain.evidence import Evidence
from tensordiff._explain.places import rank_finding
from tensordiff._kernel.exact import judge_plain
from tensordiff._model.dump import Fault
from tensordiff._model.pair import Pair
from tensordiff._model.results import Status
from tensordiff._options.options import Options
from tensordiff._outcome.notices import Caution, Notice
from tensordiff._scan.jobs import Workers
from tensordiff._scan.log_probs import LogProbSums
from tensordiff._scan.profile import Spreads
from tensordiff._scan.scan import Outcome, Progress, scan
from tensordiff._scan.task import Task
from tensordiff._tensor import views
from tensordiff._tensor.boxes import Shape, ravel, unravel
from tensordiff._tensor.tensor import Tensor

from .case import Case
from .criteria.criterion import Criterion, Setting, Subject, Verdict
from .criteria.elements import bounds_for
from .criteria.table import Criteria
from .logits import LogitsReporter


class Judged(NamedTuple):
    case: Case
    evidence: tuple[Evidence, ...] = ()  # large, so it is dropped once the case is explained


class Judge:
    def __init__(self, setting: Setting, logits: LogitsReporter, with_pictures: bool) -> None:
        self._options, self._logits, self._with_pictures = setting.options, logits, with_pictures
        self.criteria = Criteria(setting)
        self.notices: list[Notice] = []
        self.elements_judged = [0.0, 0.0]  # of each side, as its files hold them

    def judge(
        self, pairs: Sequence[Pair], workers: Workers, progress: Progress
    ) -> Iterator[Judged]:
        """In order, each as soon as it is read. A pair with copies on ranks gets its worst."""
        copies = [copy for pair in pairs for copy in _copies(pair)]
        judged = self._judge_each(copies, workers, progress)
        for pair in pairs:
            if pair.by_rank:
                result = _worst_rank(pair, [next(judged) for _ in pair.by_rank])
            else:
                result = next(judged)
            if (verdict := result.case.verdict) and (tensors := pair.tensors):
                in_expected, in_actual = pair.stands_for or (tensors[0].size, tensors[0].size)
                self.elements_judged[0] += in_expected * verdict.share
                self.elements_judged[1] += in_actual * verdict.share
            yield result

    def _judge_each(
        self, pairs: list[Pair], workers: Workers, progress: Progress
    ) -> Iterator[Judged]:
        summed = self._by_fingerprints(pairs, workers)
        subjects = [None if at in summed else self._subject(pair) for at, pair in enumerate(pairs)]
        to_read = [subject for subject in subjects if subject]
        criteria = self.criteria.assign(to_read)
        outcomes = scan(list(map(self._task, to_read, criteria)), workers, progress)
        read = zip(criteria, outcomes, strict=True)
        for at, (pair, subject) in enumerate(zip(pairs, subjects, strict=True)):
            if subject:
                yield self._by_values(subject, *next(read))
            else:
                yield Judged(summed.get(at) or _by_structure(pair, self._options))

    def _by_fingerprints(self, pairs: list[Pair], workers: Workers) -> dict[int, Case]:
        chosen = {at: pair for at, pair in enumerate(pairs) if pair.has_fingerprint}
        if not chosen or self._options.structure_only:
            return {}
        from .by_fingerprint import estimates

        cases, joined = {}, 0
        for (at, pair), found in zip(
            chosen.items(), estimates(list(chosen.values()), self._options, workers), strict=True
        ):
            assert pair.tensors
            reasons = _structural_reasons(pair, *pair.tensors, self._options)
            if isinstance(found, Fault):
                cases[at] = Case(pair, "error", True, reasons, f"{pair.key}: {found.cause}")
                continue
            reasons = reasons if found.passes else ("values", *reasons)
            cases[at] = Case(
                pair,
                status=_status(reasons, found.is_equal),
                failed=bool(reasons),
                reasons=reasons,
                findings=pair.notes + found.findings,
                verdict=Verdict(found.passes, norm_limits=found.limits) if found.stats else None,
                estimate=found.stats,
            )
            joined += found.is_joined
        if joined:
            how = "judged by the sketch and its exact sums, not by the digest"
            self.notices.append(Caution(f"{counted(joined, 'joined or turned tensor')}: {how}"))
        return cases

    def _subject(self, pair: Pair) -> Subject | None:
        tensors = None if self._options.structure_only else pair.tensors
        if tensors is None or tensors[0].shape != tensors[1].shape:
            return None
        expected, actual = tensors
        bounds = bounds_for(expected.element_type, actual.element_type, pair.policy)
        return Subject(pair, expected, actual, bounds, *self._logits.treatment(pair))

    def _task(self, subject: Subject, criterion: Criterion) -> Task:
        expected, actual = subject.expected, subject.actual
        makers = criterion.needs(subject)
        if subject.are_logits:
            makers += (self._logits.maker(subject.pair.key, expected.shape),)
        elif subject.are_log_probs:
            makers += (self._logits.per_token_maker(subject.pair.key, expected.shape),)
        axes = criterion.axes(subject)
        if axes:
            expected, actual = views.permute(expected, axes), views.permute(actual, axes)
        elif self._options.explain and not self._options.trace:
            # A trace explains one entry, and to other bounds than those of the tally.
            makers += evidence_for(expected, subject.pair.rank_maps)
        if self._with_pictures and expected.element_type.numeric and actual.element_type.numeric:
            makers += (partial(Spreads, sides=2),)
        return Task((expected, actual), criterion.bounds(subject), makers)

    def _by_values(self, subject: Subject, criterion: Criterion, outcome: Outcome) -> Judged:
        pair = subject.pair
        reasons = _structural_reasons(pair, subject.expected, subject.actual, self._options)
        if isinstance(outcome, Fault):
            return Judged(Case(pair, "error", True, reasons, outcome.cause, pair.notes))
        if axes := criterion.axes(subject):
            back = partial(_position_before, subject.expected.shape, axes)
            outcome = outcome._replace(tally=outcome.tally.moved(back))
        verdict = criterion.verdict(subject, outcome)
        if verdict.by_token is not None and not self._with_pictures:
            verdict = verdict._replace(by_token=None)
        reasons = reasons if verdict.passes else ("values", *reasons)
        case = Case(
            pair,
            status=_status(reasons, outcome.tally.equal),
            failed=bool(reasons),
            reasons=reasons,
            findings=pair.notes + verdict.findings,
            bounds=criterion.bounds(subject),
            tally=outcome.tally,
            verdict=verdict,
        )
        if not outcome.accumulators:
            return Judged(case)
        if subject.are_logits:
            case.logits = self._logits.figures(outcome)
        elif subject.are_log_probs:
            case.log_probs = outcome.needed(LogProbSums).figures
        if spreads := outcome.of(Spreads):
            case.spreads = tuple(spreads.sides)
        return Judged(case, tuple(a for a in outcome.accumulators if isinstance(a, Evidence)))


def _copies(pair: Pair) -> Sequence[Pair]:
    return [copy for _, copy in pair.by_rank] if pair.by_rank else (pair,)


def _status(reasons: tuple[str, ...], equal: bool) -> Status:
    return "different" if reasons else "equal" if equal else "close"


def _position_before(shape: Shape, axes: Shape, position: int) -> int:
    """From a position in the tensor with its axes in that order."""
    index = dict(zip(axes, unravel(position, tuple(shape[axis] for axis in axes)), strict=True))
    return ravel([index[axis] for axis in sorted(index)], shape)


def _structural_reasons(
    pair: Pair, expected: Tensor, actual: Tensor, options: Options
) -> tuple[str, ...]:
    reasons: tuple[str, ...] = () if expected.shape == actual.shape else ("shape",)
    if expected.dtype == actual.dtype or pair.policy.ignore_dtype:
        return reasons
    is_cast = (
        options.dequantize and expected.element_type.kind == actual.element_type.kind == "float"
    )
    return reasons if is_cast else (*reasons, "dtype")


def _error_in(pair: Pair) -> str | None:
    places: dict[str, dict[str, None]] = {}
    for item in pair.items:
        if isinstance(item.leaf, Fault):
            places.setdefault(item.leaf.cause, {})[item.file or item.key] = None
    return "; ".join(f"{' and '.join(files)}: {cause}" for cause, files in places.items()) or None


def _by_structure(pair: Pair, options: Options) -> Case:
    """What can be said without reading tensor data."""
    policy, notes = pair.policy, pair.notes
    if error := _error_in(pair):
        return Case(pair, "error", failed=True, error=error)
    if pair.actual is None:
        return Case(pair, "missing", failed=not policy.allow_missing, findings=notes)
    if pair.expected is None:
        return Case(pair, "unexpected", failed=not policy.allow_unexpected, findings=notes)
    if tensors := pair.tensors:
        reasons = _structural_reasons(pair, *tensors, options)
        status = _status(reasons, equal=True)
    elif any(isinstance(item.leaf, Tensor) for item in pair.items):
        status, reasons = "different", ("type",)
    else:
        status, reasons = judge_plain(pair.expected.leaf, pair.actual.leaf, policy)
    return Case(pair, status, failed=bool(reasons), reasons=reasons, findings=notes)


def _badness(judged: Judged) -> tuple[object, ...]:
    case = judged.case
    distance = case.tally.moments.max_abs if case.tally and case.tally.moments else 0.0
    return case.error is not None, case.failed, case.status == "close", distance


def _worst_rank(pair: Pair, copies: list[Judged]) -> Judged:
    worst = max(copies, key=_badness)
    case = worst.case
    if case.status == "different":
        ranks = (rank for rank, _ in pair.by_rank)
        failing = [rank for rank, copy in zip(ranks, copies, strict=True) if copy.case.failed]
        case.findings += tuple(note for note in pair.notes if note not in case.findings)
        case.findings += (rank_finding(failing, len(copies)),)
    return worst

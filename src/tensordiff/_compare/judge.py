"""Gives each pair its case: by its structure, and by its criterion once it has been measured."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING

from tensordiff._base.errors import TensorDiffError
from tensordiff._base.phrases import counted, some
from tensordiff._base.records import NamedTuple
from tensordiff._explain.evidence import Evidence, evidence_for
from tensordiff._model.dump import Fault
from tensordiff._model.pair import Pair
from tensordiff._model.results import Status
from tensordiff._options.options import flag
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._pairing.request import Request
from tensordiff._scan.chunk import Measured
from tensordiff._scan.log_probs import LogProbSums
from tensordiff._scan.profile import Spreads
from tensordiff._scan.task import Task
from tensordiff._tensor import views
from tensordiff._tensor.boxes import Shape, ravel, unravel

from .accounts import Accounts
from .case import Case
from .criteria.budget import bounds_for, budget_of
from .criteria.criterion import Criterion, Ruling, Setting, Subject, Treatment
from .criteria.table import Criteria
from .logits import LogitsFinder
from .measure import Measurer
from .structure import by_structure, structural_reasons

if TYPE_CHECKING:
    from tensordiff._fingerprint.estimate import Estimate

    from .criteria.noise import Noise
    from .criteria.printed import PrintedCheck
    from .merge import MergeCheck

# These need each element, which a fingerprint does not hold.
_NEED_VALUES = ("trace", "min_top1", "max_kl", "adapter")
_TOLERANCES = ("rtol", "atol")


class Judged(NamedTuple):
    case: Case
    evidence: tuple[Evidence, ...] = ()  # large, so it is dropped once the case is explained


class Judge:
    """One is made for each plan."""

    def __init__(
        self,
        request: Request,
        setting: Setting,
        logits: LogitsFinder,
        noise: Noise | None,
        with_pictures: bool,
        own: Criterion | None = None,
    ) -> None:
        """`noise` is the mode's criterion for activations, and `own` that for anything else."""
        self._options, self._logits, self._with_pictures = setting.options, logits, with_pictures
        self._padding, self._precisions = setting.padding, setting.precisions
        self.noise, self._criteria = noise, Criteria(setting, noise or own)
        self._merges, self.accounts = _merge_check(setting), Accounts(request)
        self._joined_fingerprints, self._unsure_estimates = 0, list[str]()
        self._printed_check: PrintedCheck | None = None

    def judge(self, pairs: Sequence[Pair], measurer: Measurer) -> Iterator[Judged]:
        """In order, each as soon as it is read. A pair with copies on ranks gets its worst."""
        for pair in pairs:
            if pair.set_aside:
                self.accounts.set_aside(pair, *pair.set_aside)
        pairs = [pair for pair in pairs if not pair.set_aside]
        judged = self.judge_each([copy for pair in pairs for copy in pair.copies], measurer)
        for count, pair in enumerate(pairs, 1):
            result = _worst_rank(pair, judged) if pair.by_rank else next(judged)
            self.accounts.add(pair, result.case)
            yield result
            if self._options.fail_fast and result.case.failed:
                for unread in pairs[count:]:
                    self.accounts.set_aside(unread, Code.AFTER_A_FAILURE, "after the first failure")
                return

    def notices(self) -> list[Notice]:
        """Asked for after the last case."""
        notices = [*self.accounts.notices(), *self._criteria.notices()]
        notices += self._merges.notices() if self._merges else []
        if self._printed_check:
            notices += self._printed_check.notices()
        if self._joined_fingerprints:
            joined = counted(self._joined_fingerprints, "joined or transposed tensor")
            text = f"{joined}: compared by checksums, since SHA-256 hashes cannot be joined"
            notices.append(Notice(Code.NOTE, text))
        if unsure := tuple(self._unsure_estimates):
            text = (
                f"the change to {some(unsure)} follows a pattern. A joined, transposed or version"
                " 1 fingerprint can underestimate such a change; compare the tensors themselves,"
                " or new fingerprints of the whole tensors"
            )
            label = f"{counted(len(unsure), 'estimate')} may be too small"
            notices.append(Notice(Code.ESTIMATE_UNSURE, text, keys=unsure, label=label))
        return notices

    def judge_each(self, pairs: Sequence[Pair], measurer: Measurer) -> Iterator[Judged]:
        """One case for each pair, with no account kept of it."""
        subjects = deque(map(self._subject, pairs))
        to_read = [subject for subject in subjects if subject]
        criteria = deque(self._criteria.assign(to_read))
        summed = self._estimates([s.pair for s in to_read if s.has_fingerprint], measurer)
        results = self._measurements(to_read, criteria, measurer)
        del to_read  # each subject is let go once it is judged, since there may be very many
        for pair in pairs:
            if (subject := subjects.popleft()) is None:
                yield Judged(by_structure(pair, self._options))
            elif subject.has_fingerprint:
                yield Judged(self._by_estimate(subject, criteria.popleft(), next(summed)))
            else:
                yield self._by_scan(subject, criteria.popleft(), next(results))

    def _measurements(
        self, subjects: Sequence[Subject], criteria: Iterable[Criterion], measurer: Measurer
    ) -> Iterator[Measured | Fault]:
        """Of the subjects that have values. Each task is made when its turn comes."""
        has_values = [not subject.has_fingerprint for subject in subjects]
        scanned = deque(compress(subjects, has_values))
        tasks = (
            self._task(scanned.popleft(), criterion)
            for criterion in list(compress(criteria, has_values))
        )
        return measurer.measure(list(scanned), tasks)

    def _subject(self, pair: Pair) -> Subject | None:
        tensors = None if self._options.structure_only else pair.tensors
        if tensors is None:
            return None
        expected, actual = tensors
        # A fingerprint of another shape is still measured, since it may show a transpose.
        if expected.shape != actual.shape and not pair.has_fingerprint:
            return None
        budget = budget_of(expected, actual, pair.policy, self._options)
        bounds = bounds_for(
            expected.element_type, actual.element_type, pair.policy, budget.rounding
        )
        subject = Subject(pair, expected, actual, budget, bounds, self._logits.treatment(pair))
        if (expected.is_printed or actual.is_printed) and not pair.has_fingerprint:
            subject = _with_printed_numbers(subject)
        if self._precisions is None:
            return subject
        padding = self._padding.of(pair, subject.treatment.as_log_probs) if self._padding else None
        if subject.printed and subject.printed.is_cut:
            padding = None  # it marks the rows of the whole tensor
        return subject._replace(padding=padding, precision=self._precisions.of(pair))

    def _task(self, subject: Subject, criterion: Criterion) -> Task:
        expected, actual = subject.expected, subject.actual
        makers = criterion.needs(subject) + self._logits.needs(subject)
        if subject.printed:
            makers += self._printed.needs(subject.printed, criterion.axes(subject))
        if axes := criterion.axes(subject):
            expected, actual = views.permute(expected, axes), views.permute(actual, axes)
        elif self._options.explain and not (self.noise or subject.printed):
            # A trace explains one entry, and to other bounds than those of the tally.
            makers += evidence_for(expected, subject.pair.rank_maps)
        if self._merges:
            makers += self._merges.needs(subject, expected)
        if self._with_pictures and expected.element_type.numeric and actual.element_type.numeric:
            makers += (partial(Spreads, sides=2),)
        return Task((expected, actual), subject.bounds, makers, criterion.scaled_bounds(subject))

    @property
    def _printed(self) -> PrintedCheck:
        from .criteria.printed import PrintedCheck

        self._printed_check = self._printed_check or PrintedCheck()
        return self._printed_check

    def _estimates(self, pairs: Sequence[Pair], measurer: Measurer) -> Iterator[Estimate | Fault]:
        if not pairs:
            return iter(())
        from tensordiff._fingerprint.estimate import estimates

        asked = [
            flag(name)
            for name in (*_NEED_VALUES, *_TOLERANCES)
            if getattr(self._options, name) not in (None, False, 0)
        ]
        asked += [
            f"the {name} of a rule for {pair.key}"
            for pair in pairs
            for name in _TOLERANCES
            if getattr(pair.policy, name)
        ]
        if asked:
            raise TensorDiffError(
                f"{asked[0]} needs the values; against a fingerprint, give --max-rel-l2"
            )
        return estimates(pairs, measurer.workers)

    def _by_estimate(self, subject: Subject, criterion: Criterion, found: Estimate | Fault) -> Case:
        if isinstance(found, Fault):
            return self._unreadable(subject, found)
        if found.stats is None:
            case = by_structure(subject.pair, self._options)
        else:
            case = self._case(subject, found.measured, criterion.rule_on(subject, found.measured))
            case.estimate = found.stats
        if found.cause and {"values", "shape"} & set(case.reasons):
            case.findings += (found.cause,)
        self._joined_fingerprints += found.is_joined
        if found.may_be_too_small and not case.failed:
            self._unsure_estimates.append(subject.pair.key)
        return case

    def _by_scan(
        self, subject: Subject, criterion: Criterion, measured: Measured | Fault
    ) -> Judged:
        if isinstance(measured, Fault):
            return Judged(self._unreadable(subject, measured))
        if axes := criterion.axes(subject):
            back = partial(_position_before, subject.expected.shape, axes)
            measured = measured._replace(tally=measured.tally.moved(back))
        ruling = criterion.rule_on(subject, measured)
        if self._merges and measured.accumulators:
            ruling = self._merges.amend(ruling, subject, measured)
        if ruling.by_token is not None and not self._with_pictures:
            ruling = ruling._replace(by_token=None)
        if subject.printed:
            ruling, measured = self._printed.amend(subject, ruling, measured)
        case = self._case(subject, measured, ruling)
        case.printed = subject.printed
        case.bounds, case.tally = measured.bounds, measured.tally
        if not measured.accumulators:
            return Judged(case)
        if subject.treatment.as_logits and not (subject.printed and subject.printed.is_cut):
            case.logits = self._logits.figures(measured)
        elif subject.treatment.as_log_probs:
            case.log_probs = measured.needed(LogProbSums).figures
        if spreads := measured.of(Spreads):
            case.spreads = tuple(spreads.sides)
        return Judged(case, tuple(a for a in measured.accumulators if isinstance(a, Evidence)))

    def _case(self, subject: Subject, measured: Measured, ruling: Ruling) -> Case:
        pair, reasons = subject.pair, self._structural_reasons(subject)
        if not ruling.passes:
            reasons = ("values", *reasons)
        status: Status = "different" if reasons else "equal" if measured.tally.equal else "close"
        return Case(
            pair,
            status,
            bool(reasons),
            reasons,
            findings=pair.notes + ruling.findings,
            ruling=ruling,
        )

    def _structural_reasons(self, subject: Subject) -> tuple[str, ...]:
        tensors = subject.pair.tensors
        assert tensors
        return structural_reasons(subject.pair, *tensors, self._options)

    def _unreadable(self, subject: Subject, fault: Fault) -> Case:
        pair, reasons = subject.pair, self._structural_reasons(subject)
        return Case(pair, "error", True, reasons, fault.cause, pair.notes)


def _with_printed_numbers(subject: Subject) -> Subject:
    from .criteria.printed_pair import PrintedPair

    if not (subject.expected.element_type.numeric and subject.actual.element_type.numeric):
        return subject
    policy = subject.pair.policy
    printed = PrintedPair(subject.expected, subject.actual, policy.rtol == policy.atol == 0)
    bounds = bounds_for(*printed.types, policy, subject.budget.rounding)
    expected, actual = printed.judged
    if printed.is_cut and not subject.treatment.is_gated:  # corners are no distribution
        subject = subject._replace(treatment=Treatment())
    return subject._replace(expected=expected, actual=actual, bounds=bounds, printed=printed)


def _merge_check(setting: Setting) -> MergeCheck | None:
    if not setting.options.adapter:
        return None
    from .merge import MergeCheck

    return MergeCheck()


def _position_before(shape: Shape, axes: Shape, position: int) -> int:
    """From a position in the tensor with its axes in that order."""
    index = dict(zip(axes, unravel(position, tuple(shape[axis] for axis in axes)), strict=True))
    return ravel([index[axis] for axis in sorted(index)], shape)


def _badness(judged: Judged) -> tuple[object, ...]:
    case = judged.case
    distance = case.tally.moments.max_abs if case.tally and case.tally.moments else 0.0
    shows_nothing = bool(case.tally and case.tally.pairs and not case.tally.moments)  # all NaN
    return case.error is not None, case.failed, shows_nothing, case.status == "close", distance


def _worst_rank(pair: Pair, judged: Iterator[Judged]) -> Judged:
    """Takes the case of each of the pair's copies."""
    copies = [(rank, next(judged)) for rank, _ in pair.by_rank]
    worst = max((copy for _, copy in copies), key=_badness)
    case = worst.case
    if case.status == "different":
        from tensordiff._explain.places import rank_finding

        failing = [rank for rank, copy in copies if copy.case.failed]
        case.findings += tuple(note for note in pair.notes if note not in case.findings)
        case.findings += (rank_finding(failing, len(copies)),)
    return worst

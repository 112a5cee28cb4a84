"""A comparison from start to end: load, plan, judge, explain, advise and decide."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

from tensordiff._advice.next_steps import next_steps
from tensordiff._advice.pairing import ways_to_pair
from tensordiff._advice.resume import explain_resume
from tensordiff._advice.steps import Adviser, Step
from tensordiff._advice.tolerance import mark_tolerance_offers
from tensordiff._base.errors import TensorDiffError
from tensordiff._base.phrases import some
from tensordiff._base.precisions import PRECISIONS
from tensordiff._base.progress import Progress, no_progress
from tensordiff._base.records import record
from tensordiff._beside.everything import judge_beside
from tensordiff._compare import explain
from tensordiff._compare.accounts import trouble_in
from tensordiff._compare.case import Case, entry_of
from tensordiff._compare.foreign import settle_foreign_weights
from tensordiff._compare.judge import Judged
from tensordiff._compare.modes.choice import mode_for
from tensordiff._compare.modes.weights import Means, Mode
from tensordiff._compare.nonfinite import NonFinitePairs, shares_nan
from tensordiff._loading.load import decoded, load_dump, read_dump
from tensordiff._model.comparison import Comparison
from tensordiff._model.dump import Dump
from tensordiff._model.results import Coverage, Divergence, Entry, Picture, SideFile, Trace
from tensordiff._options.config import Rule, settings
from tensordiff._options.options import Options
from tensordiff._outcome.codes import Code, Fate
from tensordiff._outcome.inventory import Inventory
from tensordiff._outcome.notices import Notice, Staged, has_code, skipped_files, warning_texts
from tensordiff._outcome.verdict import decide
from tensordiff._pairing.members import Inferred
from tensordiff._pairing.plan import Plan
from tensordiff._pairing.request import Request
from tensordiff._scan.jobs import Workers
from tensordiff._scan.workers import workers_for
from tensordiff._storage.inputs import Inputs


@record
class Examination:
    """All that was found in two inputs. The verdict is still to be drawn from it."""

    names: tuple[str, str]
    options: Options
    inventories: tuple[Inventory, ...]
    notices: Sequence[Notice]
    entries: tuple[Entry, ...]
    side_files: tuple[SideFile, ...]
    coverage: Coverage
    trace: Trace | None
    divergences: tuple[Divergence, ...]
    pictures: Mapping[str, Picture]
    coarser_precisions: Sequence[str] = ()  # that the first failure of a float32 run looks like
    inferred: Inferred | None = None

    @property
    def has_failed(self) -> bool:
        return any(notice.code.fate in (Fate.DIFFERS, Fate.ERROR) for notice in self.notices)

    @property
    def is_a_replay(self) -> bool:
        return self.trace is not None and self.trace.replayed

    def concluded(self) -> Comparison:
        return Comparison(
            *self.names,
            _outcome=decide(
                self.inventories, self.notices, self.options.strict, self.options.allow_undecided
            ),
            entries=self.entries,
            side_files=self.side_files,
            coverage=self.coverage,
            structure_only=self.options.structure_only,
            trace=self.trace,
            divergences=self.divergences,
            _pictures=self.pictures,
        )


class Comparing:
    """Two inputs that are read once, and can be examined under several sets of options."""

    def __init__(
        self, dumps: Sequence[Dump], options: Options, rules: Sequence[Rule], means: Means
    ) -> None:
        """A third dump is the baseline."""
        self.options, self.rules, self._means = options, rules, means
        self._read, self._decoded = dumps, dict[tuple[bool, bool], list[Dump]]()
        self._adapter = options.adapter and load_dump(options.adapter, inputs=means.inputs)

    def request_for(self, options: Options) -> Request:
        expected, actual = self._dumps_for(options)[:2]
        return Request(expected, actual, options, self.rules, self._adapter or None)

    def _dumps_for(self, options: Options) -> list[Dump]:
        how = options.consolidate, options.dequantize
        if how not in self._decoded:
            self._decoded[how] = [decoded(dump, options) for dump in self._read]
            for dump in self._decoded[how]:
                _refuse_empty(dump)
        return self._decoded[how]

    def examined(self, options: Options) -> Examination:
        found = self.examined_unless(options, lambda plan, request: None)
        assert isinstance(found, Examination)
        return found

    def examined_unless(self, options: Options, advise: Adviser) -> Examination | Step:
        """If `advise` has a step for the plan, no values are read."""
        request, dumps = self.request_for(options), self._dumps_for(options)
        means = self._means._replace(baseline=dumps[2] if dumps[2:] else None)
        of_loading = [notice for dump in dumps for notice in dump.notices]
        with mode_for(request, means) as mode:
            plan = mode.plan()
            if step := advise(plan.result, request):
                return step
            found = _examined(mode, plan, means, list(of_loading))
        found = _with_a_second_opinion(found, mode, means, of_loading)
        return _in_the_precision_that_fits(found, request, means, of_loading)

    def recheck(self, found: Examination) -> None:
        """Raises if a remote file has changed since it was opened."""
        if not has_code(Code.TROUBLE, found.notices):
            for dump in self._read:
                if dump.recheck:
                    dump.recheck()


@contextmanager
def comparing(
    expected: Any,
    actual: Any,
    keywords: Mapping[str, Any],
    progress: Progress = no_progress,
    with_pictures: bool = False,
    inputs: Inputs | None = None,
) -> Iterator[Comparing]:
    inputs = inputs or Inputs()
    options, rules = settings(keywords, inputs)
    given = [expected, actual] if options.baseline is None else [expected, actual, options.baseline]
    dumps = [read_dump(location, options, inputs) for location in given]
    with workers_for(options, remote=any(dump.recheck for dump in dumps)) as workers:
        settle_foreign_weights(dumps, options, workers)
        yield Comparing(dumps, options, rules, Means(inputs, workers, progress, with_pictures))


def run_comparison(expected: Any, actual: Any, keywords: Mapping[str, Any]) -> Comparison:
    """Trouble that stops the run is raised; trouble that does not is in the result."""
    return examine(expected, actual, keywords).concluded()


def examine(
    expected: Any, actual: Any, keywords: Mapping[str, Any], with_pictures: bool = False
) -> Examination:
    """Under just these options. `answer.py` goes on under those that it would suggest."""
    with comparing(expected, actual, keywords, with_pictures=with_pictures) as inputs:
        found = inputs.examined(inputs.options)
    inputs.recheck(found)
    return found


def _in_the_precision_that_fits(
    found: Examination, request: Request, means: Means, notices: Sequence[Notice]
) -> Examination:
    """Where nobody has stated a precision, one that fits makes a failure undecided."""
    if not found.coarser_precisions:
        return found
    from tensordiff._compare.coarser import could_be_more_noise, doubt_about

    first, best = next(entry.key for entry in found.entries if entry.failed), found
    for precision in found.coarser_precisions:
        options = replace(request.options, precision=precision)
        doubt = doubt_about(precision, first)
        other = _in_its_mode(request._replace(options=options), means, [*notices, doubt])
        if not other.has_failed:
            return other
        later = next((entry for entry in other.entries if entry.failed), None)
        if later and later.key != first:  # a fault further on stands out from that noise
            if not could_be_more_noise(later):
                return other
            best = other if best is found else best
    return best


def _in_its_mode(request: Request, means: Means, notices: Sequence[Notice]) -> Examination:
    with mode_for(request, means) as mode:
        found = _examined(mode, mode.plan(), means, list(notices))
    return _with_a_second_opinion(found, mode, means, notices)


def _with_a_second_opinion(
    found: Examination, mode: Mode, means: Means, notices: Sequence[Notice]
) -> Examination:
    if found.has_failed or not (second := mode.second_opinion()):
        return found
    with closing(second):
        other = _examined(second, second.plan(), means, list(notices))
    return other if other.has_failed else found


def plan_of(expected: Dump, actual: Dump, keywords: Mapping[str, Any]) -> Staged[Plan]:
    """The pairs that a comparison would judge."""
    options, rules = settings(keywords, inputs := Inputs())
    request = Request(expected, actual, options, rules)
    with (
        workers_for(options, remote=False) as workers,
        mode_for(request, Means(inputs, workers)) as mode,
    ):
        return mode.plan()


def _refuse_empty(dump: Dump) -> None:
    if dump.is_empty:
        skipped = [f"{file.file}: {file.why}" for file in skipped_files(dump.notices)]
        why = warning_texts(dump.notices) or skipped or ["it is empty"]
        raise TensorDiffError(f"{dump.name}: nothing to compare ({some(why, 2)})")


def _examined(
    mode: Mode, planned: Staged[Plan], means: Means, notices: list[Notice]
) -> Examination:
    request, workers = mode.request, means.workers
    expected, actual, options = request.expected, request.actual, request.options

    plan, of_planning = planned
    notices += [*of_planning, *ways_to_pair(plan, request)]

    judge = mode.judge_of(plan)
    judged = filter(_is_worth_a_line, judge.judge(plan.pairs, mode.measurer))
    cases = _explained(judged, mode, plan, notices, workers)  # the tensors are read here
    notices = mode.with_causes([*notices, *judge.notices()], cases)
    trace, divergences = mode.described(plan), mode.divergences(cases, plan)
    drawn: Mapping[str, Picture] = {}
    if means.with_pictures:
        from tensordiff._compare.pictures import pictures

        drawn = pictures(cases, {each.key for each in divergences}, workers)
    if not options.fail_fast:
        mark_tolerance_offers(cases)

    if trace and PRECISIONS[trace.precision].is_quantized:
        from tensordiff._compare.added_errors import added_errors

        trace = replace(trace, added_errors=added_errors(cases))
    may_doubt_precision = trace is not None and _is_taken_for_float32(trace, options)
    coarser = _coarser_precisions(cases) if may_doubt_precision and trace and trace.ordered else []
    nonfinite = NonFinitePairs()
    plan.pairs.clear()  # so that each pair's memory can go to its entry
    entries, causes = explain_resume(tuple(_entries(cases, nonfinite)), expected, actual)
    if may_doubt_precision and all(dump.is_a_recording for dump in request.dumps):
        from tensordiff._activations.float64 import doubts_about_float64

        notices += doubts_about_float64(entries)
    side_files, said = judge_beside(request, [*notices, *causes, *nonfinite.notices()], workers)
    notices = list(said)
    if divergences:  # after one, values are left over because of it
        notices = [notice for notice in notices if notice.code is not Code.LEFT_OVER]
    totals = expected.tensor_elements, actual.tensor_elements
    # The user may have selected settings alone, and an unknown GGUF may leave nothing to judge.
    if entries or not (side_files or any(each.code is Code.UNKNOWN_CONVERSION for each in notices)):
        notices += trouble_in(entries, both_hold_tensors=all(totals))
    notices += next_steps(entries, notices, request, trace, plan.ordered)
    expected_share, actual_share = map(_share, judge.accounts.elements_judged, totals)
    return Examination(
        names=(expected.name, actual.name),
        options=options,
        inventories=(expected.inventory, actual.inventory),
        notices=notices,
        entries=entries,
        side_files=side_files,
        coverage=Coverage(expected_share, actual_share, judge.accounts.knows_all_sizes),
        trace=trace,
        divergences=divergences,
        pictures=drawn,
        coarser_precisions=coarser,
        inferred=plan.inferred,
    )


def _is_taken_for_float32(trace: Trace, options: Options) -> bool:
    is_stated = options.precision or options.baseline is not None or options.trace_threshold
    return not (trace.is_half_precision or is_stated)


def _coarser_precisions(cases: Sequence[Case]) -> list[str]:
    from tensordiff._compare.coarser import coarser_precisions

    return coarser_precisions(cases)


def _explained(
    judged: Iterable[Judged], mode: Mode, plan: Plan, notices: Sequence[Notice], workers: Workers
) -> list[Case]:
    options = mode.request.options
    # A shard that is taken for a whole tensor looks padded, and that advice would do harm.
    if not options.explain or options.structure_only or has_code(Code.LOOKS_SHARDED, notices):
        return [case for case, _ in judged]
    codes_are_raw = not options.dequantize and has_code(Code.LOOKS_QUANTIZED, notices)
    cases = explain.diagnosed(judged, workers, mode.errors_travel and plan.ordered, codes_are_raw)
    explain.add_relatives(mode.may_have_relatives(cases, plan), cases, mode.request, workers)
    explain.add_means(cases, workers)
    return cases


def _is_worth_a_line(judged: Judged) -> bool:
    """What only describes an object, such as its class, is listed when there is a word to say."""
    case = judged.case
    first = case.pair.expected or case.pair.actual
    if first is None or first.owner is None or case.status != "equal":
        return True
    return shares_nan(entry_of(case))


def _entries(cases: list[Case], nonfinite: NonFinitePairs) -> Iterator[Entry]:
    """Empties the list as it goes, so that the two never take memory together."""
    cases.reverse()
    while cases:
        case = cases.pop()
        entry = entry_of(case)
        nonfinite.look_at(case, entry)
        yield entry


def _share(part: float, whole: int) -> float:
    return min(part / whole, 1.0) if whole else 1.0

"""A comparison from start to end: load, pair, judge, explain, report."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tensordiff._activations.baseline import Baseline
from tensordiff._activations.blame import Blame, Step
from tensordiff._activations.mask import attention_mask, read_mask
from tensordiff._activations.order import in_listed_order
from tensordiff._activations.routing import Routing
from tensordiff._activations.tokens import Tokens
from tensordiff._advice import next_steps as advice
from tensordiff._advice.resume import explain_resume
from tensordiff._advice.tolerance import mark_tolerance_offers
from tensordiff._base.errors import TensorDiffError
from tensordiff._base.phrases import counted, some
from tensordiff._compare import explain
from tensordiff._compare.case import Case, entry_of
from tensordiff._compare.criteria.criterion import Setting
from tensordiff._compare.foreign import settle_foreign_weights
from tensordiff._compare.judge import Judge, Judged
from tensordiff._compare.logits import LogitsReporter
from tensordiff._compare.pictures import pictures
from tensordiff._compare.side_files import compare_side_files
from tensordiff._loading.load import load_dump
from tensordiff._model.dump import Dump
from tensordiff._model.results import Coverage, Divergence, Entry, Report, Side
from tensordiff._options.config import Rule, settings
from tensordiff._options.options import Options
from tensordiff._outcome.notices import (
    Discrepancy,
    LeftOut,
    LooksQuantized,
    LooksSharded,
    Notice,
    Skipped,
    Staged,
    Suggestion,
    left_out_counts,
    of_kind,
    warning_texts,
)
from tensordiff._pairing.infer.auto import TO_CONSOLIDATE
from tensordiff._pairing.plan import Plan, make_plan
from tensordiff._pairing.request import Request
from tensordiff._scan.jobs import Workers
from tensordiff._scan.scan import Progress, no_progress
from tensordiff._scan.workers import workers_for
from tensordiff._storage.inputs import Inputs


def run_comparison(
    expected: Any,
    actual: Any,
    keywords: Mapping[str, Any],
    progress: Progress = no_progress,
    with_pictures: bool = False,
    inputs: Inputs | None = None,
) -> Report:
    """Trouble that stops the run is raised; trouble that does not is in the report."""
    inputs = inputs or Inputs()
    options, rules = settings(keywords, inputs)
    given = [expected, actual] if options.baseline is None else [expected, actual, options.baseline]
    dumps = [load_dump(location, options, inputs) for location in given]
    rechecks = [dump.recheck for dump in dumps if dump.recheck]
    with workers_for(options, remote=bool(rechecks)) as workers:
        settle_foreign_weights(dumps, options, workers)
        for dump in dumps:
            _refuse_empty(dump)
        report = _Comparison(dumps, options, rules, inputs, workers).run(progress, with_pictures)
    for recheck in () if report.trouble else rechecks:
        recheck()
    return report


def plan_of(expected: Dump, actual: Dump, keywords: Mapping[str, Any]) -> Staged[Plan]:
    """The pairs that a comparison would judge."""
    options, rules = settings(keywords, inputs := Inputs())
    with workers_for(options, remote=False) as workers:
        return _Comparison([expected, actual], options, rules, inputs, workers).plan()


def _refuse_empty(dump: Dump) -> None:
    if dump.is_empty:
        skipped = [f"{file.file}: {file.why}" for file in of_kind(Skipped, dump.notices)]
        why = warning_texts(dump.notices) or skipped or ["it is empty"]
        raise TensorDiffError(f"{dump.name}: nothing to compare ({some(why, 2)})")


class _Comparison:
    def __init__(
        self,
        dumps: list[Dump],
        options: Options,
        rules: list[Rule],
        inputs: Inputs,
        workers: Workers,
    ) -> None:
        self._dumps, self._options, self._inputs, self._workers = dumps, options, inputs, workers
        adapter = None if options.adapter is None else load_dump(options.adapter, inputs=inputs)
        self._request = Request(dumps[0], dumps[1], options, rules, adapter)
        self._baseline: Baseline | None = None
        self._notices: list[Notice] = [notice for dump in dumps for notice in dump.notices]

    def run(self, progress: Progress, with_pictures: bool) -> Report:
        expected, actual, options = self._request[:3]
        plan, notices = self.plan()
        self._notices += notices
        setting = self._setting(plan)
        logits = LogitsReporter(options, plan.pairs, setting.mask, self._inputs)
        judge = Judge(setting, logits, with_pictures)
        judged = judge.judge(plan.pairs, self._workers, progress)  # lazy, up to `_explained`
        if options.trace:
            judged = self._without_shuffled(judged, judge.criteria.noise.routing)
        if options.fail_fast:
            judged = self._until_a_failure(judged, len(plan.pairs))
        follows_order = options.trace and plan.ordered
        cases = self._explained(filter(_is_worth_a_line, judged), follows_order and not plan.replay)
        divergences = _divergences(cases, stand_alone=bool(plan.replay)) if follows_order else ()
        divergence = divergences[0] if divergences else None
        first = {each.key for each in divergences}
        drawn = pictures(cases, first, self._workers) if with_pictures else {}
        # A tolerance would also hold for the pairs that are still to be found, or to be read.
        if not (options.fail_fast or {"missing", "unexpected"} <= {c.status for c in cases}):
            mark_tolerance_offers(cases)
        entries, leads = explain_resume(tuple(_entries(cases)), (expected, actual))
        totals = expected.tensor_elements, actual.tensor_elements
        notices = self._notices + judge.criteria.notices() + judge.notices
        notices += advice.cautions(expected, actual, entries, options.align or bool(plan.replay))
        if (expected.is_per_rank or actual.is_per_rank) and any(entry.failed for entry in entries):
            notices.append(TO_CONSOLIDATE)
        notices += advice.suggestions(entries, of_kind(Suggestion, notices), plan.ordered, options)
        return Report(
            expected=expected.name,
            actual=actual.name,
            entries=entries,
            skipped=of_kind(Skipped, notices),
            suggestions=of_kind(Suggestion, notices),
            warnings=warning_texts(notices),
            left_out=left_out_counts(notices),
            structure_only=options.structure_only,
            trace=judge.criteria.noise.trace,
            first_divergence=divergence,
            trouble=_trouble(entries, both_hold_tensors=all(totals)),
            _pictures=drawn,
            coverage=Coverage(*map(_share, judge.elements_judged, totals)),
            side_files=compare_side_files(expected, actual, options, self._workers),
            discrepancies=tuple({each.label: None for each in of_kind(Discrepancy, notices)}),
            strict=options.strict,
            divergences=divergences,
            causes=leads,
        )

    def plan(self) -> Staged[Plan]:
        return self._plan(self._request)

    def _plan(self, request: Request) -> Staged[Plan]:
        plan, notices = self._by_name(request)
        if plan.replay:
            return Staged(plan, notices)
        if not (request.options.align or (request.options.trace and request.options.auto_pair)):
            return Staged(plan, notices)
        from tensordiff._compare.align import aligned, needs_aligning

        if not needs_aligning(plan, request):
            return Staged(plan, notices)
        if request.options.auto_pair:
            own_names = replace(request.options, auto_pair=False)
            plan, notices = self._by_name(request._replace(options=own_names))
        plan, more = aligned(plan, request, partial(self._try_out, request))
        return Staged(plan, [*(n for n in notices if not isinstance(n, Suggestion)), *more])

    def _by_name(self, request: Request) -> Staged[Plan]:
        plan, notices = make_plan(request)
        if request.options.order is None:
            return Staged(plan, notices)
        plan, more = in_listed_order(plan, request.options.order, self._inputs)
        return Staged(plan, [*notices, *more])

    def _try_out(self, request: Request, plan: Plan) -> Iterator[Case]:
        options = replace(self._options, logits=(), min_top1=None, max_kl=None, tokenizer=None)
        setting = self._setting(plan, with_baseline=request is self._request)
        logits = LogitsReporter(options, (), None, self._inputs)
        judge = Judge(setting._replace(options=options, is_trial=True), logits, with_pictures=False)
        return (case for case, _ in judge.judge(plan.pairs, self._workers, no_progress))

    def _setting(self, plan: Plan, with_baseline: bool = True) -> Setting:
        options = self._options
        mask = None if options.mask is None else read_mask(options.mask, self._dumps)
        if mask is None and plan.replay:
            mask = attention_mask(self._request.expected)
        tokens = Tokens.of(plan.pairs if options.trace else (), plan.positions)
        if options.baseline is not None and with_baseline and self._baseline is None:
            against_good_run, _ = self._plan(self._request._replace(actual=self._dumps[2]))
            self._baseline = Baseline(against_good_run.pairs, mask, tokens, self._workers)
        if plan.replay and options.baseline is not None:
            raise TensorDiffError("--baseline has no effect on a replay, in which no noise gathers")
        is_torch = bool(self._request.actual.weight_types)
        return Setting(
            options,
            plan.ordered,
            mask,
            self._baseline,
            tokens,
            replay=plan.replay,
            actual_is_torch=is_torch,
        )

    def _without_shuffled(self, judged: Iterable[Judged], routing: Routing) -> Iterator[Judged]:
        for each in judged:
            if routing.has_shuffled(each.case.pair):
                self._notices.append(LeftOut("values within experts, after a near tie", 1))
            else:
                yield each

    def _until_a_failure(self, judged: Iterable[Judged], total: int) -> Iterator[Judged]:
        for count, each in enumerate(judged, 1):
            yield each
            if each.case.failed:
                if count < total:
                    self._notices.append(LeftOut("after the first failure", total - count))
                return

    def _explained(self, judged: Iterable[Judged], follows_order: bool) -> list[Case]:
        options = self._options
        # A shard that is taken for a whole tensor looks padded, and that advice would do harm.
        if not options.explain or options.structure_only or of_kind(LooksSharded, self._notices):
            return [case for case, _ in judged]
        codes_are_raw = not options.dequantize and bool(of_kind(LooksQuantized, self._notices))
        cases = chosen = explain.diagnosed(judged, self._workers, follows_order, codes_are_raw)
        if options.trace and self._request.expected.replay:
            chosen = []  # each value was fed on, and so is its neighbour's too
        elif options.trace:
            diverged = [case for case in cases if case.has_diverged] if follows_order else []
            # An activation equals its neighbour's input without being tied to it.
            chosen = diverged[:1] or [case for case in cases if len(case.pair.items) == 2]
        explain.add_relatives(chosen, cases, self._workers)
        explain.add_means(cases, self._workers)
        return cases


def _is_worth_a_line(judged: Judged) -> bool:
    """What only describes an object, such as its class, is listed when there is a word to say."""
    case = judged.case
    first = case.pair.expected or case.pair.actual
    if first is None or first.owner is None or case.status != "equal":
        return True
    return advice.shares_nan(entry_of(case))


def _divergences(cases: Sequence[Case], stand_alone: bool) -> tuple[Divergence, ...]:
    """The first; or where no error has travelled, the first of each module."""
    diverged = [at for at, case in enumerate(cases) if case.has_diverged]
    if not diverged:
        return ()
    outcomes: dict[str, Any] = {"equal": "good", "close": "good", "missing": "unpaired"}
    blame = Blame(
        [Step(case.pair, outcomes.get(case.status, "bad")) for case in cases], stand_alone
    )
    found: dict[str | None, Divergence] = {}
    for at in diverged if stand_alone else diverged[:1]:
        each = blame.of(at, downstream=0 if stand_alone else len(diverged) - 1)
        found.setdefault(each.module, replace(each, findings=cases[at].findings))
    return tuple(found.values())


def _entries(cases: list[Case]) -> Iterator[Entry]:
    """Empties the list as it goes, so that the two never take memory together."""
    cases.reverse()
    while cases:
        yield entry_of(cases.pop())


def _share(part: float, whole: int) -> float:
    return min(part / whole, 1.0) if whole else 1.0


def _has_elements(side: Side | None) -> bool:
    return side is not None and side.shape is not None and 0 not in side.shape


def _trouble(entries: Sequence[Entry], both_hold_tensors: bool) -> str | None:
    if causes := list(dict.fromkeys(entry.error for entry in entries if entry.error)):
        more = f" (and {counted(len(causes) - 1, 'more error')})" if causes[1:] else ""
        return causes[0] + more
    if not any(entry.failed or (entry.expected and entry.actual) for entry in entries):
        return "nothing to compare: no selected key is on both sides"
    if both_hold_tensors and not any(entry.failed for entry in entries):
        tensors = [e for e in entries if _has_elements(e.expected) or _has_elements(e.actual)]
        if tensors and not any(entry.expected and entry.actual for entry in tensors):
            return "no tensor was compared: both sides hold some, but none under the same key"
    return None

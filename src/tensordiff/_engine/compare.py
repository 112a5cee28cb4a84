"""A comparison from start to end."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from .._core.dump import Dump
from .._core.errors import TensorDiffError
from .._core.options import Options
from .._core.phrases import counted, some
from .._core.results import Divergence, Entry, Report
from .._explain.divergence import first_divergence
from .._pairing.config import Rule, settings
from .._pairing.plan import make_plan
from .._readers.loading import load_dump
from . import advice, explain, trace
from .logits import LogitsJudge
from .measure import Case, Progress, measure, worst_rank
from .workers import Workers, workers_for


def run_comparison(
    expected: Any,
    actual: Any,
    keywords: Mapping[str, Any],
    progress: Progress = lambda done, total: None,
    with_pictures: bool = False,
) -> Report:
    """Trouble that stops the run is raised; trouble that does not is in the report."""
    options, rules = settings(keywords)
    given = [expected, actual, *([] if options.baseline is None else [options.baseline])]
    dumps = [load_dump(location, options.raw_rules) for location in given]
    for dump in dumps:
        if not dump.items:
            why = dump.warnings or [f"{s.file}: {s.why}" for s in dump.skipped] or ["it is empty"]
            raise TensorDiffError(f"{dump.name}: nothing to compare ({some(why, 2)})")
    rechecks = [dump.recheck for dump in dumps if dump.recheck]
    with workers_for(options, remote=bool(rechecks)) as workers:
        report = _compare(dumps, options, rules, workers, progress, with_pictures)
    for recheck in rechecks:
        recheck()
    return report


def _compare(
    dumps: list[Dump],
    options: Options,
    rules: list[Rule],
    workers: Workers,
    progress: Progress,
    with_pictures: bool,
) -> Report:
    expected, actual, *baselines = dumps
    plan = make_plan(expected, actual, options, rules)
    if options.order is not None:
        trace.apply_order(plan, options.order)
    mask = None if options.mask is None else trace.read_mask(options.mask, dumps)
    logits, measured = LogitsJudge(options, plan.pairs, mask), []
    for ranks in measure(plan.pairs, options, workers, progress):
        measured.append(ranks)
        for case in ranks:
            logits.judge(case, workers)
        if options.fail_fast and any(case.entry.failed for case in ranks):
            break
    if unread := len(plan.pairs) - len(measured):
        plan.left_out["after the first failure"] = unread
    traced = None
    if options.trace:
        baseline = make_plan(expected, baselines[0], options, rules) if baselines else None
        every_rank = [case for ranks in measured for case in ranks]
        traced = trace.judge_trace(every_rank, plan, baseline, mask, options, workers)
    cases = list(filter(_is_worth_a_line, map(worst_rank, plan.pairs, measured)))
    divergence = first_divergence([c.entry for c in cases]) if traced and traced.ordered else None
    # A shard that is taken for a whole tensor looks padded, and that advice would do harm.
    needs_shards = any("--shards" in suggestion.args for suggestion in plan.suggestions)
    if options.explain and not (options.structure_only or needs_shards):
        explain.explain(_worth_explaining(cases, divergence, options), cases, workers)
        explain.add_means(cases, workers)
    entries = tuple(case.entry for case in cases)
    report = Report(
        expected.name,
        actual.name,
        entries,
        tuple(dict.fromkeys(skipped for dump in dumps for skipped in dump.skipped)),
        (*plan.suggestions, *advice.suggestions(entries, plan, options)),
        tuple(advice.warnings(dumps, plan, entries)),
        dict(plan.left_out),
        options.structure_only,
        traced,
        divergence,
        _trouble(entries),
    )
    if with_pictures:
        first = divergence.key if divergence else None
        return replace(report, _pictures=explain.pictures(cases, first, workers))
    return report


def _is_worth_a_line(case: Case) -> bool:
    """What only describes an object, such as its class, is listed when there is a word to say."""
    entry = case.entry
    return case.pair.items[0].owner is None or entry.status != "equal" or advice.shares_nan(entry)


def _worth_explaining(
    cases: list[Case], divergence: Divergence | None, options: Options
) -> list[Case]:
    if divergence:  # all that is downstream is only its echo
        return [case for case in cases if case.entry.key == divergence.key]
    # An activation equals its neighbour's input without being tied to it.
    return [case for case in cases if len(case.pair.items) == 2] if options.trace else cases


def _trouble(entries: Sequence[Entry]) -> str | None:
    if causes := list(dict.fromkeys(entry.error for entry in entries if entry.error)):
        more = f" (and {counted(len(causes) - 1, 'more error')})" if causes[1:] else ""
        return causes[0] + more
    if not any(entry.failed or (entry.expected and entry.actual) for entry in entries):
        return "nothing to compare: no selected key is on both sides"
    return None

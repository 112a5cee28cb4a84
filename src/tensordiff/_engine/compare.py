"""A comparison from start to end."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from .._core.dump import Dump
from .._core.errors import TensorDiffError
from .._core.options import Options
from .._core.phrases import counted, some
from .._core.results import Divergence, Entry, Report, Suggestion
from .._explain.divergence import first_divergence
from .._pairing.config import Rule, settings
from .._pairing.plan import Plan, make_plan
from .._readers.loading import load_dump
from . import explain, trace
from .logits import LogitsJudge
from .measure import Case, Progress, measure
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
            skipped = (
                f" ({counted(len(dump.skipped), 'file')} in no known format)"
                if dump.skipped
                else ""
            )
            raise TensorDiffError(f"{dump.name}: nothing to compare: it holds no entries{skipped}")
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
    logits, cases = LogitsJudge(options, plan.pairs, mask), []
    for case in measure(plan.pairs, options, workers, progress):
        logits.judge(case, workers)
        cases.append(case)
        if options.fail_fast and case.entry.failed and len(cases) < len(plan.pairs):
            plan.left_out["after the first failure"] = len(plan.pairs) - len(cases)
            break
    # What only describes an object, such as its class, is worth a line only when it differs.
    cases = [case for case in cases if case.entry.failed or case.pair.items[0].owner is None]
    traced, divergence = None, None
    if options.trace:
        baseline = make_plan(expected, baselines[0], options, rules) if baselines else None
        traced = trace.judge_trace(cases, plan, baseline, mask, options, workers)
        divergence = first_divergence([case.entry for case in cases]) if plan.ordered else None
    if options.explain and not options.structure_only:
        explain.explain(_worth_explaining(cases, divergence), cases, workers)
        explain.add_means(cases, workers)
    entries = tuple(case.entry for case in cases)
    report = Report(
        expected.name,
        actual.name,
        entries,
        tuple(dict.fromkeys(skipped for dump in dumps for skipped in dump.skipped)),
        (*plan.suggestions, *_suggestions(entries, dumps, options)),
        tuple(dict.fromkeys(_warnings(dumps, plan, entries))),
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


def _worth_explaining(cases: list[Case], divergence: Divergence | None) -> list[Case]:
    """Downstream of a divergence, every difference is only its echo."""
    return [case for case in cases if case.entry.key == divergence.key] if divergence else cases


def _trouble(entries: Sequence[Entry]) -> str | None:
    if causes := list(dict.fromkeys(entry.error for entry in entries if entry.error)):
        return causes[0] + (
            f" (and {counted(len(causes) - 1, 'more error')})" if causes[1:] else ""
        )
    if not any(entry.failed or (entry.expected and entry.actual) for entry in entries):
        return "nothing to compare: no selected key is on both sides"
    return None


def _warnings(dumps: list[Dump], plan: Plan, entries: Sequence[Entry]) -> list[str]:
    warnings = [warning for dump in dumps for warning in dump.warnings] + plan.warnings
    passing = (entry for entry in entries if entry.stats and "values" not in entry.reasons)
    if with_nan := [
        e.key for e in passing if e.stats and e.stats.expected_nan and e.stats.actual_nan
    ]:
        warnings.append(
            f"NaN on both sides, taken as equal (--no-equal-nan fails it): {some(with_nan)}"
        )
    ours, theirs = dumps[0].metadata, dumps[1].metadata
    if changed := [key for key in ours if theirs.get(key, ours[key]) != ours[key]]:
        warnings.append(f"the files' metadata differs, and is not judged: {some(changed)}")
    return warnings


def _suggestions(entries: Sequence[Entry], dumps: list[Dump], options: Options) -> list[Suggestion]:
    different = [entry for entry in entries if entry.status == "different"]
    if not different or options.trace:
        return []
    suggestions = []
    for entry in different:
        kinds = {side.dtype for side in (entry.expected, entry.actual) if side}
        if "V2" in kinds and not options.raw:
            text = "V2 is how NumPy saves bfloat16; to compare such arrays as numbers"
            suggestions.append(Suggestion(text, ("--raw", "*=bfloat16")))
            break
    if dumps[0].ordered and any(
        entry.key.endswith((".output", ".output/0")) for entry in different
    ):
        text = "these look like activations; to judge them against rounding noise"
        if not (options.exact or options.fail_fast or options.structure_only):
            if options.rtol is None and options.atol is None:
                return [*suggestions, Suggestion(text, ("--trace",))]
    if count := sum(entry.reasons == ("dtype",) for entry in different):
        text = f"only the dtype differs in {counted(count, 'tensor')}; to judge values alone"
        suggestions.append(Suggestion(text, ("--ignore-dtype",)))
    return suggestions

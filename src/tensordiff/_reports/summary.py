"""What a report says of the run as a whole."""

from __future__ import annotations

import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from tensordiff._base.phrases import counted, some
from tensordiff._base.precisions import PRECISIONS
from tensordiff._base.records import NamedTuple
from tensordiff._model.calls import is_gradient_key
from tensordiff._model.comparison import Comparison
from tensordiff._model.results import Divergence, Entry
from tensordiff._outcome.codes import Code, Fate
from tensordiff._outcome.notices import Suggestion, suggestions_in, warning_texts

from .describe import is_plain, origins
from .text import number, percent


def module_name(found: Divergence) -> str:
    return found.module or "the model's own code"


def replayed_text(found: Divergence) -> str:
    if found.unexposed:
        return f"Actual does not expose {some(found.unexposed, 2)}, so the fault may be there."
    if found.actual_key is None:
        return "Actual has no such value."
    if found.input_ok is False:
        return "No module returned this input, so the fault is in the code between them."
    return ""


def divergence_text(report: Comparison) -> list[str]:
    """What the first divergence says about where to look."""
    found = report.first_divergence
    if found is None:
        return []
    module = f"module {found.module}" if found.module else "the model's own forward code"
    if any(finding.kind == "compiler" for finding in found.findings) and found._is_compiled:
        return [f"The compiled operation is in {module}."] if found.module else []
    if report.trace and report.trace._of_functions:
        return _of_functions(report, found)
    if found.unexposed:
        hidden = some(found.unexposed, 2)
        where = module if found.module else "all of those"
        texts = [f"Actual does not expose {hidden}, which came just before, so look in {where}."]
    elif is_gradient_key(found.key) and found.module is not None:
        texts = [f"The forward pass agrees, so look in the backward pass of {module}."]
    elif found._ruined_input:
        texts = [_of_a_ruined_input(found, module)]
    elif found._is_compiled and found.module is not None:
        texts = [
            f"Compiled code made this value, so look in {module} or at the compiler;"
            " tensordiff.compare_models tells which is at fault, and names the line."
        ]
    elif found.input_ok:
        texts = [f"Its input still agreed, so look in {module}."]
    elif found.input_ok is False and found.module is not None:
        texts = [f"This input is already wrong, and no module returned it: look in {module}."]
    elif found.input_ok is False and found.key.partition("/")[0] == "input":
        texts = ["The two runs were given different inputs, so no module is to blame."]
    elif found.last_good is None:
        texts = ["It is the very first entry: check that both runs got the same input."]
    elif found.input_ok is False:
        texts = ["The runs were fed different data here. In generation, feed both the same tokens."]
    else:
        texts = ["Every earlier entry, and so its input, is within rounding noise."]
        texts += [f"Look in {module}."] if found.module else []
    if found.actual_key is None:
        texts.insert(0, "Nothing in actual resembles it.")
    elif found.actual_module not in (None, "", found.module) and found.actual_key != found.key:
        texts.append(f"In actual it belongs to {found.actual_module}.")
    if "drop" in (found.module or "").rpartition(".")[2]:
        texts.append("Dropout is random until you call model.eval().")
    if found.last_good and not found.input_ok and found._ruined_input in (None, found.key):
        texts.append(f"The last entry that agrees is {found.last_good}.")
    if found.downstream:
        texts.append(f"Downstream, {counted(found.downstream, 'more fails', 'more fail')}.")
    return texts


def _of_functions(report: Comparison, found: Divergence) -> list[str]:
    if is_gradient_key(found.key):
        return [f"The results agree, so look in the backward pass of {report.actual}."]
    return [f"Both were given the same arguments, so look in {report.actual}."]


def _of_a_ruined_input(found: Divergence, module: str) -> str:
    """An input that agrees is not thereby good: both runs may have overflowed before it."""
    if found._ruined_input != found.key:
        return (
            f"Its input, {found._ruined_input}, already holds NaN or infinity in both runs;"
            " tensordiff peek --stats on either names the module that made them."
        )
    if found.module is None:
        return "Both runs were given NaN or infinity here, so no module is to blame."
    return f"Both runs have NaN or infinity here, and no module returned it: look in {module}."


def cautions(report: Comparison, is_brief: bool = False) -> list[str]:
    """Everything that limits what the verdict means. `is_brief` omits how keys were paired."""
    omitted = (Code.PAIRED,) if is_brief and not report.ok else ()
    texts = list(warning_texts(n for n in report._outcome.remarks if n.code not in omitted))
    if report.trace and not report.trace.ordered:
        texts.append(
            "the order of execution is unknown, so no entry is called the first; give --order FILE"
        )
    if report.trace and report.ok and report.trace.is_half_precision and not report.trace.upcast:
        may = "may not" if report.trace.replayed else "cannot"
        such_as, instead = (
            "a wrong norm eps or GELU variant",
            "trace in float32, or replay with tensordiff.compare_models",
        )
        if PRECISIONS[report.trace.precision].is_quantized:
            such_as, instead = "a scale of 1.1", "check the unquantized model first"
        elif report.trace._of_functions:
            may, instead = "may not", "compare the functions in float32 too"
        texts.append(
            f"faults below {report.trace.precision} noise, such as {such_as}, {may} show; {instead}"
        )
    return texts


def verdict(report: Comparison) -> str:
    word = report._outcome.verdict.upper()
    if report.trouble and not report.entries:
        return f"{word}: {report.trouble}"
    summary, parts = report.summary, []
    for status in ("error", "different", "missing", "unexpected", "close", "equal"):
        if report.trace and report.trace.aligned and status in ("missing", "unexpected"):
            if count := sum(e.status == status and e.failed for e in report.entries):
                parts.append(f"{count:,} {status}")
        elif count := summary[status]:
            lone = status in ("missing", "unexpected")
            allowed = (
                sum(e.status == status and not e.failed for e in report.entries) if lone else 0
            )
            note = (
                ""
                if not allowed
                else " (allowed)"
                if allowed == count
                else f" ({allowed:,} allowed)"
            )
            note = _shared_reason(report) if status == "different" else note
            name = "within noise" if report.trace and status == "close" else status
            parts.append(f"{count:,} {name}{note}")
    clauses = [", ".join(parts) + (" (structure only)" if report.structure_only else "")]
    if report.first_divergence and report.trace and report.trace.replayed:
        clauses.append(f"in {some([module_name(found) for found in report.divergences], 2)}")
    elif report.first_divergence:
        clauses.append(f"first at {report.first_divergence.key}")
    clauses += _what_was_judged(report)
    clauses += report._outcome.caveats
    reasons = _reasons_beside_entries(report)
    # Where no entry is at fault, the line begins with what is.
    has_failed_entry = any(entry.failed for entry in report.entries)
    clauses = [*clauses, *reasons] if has_failed_entry else [*reasons, *clauses]
    return f"{word}: {'; '.join(filter(None, clauses))}"


def _shared_reason(report: Comparison) -> str:
    """For entries whose values are not what fails, such as ` (in dtype)`."""
    reasons = {r for entry in report.entries if entry.status == "different" for r in entry.reasons}
    return f" (in {' or '.join(sorted(reasons))})" if {"dtype", "shape"} >= reasons > set() else ""


def _reasons_beside_entries(report: Comparison) -> list[str]:
    outcome = report._outcome
    reasons = list(outcome.labels(Fate.DIFFERS, Fate.UNDECIDED))
    if report.strict and outcome.with_fate(Fate.HARMLESS_DIFFERENCE):
        reasons.append("harmless differences fail under --strict")
    return reasons


def harmless(report: Comparison, width: int) -> str:
    """One line for all that differs and does not matter. Under --strict it is a problem."""
    notices = [] if report.strict else report._outcome.with_fate(Fate.HARMLESS_DIFFERENCE)
    names = list(dict.fromkeys(name for notice in notices for name in notice.keys))
    if not names:
        return ""
    lines = (f"Harmless differences: {some(names, most)}." for most in range(len(names[:6]), 0, -1))
    return next(
        (line for line in lines if len(line) <= width), f"Harmless differences: {len(names):,}."
    )


def _what_was_judged(report: Comparison) -> Iterator[str]:
    shapes = (e.expected.shape for e in report.entries if e.expected and e.actual and not e.error)
    is_empty = Counter(0 in shape for shape in shapes if shape is not None)
    if is_empty[True] > is_empty[False]:
        most = f"{is_empty[True]:,} of {is_empty.total():,} compared tensors are empty"
        yield most if is_empty[False] else "every compared tensor is empty"
    expected, actual = report.coverage.expected, report.coverage.actual
    if report.structure_only or expected == actual == 1:
        return
    if not report.coverage._is_known:
        yield "judged an unknown share of the elements"
    elif percent(expected) == percent(actual):
        yield f"judged {percent(expected)} of the elements"
    else:
        sides = {"expected": expected, "actual": actual}
        yield "judged " + ", ".join(f"{percent(s)} of {side}" for side, s in sides.items() if s < 1)


class CoverageTexts(NamedTuple):
    """Sentences on how much was compared, and what was not."""

    amount: str
    totals: list[str]  # which a long report does without
    others: list[str]

    def sentences(self, is_brief: bool = False) -> list[str]:
        return [self.amount, *([] if is_brief else self.totals), *self.others]


def coverage(report: Comparison) -> CoverageTexts:
    both = [e for e in report.entries if e.expected and e.actual and not e.error]
    tensors = [entry for entry in both if not is_plain(entry)]
    values = sum(entry.stats.count for entry in tensors if entry.stats)
    amount = "shapes and dtypes only" if report.structure_only else counted(values, "element")
    plain = (
        f" and {counted(len(both) - len(tensors), 'plain value')}"
        if len(both) > len(tensors)
        else ""
    )
    texts = []
    if compared := [f.file for f in report.side_files if f.status in ("equal", "different")]:
        texts.append(f"Compared {counted(len(compared), 'side file')}: {some(compared, 2)}.")
    # Side files are in the list of skipped files too, but have their own words here.
    beside = {
        posixpath.join(root, f.file)
        for f in report.side_files
        for root in (report.expected, report.actual)
    }
    skipped = [skipped.file for skipped in report.skipped if skipped.file not in beside]
    return CoverageTexts(
        f"Compared {counted(len(tensors), 'tensor')} ({amount}){plain}.",
        list(_totals(report, both, tensors)),
        texts + not_compared(report.left_out.items(), skipped),
    )


def _totals(report: Comparison, both: Sequence[Entry], tensors: Sequence[Entry]) -> Iterator[str]:
    # Activations have unlike sizes, and one attention mask would outweigh all the others.
    if len(tensors) > 1 and not report.trace and (overall := report.overall_rel_l2):
        yield f"Overall rel L2: {number(overall, 2)}."
    entries = report.entries
    if lone := sum(entry.status in ("missing", "unexpected") for entry in entries):
        share = percent(lone / len(entries))
        yield f"Keys on one side only: {lone:,} of {len(entries):,} ({share})."
    dtypes = ((e.expected.dtype, e.actual.dtype) for e in tensors if e.expected and e.actual)
    if retyped := sum(expected != actual for expected, actual in dtypes):
        share = percent(retyped / len(tensors))
        yield f"Dtypes differ in {retyped:,} of {len(tensors):,} ({share})."
    if moved := sum(len(origins(entry)) > bool(entry.parameter) for entry in both):
        yield f"Renamed or transformed: {moved:,}."


def not_compared(left_out: Iterable[tuple[str, int]], files: Sequence[str]) -> list[str]:
    texts = []
    if reasons := [f"{why} ({count:,})" for why, count in left_out]:
        texts.append(f"Left out: {', '.join(reasons)}.")
    if files:
        names = list(dict.fromkeys(posixpath.basename(file) for file in files))
        texts.append(f"Skipped {counted(len(files), 'file')}: {some(names)}.")
    return texts


def next_steps(report: Comparison) -> tuple[Suggestion, ...]:
    """The suggestions but the one that is among the problems."""
    return suggestions_in(n for n in report._outcome.notices if n.code is not Code.NOT_ACCEPTED)

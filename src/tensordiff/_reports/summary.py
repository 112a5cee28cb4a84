"""What a report says of the run as a whole."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable, Sequence

from .._core.phrases import counted, some
from .._core.results import Report
from .describe import is_plain, origins
from .text import percent


def divergence_text(report: Report) -> list[str]:
    """What the first divergence says about where to look."""
    found = report.first_divergence
    if found is None:
        return []
    module = f"module {found.module}" if found.module else "the model's own forward code"
    if found.input_ok:
        texts = [f"Its input was still good, so look in {module}."]
    elif found.input_ok is False and found.module is not None:
        texts = [f"This input is already wrong, and no module returned it: look in {module}."]
    elif found.last_good is None:
        texts = ["It is the very first entry: check that both runs got the same input."]
    elif found.input_ok is False:
        texts = ["The runs were fed different data here. In generation, feed both the same tokens."]
    else:
        texts = ["Every earlier entry, and so its input, is within rounding noise."]
    if "drop" in (found.module or "").rpartition(".")[2]:
        texts.append("Dropout is random until you call model.eval().")
    if found.last_good and not found.input_ok:
        texts.append(f"The last good entry is {found.last_good}.")
    if found.downstream:
        texts.append(f"Downstream, {counted(found.downstream, 'more fails', 'more fail')}.")
    return texts


def cautions(report: Report) -> list[str]:
    """Everything that limits what the verdict means."""
    texts = list(report.warnings)
    if report.trace and not report.trace.ordered:
        texts.append(
            "the order of execution is unknown, so no entry is called the first; give --order FILE"
        )
    if report.trace and report.ok and "16" in report.trace.precision:
        texts.append(
            f"faults below {report.trace.precision} noise, such as a wrong norm eps or GELU"
            " variant, cannot show; trace in float32 to rule them out"
        )
    return texts


def verdict(report: Report) -> str:
    word = ("PASS", "FAIL", "ERROR")[report.exit_code]
    if not report.entries:
        return f"{word}: {report.trouble}"
    summary, parts = report.summary, []
    for status in ("error", "different", "missing", "unexpected", "close", "equal"):
        if count := summary[status]:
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
            name = "within noise" if report.trace and status == "close" else status
            parts.append(f"{count:,} {name}{note}")
    first = f"; first at {report.first_divergence.key}" if report.first_divergence else ""
    scope = " (structure only)" if report.structure_only else ""
    return f"{word}: {', '.join(parts)}{first}{scope}"


def coverage(report: Report) -> list[str]:
    """How much was compared, and what was not."""
    entries = report.entries
    both = [entry for entry in entries if entry.expected and entry.actual and not entry.error]
    tensors = [entry for entry in both if not is_plain(entry)]
    values = sum(entry.stats.count for entry in tensors if entry.stats)
    amount = "shapes and dtypes only" if report.structure_only else counted(values, "element")
    plain = (
        f" and {counted(len(both) - len(tensors), 'plain value')}"
        if len(both) > len(tensors)
        else ""
    )
    texts = [f"Compared {counted(len(tensors), 'tensor')} ({amount}){plain}."]
    if lone := sum(entry.status in ("missing", "unexpected") for entry in entries):
        texts.append(
            f"Keys on one side only: {lone:,} of {len(entries):,} ({percent(lone / len(entries))})."
        )
    retyped = sum(
        bool(e.expected and e.actual and e.expected.dtype != e.actual.dtype) for e in tensors
    )
    if retyped:
        texts.append(
            f"Dtypes differ in {retyped:,} of {len(tensors):,} ({percent(retyped / len(tensors))})."
        )
    if moved := sum(bool(origins(entry)) for entry in both):
        texts.append(f"Renamed or transformed: {moved:,}.")
    return texts + not_compared(
        report.left_out.items(), [skipped.file for skipped in report.skipped]
    )


def not_compared(left_out: Iterable[tuple[str, int]], files: Sequence[str]) -> list[str]:
    texts = []
    if reasons := [f"{why} ({count:,})" for why, count in left_out]:
        texts.append(f"Left out: {', '.join(reasons)}.")
    if files:
        names = list(dict.fromkeys(posixpath.basename(file) for file in files))
        texts.append(f"Skipped {counted(len(files), 'file')}: {some(names)}.")
    return texts

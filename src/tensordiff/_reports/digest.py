"""What the reports for people say: one entry in words, entries in groups, and the summary."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from .._core.phrases import counted, some
from .._core.results import Drift, Element, Entry, Finding, Logits, Report, Stats
from .folding import fold, globs_for
from .text import distinct, number, percent, rounded_up, type_text, value_text

SORTS: dict[str, Callable[[Stats], float | None]] = {
    "max-abs": lambda stats: stats.max_abs,
    "mean-rel": lambda stats: stats.mean_rel,
    "rel-l2": lambda stats: stats.rel_l2,
}
_GENERIC_WORDS = {"weight", "bias", "input", "output", ""}


def ranked(entries: Iterable[Entry], sort: str = "rel-l2") -> list[Entry]:
    """The worst first: new NaN, then by the figure; entries without one come last."""

    def badness(entry: Entry) -> tuple[bool, float]:
        figure = SORTS[sort](entry.stats) if entry.stats else None
        odd = bool(entry.stats and entry.stats.nonfinite_mismatched)
        return odd, -1.0 if figure is None else float("inf") if figure != figure else figure

    return sorted(entries, key=badness, reverse=True)


def is_plain(entry: Entry) -> bool:
    return any(side and side.shape is None for side in (entry.expected, entry.actual))


def types_text(entry: Entry) -> str:
    """Dtype and shape, or the value; both sides where they differ."""
    expected, actual = entry.expected, entry.actual
    if entry.error:
        return ""
    if expected and actual and expected.shape is None and actual.shape is None:
        if entry.status != "equal":
            return _change(expected.value, actual.value)
    texts = [type_text(side) for side in (expected, actual) if side]
    return " -> ".join(dict.fromkeys(texts))


def _change(expected: Any, actual: Any) -> str:
    sequences = type(expected) is type(actual) and isinstance(expected, list | str | bytes)
    if sequences and max(len(repr(expected)), len(repr(actual))) > 60:
        shorter = min(len(expected), len(actual))
        at = next((i for i in range(shorter) if repr(expected[i]) != repr(actual[i])), shorter)
        rests = (
            value_text(value[at : at + 20], 28).partition("... (")[0]
            for value in (expected, actual)
        )
        return f"from index {at:,} of {len(expected):,}: {' -> '.join(rests)}"
    return f"{value_text(expected)} -> {value_text(actual)}"


def origins(entry: Entry) -> list[str]:
    """Each side's own key and transforms, where there is more to say than the entry's key."""
    texts = []
    for name, side in (("expected", entry.expected), ("actual", entry.actual)):
        if side and (side.key != entry.key or side.transforms) and not entry.error:
            how = f" ({', '.join(side.transforms)})" if side.transforms else ""
            texts.append(f"{name} is {side.key}{how}")
    return texts


def _element_text(element: Element) -> str:
    expected, actual = distinct(element.expected, element.actual)
    return f"at {list(element.index)}: expected {expected}, actual {actual}"


def drift_text(drift: Drift) -> str:
    parts = [f"median row error {number(drift.error)} (limit {number(drift.limit, 2)})"]
    if drift.error <= drift.limit:
        parts.append(
            f"worst row {number(drift.worst_row)} (limit {number(drift.worst_row_limit, 2)})"
        )
    if abs(drift.gain - 1) > max(drift.gain_limit, drift.error / 2):
        parts.append(f"scaled by about {number(drift.gain, 4)}")
    return ", ".join(parts)


def logits_text(logits: Logits) -> str:
    return (
        f"top-1 agreement {percent(logits.top1_agreement)},"
        f" top-{logits.top_k} overlap {percent(logits.topk_overlap)},"
        f" KL mean {number(logits.kl_mean)}, max {number(logits.kl_max)}"
    )


def details(entry: Entry) -> list[str]:
    """How an entry differs, and what would let it pass."""
    stats, texts = entry.stats, origins(entry)
    if entry.error:
        return [entry.error]
    if entry.trace:
        texts.append(drift_text(entry.trace))
    elif entry.logits and not entry.tolerance:
        texts.append(logits_text(entry.logits))
    elif stats and stats.mismatched:
        share = percent(stats.mismatched / stats.count)
        figures = f"; rel L2 {number(stats.rel_l2)}" if stats.rel_l2 else ""
        texts.append(
            f"{stats.mismatched:,} of {counted(stats.count, 'element')} fail ({share}){figures}"
        )
    if "shape" in entry.reasons and entry.expected and entry.actual:
        means = entry.expected.mean, entry.actual.mean
        shown = f"; means {' -> '.join(map(number, means))}" if None not in means else ""
        texts.append(f"the shapes differ{shown}")
    if stats and "values" in entry.reasons:
        texts += _where(entry, stats)
    elif "dtype" in entry.reasons:
        texts.append("the dtypes differ" + ("; the values pass" if stats else ""))
    return texts


def _where(entry: Entry, stats: Stats) -> list[str]:
    texts, worst, first, tolerance = [], stats.worst, stats.first_mismatch, entry.tolerance
    worst_fails = stats.max_abs != 0
    if worst and tolerance and stats.max_abs is not None:
        worst_fails = stats.max_abs > tolerance.atol + tolerance.rtol * abs(worst.expected)
    if worst and stats.max_abs != 0:
        texts.append(f"worst {_element_text(worst)}")
    if first and first != worst and (stats.nonfinite_mismatched or not worst_fails):
        texts.append(f"first failure {_element_text(first)}")
    if stats.nonfinite_mismatched:
        texts.append(
            f"NaN {stats.expected_nan:,} -> {stats.actual_nan:,},"
            f" inf {stats.expected_inf:,} -> {stats.actual_inf:,}"
        )
    elif tolerance and stats.passing_atol and stats.passing_atol < float("inf"):
        whole = all(
            side and re.match("u?int|bool", side.dtype or "")
            for side in (entry.expected, entry.actual)
        )
        flag = (
            f"--int-atol {stats.passing_atol:.0f}"
            if whole
            else f"--atol {rounded_up(stats.passing_atol)}"
        )
        also = " --ignore-dtype" if "dtype" in entry.reasons else ""
        now = f"rtol {number(tolerance.rtol)}, atol {number(tolerance.atol)}"
        texts.append(f"would pass with {flag}{also} (now {now})")
    return texts


class Group(NamedTuple):
    """Entries with the same findings; or, with none, the same pattern of key. The worst is first."""

    findings: tuple[Finding, ...]
    entries: list[Entry]

    @property
    def patterns(self) -> list[str]:
        return list(fold(entry.key for entry in self.entries))

    @property
    def cause(self) -> str:
        return "; ".join(finding.text for finding in self.findings)


def grouped(entries: Sequence[Entry]) -> list[Group]:
    """Explained groups first, the larger before the smaller; then the rest, the worst first."""
    explained: dict[tuple[str, ...], Group] = {}
    others: dict[tuple[str, ...], list[str]] = {}
    by_key = {entry.key: entry for entry in ranked(entries)}
    for entry in by_key.values():
        if entry.findings:
            texts = tuple(finding.text for finding in entry.findings)
            explained.setdefault(texts, Group(entry.findings, [])).entries.append(entry)
        else:
            others.setdefault(entry.reasons, []).append(entry.key)
    return sorted(explained.values(), key=lambda group: -len(group.entries)) + [
        Group((), ranked(by_key[key] for key in members))
        for names in others.values()
        for members in fold(names).values()
    ]


def _role(key: str) -> tuple[str, str]:
    words = re.split(r"[./]", key)
    telling = (w for w in reversed(words) if w not in _GENERIC_WORDS and not w.isdigit())
    return next(telling, ""), words[-1]


def headline(group: Group, report: Report) -> str:
    """`64 tensors, every q_proj and k_proj: rows permuted ...`"""
    subject = counted(len(group.entries), "tensor")
    roles = {_role(entry.key) for entry in group.entries}
    names = sorted({name for name, _ in roles})
    if len(group.entries) > len(names) and len(names) <= 4 and all(names):
        if sum(_role(entry.key) in roles for entry in report.entries) == len(group.entries):
            subject += f", every {some(names, 4)}"
    return f"{subject}: {group.cause}" if group.findings else subject


def rule_for(group: Group, report: Report) -> list[str]:
    """The lines of a [[rule]] that accepts the group, if one short rule does."""
    rules = {tuple(f.rule for f in entry.findings if f.rule) for entry in group.entries}
    if len(rules) != 1 or len(rule := rules.pop()) != 1:
        return []
    names = [entry.key for entry in group.entries]
    globs = globs_for(names, {entry.key for entry in report.entries} - set(names))
    if len(globs) > 8:
        return []
    quoted = [json.dumps(glob, ensure_ascii=False) for glob in globs]
    match = [f"match = {quoted[0]}" if len(quoted) == 1 else f"match = [{', '.join(quoted)}]"]
    if len(match[0]) > 72 and len(quoted) > 1:
        match = ["match = [", *(f"  {glob}," for glob in quoted), "]"]
    return ["[[rule]]", *match, *rule[0].split("\n")]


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
    else:
        texts = ["Every earlier entry, and so its input, is within rounding noise."]
    if found.last_good and not found.input_ok:
        texts.append(f"The last good entry is {found.last_good}.")
    if found.downstream:
        texts.append(f"{counted(found.downstream, 'entry', 'entries')} downstream also fail.")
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
            f"faults below {report.trace.precision} noise, such as a wrong norm eps or GELU variant,"
            " cannot show; trace in float32 to rule them out"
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
            parts.append(
                f"{count:,} {'within noise' if report.trace and status == 'close' else status}{note}"
            )
    return f"{word}: {', '.join(parts)}" + (" (structure only)" if report.structure_only else "")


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
    if reasons := [f"{count:,} {why}" for why, count in left_out]:
        texts.append(f"Left out: {', '.join(reasons)}.")
    if files:
        names = list(dict.fromkeys(posixpath.basename(file) for file in files))
        texts.append(f"Skipped {counted(len(files), 'file')}: {some(names)}.")
    return texts

"""One entry in words."""

from __future__ import annotations

import re
from typing import Any

from tensordiff._base.phrases import counted
from tensordiff._model.results import (
    Drift,
    Element,
    Entry,
    Logits,
    LogProbs,
    NormLimits,
    Quantization,
    Stats,
)

from .partings import parting_texts
from .text import distinct, number, percent, rounded_up, type_text, value_text


def is_plain(entry: Entry) -> bool:
    return any(side and side.shape is None for side in (entry.expected, entry.actual))


def types_text(entry: Entry) -> str:
    """Dtype and shape, or the value; both sides where they differ."""
    expected, actual = entry.expected, entry.actual
    if entry.error:
        return ""
    if entry.curve:
        return counted(entry.curve.steps, entry.curve._unit)
    if entry.candidates:
        return counted(entry.candidates.positions, "position")
    if expected and actual and expected.shape is None and actual.shape is None:
        if entry.status != "equal":
            return _change(expected.value, actual.value, entry.failed)
    texts = [type_text(side) for side in (expected, actual) if side]
    if expected and actual and expected.shape is not None and expected.shape == actual.shape:
        if texts[0] != texts[1]:
            texts[0] = texts[0].removesuffix(f" {list(expected.shape)}")
    return " -> ".join(dict.fromkeys(texts))


def _change(expected: Any, actual: Any, failed: bool) -> str:
    sequences = type(expected) is type(actual) and isinstance(expected, list | str | bytes)
    if sequences and max(len(repr(expected[:60])), len(repr(actual[:60]))) > 60:
        shorter = min(len(expected), len(actual))
        at = next((i for i in range(shorter) if _look_different(expected[i], actual[i])), shorter)
        rests = (
            value_text(value[at : at + 20], 28).partition("... (")[0]
            for value in (expected, actual)
        )
        return f"from index {at:,} of {len(expected):,}: {' -> '.join(rests)}"
    near = type(expected) is type(actual) is float and abs(actual - expected) < 1e-3 * abs(expected)
    hint = " (of the tolerances, only --rtol applies to plain floats)" if near and failed else ""
    return f"{value_text(expected)} -> {value_text(actual)}{hint}"


def _look_different(expected: Any, actual: Any) -> bool:
    if type(expected) is type(actual) is float and expected == actual:
        return False  # without the cost of spelling them
    return repr(expected) != repr(actual)


def origins(entry: Entry) -> list[str]:
    """Each side's own key and transforms, where there is more to say than the entry's key."""
    texts = [f"state of {entry.parameter}"] if entry.parameter else []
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
        if drift.later_tokens > (drift.later_tokens_limit or drift.later_tokens):
            limit = number(drift.later_tokens_limit, 2)
            parts.append(f"later tokens {number(drift.later_tokens)} (limit {limit})")
        if drift.column_limit and drift.column_error > drift.column_limit:
            error, limit = number(drift.column_error), number(drift.column_limit, 2)
            parts.append(f"column {drift.column:,} is off by {error} in most rows (limit {limit})")
    if drift.from_token:
        parts.append(f"starting at token {drift.from_token:,}")
    if abs(drift.gain - 1) > drift.gain_limit:
        parts.append(
            f"scaled by about {number(drift.gain, 4 if abs(drift.gain - 1) > 0.01 else 7)}"
        )
    if drift.error > max(100, 2 * abs(drift.gain)):
        parts.append(
            "expected is nearly 0: if it is only noise, as the gradient of an attention's key"
            " bias is, exclude it"
        )
    return ", ".join(parts)


def logits_text(logits: Logits) -> str:
    return (
        f"top-1 agreement {percent(logits.top1_agreement)},"
        f" top-{logits.top_k} overlap {percent(logits.topk_overlap)},"
        f" KL mean {number(logits.kl_mean)}, max {number(logits.kl_max)}"
    )


def log_probs_text(found: LogProbs) -> str:
    return (
        f"log-probabilities of {counted(found.tokens, 'token')}: difference mean"
        f" {number(found.mean_diff)}, mean size {number(found.mean_abs)}, worst"
        f" {number(found.max_abs)}; ratio {number(found.ratio_mean, 4)}, from"
        f" {number(found.ratio_min)} to {number(found.ratio_max)}; KL estimate {number(found.kl)},"
        f" in the worst sequence {number(found.kl_worst_sequence)}"
    )


def _steps_text(figures: Quantization, stats: Stats) -> str:
    codes = (
        f"{percent(figures.misrounded)} of the codes are not the nearest; "
        if figures.misrounded
        else ""
    )
    return (
        f"rel L2 {number(stats.rel_l2)}; {codes}error in steps {number(figures.error, 2)}"
        f" (limit {number(figures.limit)}), in the worst group {number(figures.worst_group, 2)}"
        f" (limit {number(figures.worst_group_limit)})"
    )


def _norms_text(limits: NormLimits, stats: Stats) -> str:
    texts = []
    if limits.max_rel_l2 is not None:
        texts.append(f"rel L2 {number(stats.rel_l2)} (at most {limits.max_rel_l2:g})")
    if limits.min_cosine is not None:
        texts.append(f"cosine {number(stats.cosine, 8)} (at least {limits.min_cosine})")
    return ", ".join(texts)


def _estimate_texts(entry: Entry, stats: Stats) -> list[str]:
    if stats.mismatched == 0:
        return []
    if entry.norm_limits:
        return [f"{_norms_text(entry.norm_limits, stats)}, estimated from a fingerprint"]
    return [f"the fingerprints differ; rel L2 about {number(stats.rel_l2, 2)} (estimated)"]


def _figures(entry: Entry, stats: Stats) -> list[str]:
    """Those by which its values were judged."""
    if stats.estimated:
        return _estimate_texts(entry, stats)
    fails = "values" in entry.reasons
    match entry._basis:
        case "noise" if entry.trace:  # where nothing is finite, there is no error to give
            return [] if stats.max_abs is None else [drift_text(entry.trace)]
        case "distributions" if entry.logits:
            return [
                logits_text(entry.logits) + (": outside --min-top1 or --max-kl" if fails else "")
            ]
        case "distributions":
            return ["outside --max-kl"] if fails else []
        case "steps" if entry.quantization:
            return [_steps_text(entry.quantization, stats)]
        case "norms" if entry.norm_limits:
            return [_norms_text(entry.norm_limits, stats)]
    if not stats.mismatched:
        return []
    share = percent(stats.mismatched / stats.count)
    verb = "fails" if stats.mismatched == 1 else "fail"
    figures = f"; rel L2 {number(stats.rel_l2)}" if stats.rel_l2 else ""
    return [f"{stats.mismatched:,} of {counted(stats.count, 'element')} {verb} ({share}){figures}"]


def details(entry: Entry, with_advice: bool = True) -> list[str]:
    """How an entry differs, and what would let it pass."""
    stats, texts = entry.stats, origins(entry)
    if entry.error:
        return [entry.error]
    if (entry.curve or entry.candidates) and not (entry.tolerance or entry.norm_limits):
        return texts + parting_texts(entry)
    if stats:
        texts += _figures(entry, stats)
    if entry.log_probs and entry.status != "equal":
        texts.append(log_probs_text(entry.log_probs))
    if "shape" in entry.reasons and entry.expected and entry.actual:
        means = entry.expected.mean, entry.actual.mean
        shown = f"; means {' -> '.join(map(number, means))}" if None not in means else ""
        texts.append(f"the shapes differ{shown}")
    if stats and "values" in entry.reasons:
        texts += _where(entry, stats)
        if with_advice:
            texts += _passing_tolerance(entry, stats)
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
    return texts


def _passing_tolerance(entry: Entry, stats: Stats) -> list[str]:
    tolerance, atol = entry.tolerance, stats.passing_atol
    if not (entry._offers_tolerance and tolerance and atol and atol < float("inf")):
        return []
    sides = entry.expected, entry.actual
    are_whole = all(side and re.match("u?int|bool", side.dtype or "") for side in sides)
    flag = f"--int-atol {atol:.0f}" if are_whole else f"--atol {rounded_up(atol)}"
    also = " --ignore-dtype" if "dtype" in entry.reasons else ""
    now = f"rtol {number(tolerance.rtol)}, atol {number(tolerance.atol)}"
    return [f"would pass with {flag}{also} (now {now})"]

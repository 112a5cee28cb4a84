"""Entries ranked, and grouped by cause."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence

from tensordiff._base.phrases import counted, some
from tensordiff._base.records import NamedTuple
from tensordiff._model.comparison import Comparison
from tensordiff._model.results import Entry, Finding, Stats

from .folding import fold, globs_for

SORTS: dict[str, Callable[[Stats], float | None]] = {
    "max-abs": lambda stats: stats.max_abs,
    "mean-rel": lambda stats: stats.mean_rel,
    "rel-l2": lambda stats: stats.rel_l2,
}
_LONGEST_GLOB = 380  # a longer line would be cut in the HTML page
_GENERIC_WORDS = {"weight", "bias", "input", "output", ""}


def ranked(entries: Iterable[Entry], sort: str = "rel-l2") -> list[Entry]:
    """The worst first: new NaN, then by the figure; entries without one come last."""

    def badness(entry: Entry) -> tuple[bool, float]:
        figure = SORTS[sort](entry.stats) if entry.stats else None
        odd = bool(entry.stats and entry.stats.nonfinite_mismatched)
        return odd, -1.0 if figure is None else float("inf") if figure != figure else figure

    return sorted(entries, key=badness, reverse=True)


class Group(NamedTuple):
    """Entries with the same findings, or else the same pattern of key; the worst first."""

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
    return sorted(
        _with_swaps_folded([*explained.values()]), key=lambda group: -len(group.entries)
    ) + [
        Group((), ranked(by_key[key] for key in members))
        for names in others.values()
        for members in fold(names).values()
    ]


def _with_swaps_folded(groups: list[Group]) -> list[Group]:
    """Each swap names another key, so a swap in every layer would fill many screens."""
    swaps, others = list[Group](), list[Group]()
    for group in groups:
        is_swap = [finding.kind for finding in group.findings] == ["swapped"]
        (swaps if is_swap else others).append(group)
    if len(swaps) <= 4:
        return groups
    entries = [entry for group in swaps for entry in group.entries]
    text = f"swapped; for example, {entries[0].key} {swaps[0].findings[0].text}"
    return [*others, Group((Finding("swapped", text),), entries)]


def _role(key: str) -> tuple[str, str]:
    words = re.split(r"[./]", key)
    telling = (w for w in reversed(words) if w not in _GENERIC_WORDS and not w.isdigit())
    return next(telling, ""), words[-1]


def headline(group: Group, report: Comparison) -> str:
    """`64 tensors, every q_proj and k_proj: rows permuted ...`"""
    subject = counted(len(group.entries), "tensor")
    roles = {_role(entry.key) for entry in group.entries}
    names = sorted({name for name, _ in roles})
    if len(group.entries) > len(names) and len(names) <= 4 and all(names):
        if sum(_role(entry.key) in roles for entry in report.entries) == len(group.entries):
            subject += f", every {some(names, 4)}"
    return f"{subject}: {group.cause}" if group.findings else subject


def _toml_string(text: str) -> str:
    def spelled(char: str) -> str:
        if not char.isprintable():
            return f"\\u{ord(char):04x}" if ord(char) < 0x10000 else f"\\U{ord(char):08x}"
        return f"\\{char}" if char in '"\\' else char

    return f'"{"".join(map(spelled, text))}"'


def rule_for(group: Group, report: Comparison) -> list[str]:
    """The lines of a [[rule]] that accepts the group, if one short rule does."""
    rules = {tuple(f.rule for f in entry.findings if f.rule) for entry in group.entries}
    if len(rules) != 1 or len(rule := rules.pop()) != 1:
        return []
    names = [entry.key for entry in group.entries]
    chosen = set(names)
    others = (entry for entry in report.entries if entry.key not in chosen)
    # A rule is held against each side's own key too.
    taken = {
        named.key for entry in others for named in (entry, entry.expected, entry.actual) if named
    }
    quoted = list(map(_toml_string, globs_for(names, taken)))
    if not 0 < len(quoted) <= 8 or max(map(len, quoted)) > _LONGEST_GLOB:
        return []
    match = [f"match = {quoted[0]}" if len(quoted) == 1 else f"match = [{', '.join(quoted)}]"]
    if len(match[0]) > 72 and len(quoted) > 1:
        match = ["match = [", *(f"  {glob}," for glob in quoted), "]"]
    return ["[[rule]]", *match, *rule[0].split("\n")]

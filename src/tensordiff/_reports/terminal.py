"""The report for a terminal or a CI log."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from tensordiff._base import keys
from tensordiff._base.phrases import counted, some
from tensordiff._base.records import record
from tensordiff._model.comparison import Comparison
from tensordiff._model.results import Divergence, Entry
from tensordiff._outcome.codes import Fate
from tensordiff._outcome.notices import sentences

from . import curves, describe, summary, terminal_advice, terminal_figures
from .fitting import cut_at, fitted, joined
from .folding import fold
from .groups import SORTS, Group, grouped, headline, ranked, rule_for
from .problems import Problem, Topic, problems
from .schemes import scheme_texts
from .side_files import first_exclusion
from .sources import quotes
from .text import VERDICT_STYLES, Cut, Line, number, prose

_STYLES = {"equal": "green", "close": "green", "different": "red", "error": "bold red"}
_DETAILED_LINES = 12  # no further group is opened past this
_WHOLE_CAUSES = (
    *("swapped", "permuted", "transposed", "scaled", "offset", "packing", "flipped"),
    *("unmerged", "adapter_scale", "restarted", "codes"),
)
_LISTED = 6
_RANKED = 20
_CURVES = 4


@record
class View:
    everything: bool = False
    sort: str | None = None
    quiet: bool = False
    width: int = 80


def render(report: Comparison, view: View) -> list[Line]:
    verdict = Line(summary.verdict(report), VERDICT_STYLES[report.verdict])
    if view.quiet:
        return [verdict]
    page = _Page(report, view)
    names = [Line(f"expected: {report.expected}", "dim"), Line(f"actual:   {report.actual}", "dim")]
    # The verdict is never wrapped, so that `tail -1` has it whole.
    closing = [*page.coverage(), *terminal_advice.what_to_accept(report, view.width), verdict]
    sections = [names, *page.sections(), closing]
    return joined(sections) if view.everything or view.sort else fitted(sections)


def _more(count: int, what: str = "") -> list[Line]:
    text = f"  ... and {count:,} more{what} (--all lists everything)"
    return [Line(text, "dim")] if count > 0 else []


def _pattern_lines(patterns: Sequence[str]) -> list[Line]:
    lines = [Line(f"    {pattern}", "red") for pattern in patterns[:3]]
    if len(patterns) <= 3:
        return lines
    lines.append(Line(f"    ... and {counted(len(patterns) - 3, 'more pattern')}", "dim"))
    brief = Line(f"    {patterns[0]} and {counted(len(patterns) - 1, 'more pattern')}", "red")
    return cut_at(Cut.ASIDES, lines, instead=[brief])


def _titled(title: str, lines: list[Line], style: str = "bold") -> list[Line]:
    return [Line(title, style), *lines] if lines else []


class _Page:
    def __init__(self, report: Comparison, view: View) -> None:
        self._report, self._view = report, view
        self._has_shown_a_rule = False

    def prose(self, text: str, indent: int = 0, style: str = "", hang: int = 2) -> list[Line]:
        return prose(text, self._view.width, indent, style, hang)

    def coverage(self) -> list[Line]:
        coverage = summary.coverage(self._report)
        whole, brief = (
            self.prose(" ".join(coverage.sentences(is_brief)), hang=0) for is_brief in (False, True)
        )
        harmless = summary.harmless(self._report, self._view.width)
        return cut_at(Cut.ASIDES, whole, brief) + ([Line(harmless, "dim")] if harmless else [])

    def sections(self) -> Iterator[list[Line]]:
        report, view = self._report, self._view
        yield from map(self._problem, problems(report))
        if view.sort in SORTS:
            yield self._ranking(str(view.sort))
        elif view.everything:
            yield self._everything()
        if report.trace and not (report.trace.replayed or report.trace._of_functions):
            yield cut_at(Cut.CHARTS, terminal_figures.depth_chart(report, view.width))
        if_it_fails = Cut.ASIDES if any(entry.failed for entry in report.entries) else Cut.NEVER
        added = _titled("Layers that add or amplify the most error", self._added_errors())
        yield cut_at(if_it_fails, added)
        yield from curves.terminal_charts(report, view.width, view.everything)
        # After a divergence, the logits only echo it.
        yield from (cut_at(Cut.ASIDES, s) if report.divergences else s for s in self._logits())
        passing = (
            e for e in report.entries if (e.log_probs or e.candidates) and e.status == "close"
        )
        for entry in () if view.everything else itertools.islice(passing, 2):
            yield self._entry(entry, 0, lead="Within their limits: ")
        schemes = scheme_texts(report, most_hurt=10 if view.everything else 1)
        within = _titled("Within their quantization", self._texts(schemes, len(schemes)))
        yield cut_at(if_it_fails, within)
        yield cut_at(Cut.ASIDES, self._notes(is_brief=False), instead=self._notes(is_brief=True))
        yield _titled("Next, add these arguments", terminal_advice.suggestions(report, view.width))

    def _problem(self, problem: Problem) -> list[Line]:
        """With --all or --sort, a table takes the place of the entries that it lists."""
        view, title, entries = self._view, problem.title, problem.entries
        match problem.topic:
            case Topic.UNREADABLE:  # trouble without an entry is told on standard error
                return _titled(title, self._errors(entries), "bold red")
            case Topic.DIVERGENCE:
                is_replay = self._report.trace and self._report.trace.replayed
                lines = self._faulty_modules(entries) if is_replay else self._divergence(problem)
                return _titled(title, lines, "bold red")
            case Topic.NOT_ACCEPTED:  # it comes last, beside the verdict
                return []
            case Topic.CHANGED_VALUES:
                return [] if view.everything else _titled(title, self._values(entries))
            case Topic.DIFFERENT_TENSORS:
                return (
                    []
                    if view.everything or view.sort in SORTS
                    else _titled(title, self._groups(entries))
                )
            case Topic.MISSING | Topic.UNEXPECTED:
                return [] if view.everything else _titled(title, self._one_sided(problem))
            case Topic.SIDE_FILES:  # no changed setting may hide behind "and 8 more"
                lines = self._texts(problem.texts, len(problem.texts))
                hint = f"if one is intended, leave it out, as by {first_exclusion(self._report)}"
                return _titled(title, lines + self.prose(hint, 2, "dim"), "bold red")
        return _titled(
            title, self._texts(problem.texts), "bold red" if problem.counts else "bold yellow"
        )

    def _texts(self, texts: Sequence[str], most: int = _LISTED) -> list[Line]:
        shown = len(texts) if self._view.everything else most
        lines = [line for text in texts[:shown] for line in self.prose(text, 2)]
        return lines + _more(len(texts) - shown)

    def _errors(self, entries: Sequence[Entry]) -> list[Line]:
        causes: dict[str, list[str]] = {}
        for entry in entries:
            causes.setdefault(entry.error or "", []).append(entry.key)
        shown = len(causes) if self._view.everything else _LISTED
        lines = []
        for cause, names in list(causes.items())[:shown]:
            lines += self.prose(f"{cause} (affects {some(list(fold(names)), 2)})", 2)
        return lines + _more(len(causes) - shown)

    def _values(self, entries: Sequence[Entry]) -> list[Line]:
        changes: dict[str, list[str]] = {}
        for entry in entries:
            findings = "".join(f"; {finding.text}" for finding in entry.findings)
            changes.setdefault(describe.types_text(entry) + findings, []).append(entry.key)
        rows = [
            f"{pattern}: {change}" for change, names in changes.items() for pattern in fold(names)
        ]
        return [line for row in rows[:10] for line in self.prose(row, 2)] + _more(len(rows) - 10)

    def _entry(
        self, entry: Entry, indent: int, lead: str = "", figures: bool = True, cause: str = ""
    ) -> list[Line]:
        lines = self.prose(
            f"{lead}{entry.key}  {describe.types_text(entry)}", indent, "" if lead else "red"
        )
        lines += self.prose(cause, indent + 2, "yellow")
        for text in describe.details(entry) if figures else describe.origins(entry):
            lines += self.prose(text, indent + 2)
        return lines

    def _group(self, group: Group) -> list[Line]:
        worst, patterns = group.entries[0], group.patterns
        rule = rule_for(group, self._report)
        # Once the cause accounts for every value, the figures add nothing.
        is_clear = any(f.rule or f.kind in _WHOLE_CAUSES for f in group.findings)
        is_clear &= not (worst.log_probs or worst.candidates)
        if len(group.entries) == 1:
            cause = "" if _only_repeats_the_worst_index(worst) else group.cause
            lines = self._entry(worst, 2, figures=not is_clear, cause=cause)
        elif group.findings:
            lines = self.prose(headline(group, self._report), 2, "yellow")
            lines += _pattern_lines(patterns)
        else:
            lines = self.prose(f"{patterns[0]}  ({len(group.entries):,} tensors)", 2, "red")
        if len(group.entries) > 1 and not is_clear:
            lines += self._entry(worst, 4, "the worst is ")
        return lines + self._rule(rule)

    def _rule(self, rule: list[str]) -> list[Line]:
        lines = terminal_advice.rule_lines(rule, not self._has_shown_a_rule, self._view.width)
        self._has_shown_a_rule |= bool(rule)
        return lines

    def _curves(self, entries: Sequence[Entry]) -> list[Line]:
        lines = []
        for entry in curves.by_importance(entries)[:_CURVES]:
            cause = "; ".join(found.text for found in entry.findings)
            whole = self._entry(entry, 2, figures=not cause) + self.prose(cause, 4, "yellow")
            brief = f"{entry.key}: {cause or '; '.join(describe.details(entry))}"
            lines += cut_at(Cut.ASIDES, whole, instead=self.prose(brief, 2, "red"))
        return lines + _more(len(entries) - _CURVES)

    def _groups(self, entries: Sequence[Entry]) -> list[Line]:
        if entries and all(entry.curve for entry in entries):
            return self._curves(entries)
        groups, lines, opened = grouped(entries), list[Line](), 0
        for group in groups:
            crowded = len(groups) > 3 and opened and not group.findings
            is_full = len(joined([lines], Cut.LATER_RULES)) >= _DETAILED_LINES
            if (crowded or is_full) and group is not groups[-1]:
                break
            lines += self._group(group)
            opened += 1
        rest = {entry.key: entry for group in groups[opened:] for entry in group.entries}
        if not rest:
            return lines
        patterns = list(fold(entry.key for entry in ranked(rest.values())).items())
        lines.append(Line(f"  {counted(len(rest), 'other')}, by their largest rel L2:", "bold"))
        for pattern, members in patterns[:_LISTED]:
            worst = ranked(rest[key] for key in members)[0]
            causes = [finding.text for finding in worst.findings]
            causes += [] if worst.stats and worst.stats.rel_l2 else worst.reasons
            row = f"{number(worst.stats.rel_l2 if worst.stats else None):>12}  {pattern}"
            note = f"({'; '.join(causes)})" if causes else ""
            fits = len(row) + len(note) + 2 <= self._view.width
            lines += (
                [Line(f"{row}  {note}")] if fits else [Line(row), *self.prose(note, 16, hang=0)]
            )
        return lines + _more(sum(len(members) for _, members in patterns[_LISTED:]))

    def _one_sided(self, problem: Problem) -> list[Line]:
        entries, allowed = problem.entries, not problem.counts
        has_a_way_out = allowed or bool(summary.next_steps(self._report))
        most = 2 if has_a_way_out else _LISTED
        lines, shown = list[Line](), 0
        groups = sorted(
            grouped(entries), key=lambda group: (not group.findings, -len(group.entries))
        )
        for group in groups[:most]:
            types = {describe.types_text(entry) for entry in group.entries}
            what = types.pop() if len(types) == 1 else ""
            lines += self.prose(f"{some(group.patterns, 2)}  {what}", 2, "" if allowed else "red")
            lines += self.prose(group.cause, 4, "yellow")
            lines += [] if has_a_way_out or shown else self._rule(rule_for(group, self._report))
            shown += len(group.entries)
        return lines + _more(len(entries) - shown)

    def _divergence(self, problem: Problem) -> list[Line]:
        (entry,), lines = problem.entries, self._quotes(self._report.divergences[0], 2)
        for text in (describe.types_text(entry), *describe.details(entry, with_advice=False)):
            lines += self.prose(text, 2)
        lines += self.prose("; ".join(finding.text for finding in entry.findings), 2, "yellow")
        return lines + self._texts(problem.texts, len(problem.texts))

    def _faulty_modules(self, entries: Sequence[Entry]) -> list[Line]:
        found = self._report.divergences
        shown = len(found) if self._view.everything else 3
        lines = []
        for each, entry in zip(found[:shown], entries, strict=False):
            lines += self.prose(summary.module_name(each), 2, "red")
            lines += self.prose("; ".join(finding.text for finding in each.findings), 4, "yellow")
            lines += self._quotes(each, 4)
            figures = (
                describe.drift_text(entry.trace)
                if entry.trace
                else "; ".join(describe.details(entry, False))
            )
            for text in (
                f"{entry.key}  {describe.types_text(entry)}",
                figures,
                "" if each.source else summary.replayed_text(each),
            ):
                lines += self.prose(text, 4)
        if rest := list(fold(map(summary.module_name, found[shown:]))):
            lines += self.prose(f"and {some(rest, 6)}", 2, "red")
        return lines

    def _quotes(self, found: Divergence, indent: int) -> list[Line]:
        lines = []
        for heading, code in quotes(found):
            lines += self.prose(heading, indent, "yellow") + self.prose(code, indent + 2, "bold", 4)
        return lines

    def _ranking(self, sort: str) -> list[Line]:
        entries: Sequence[Entry] = self._report.entries
        if not self._view.everything:
            entries = [
                e
                for e in entries
                if e.status in ("different", "close") and not describe.is_plain(e)
            ]
        shown = len(entries) if self._view.everything else _RANKED
        rows = terminal_figures.ranking(ranked(entries, sort)[:shown], _STYLES)
        return rows + _more(len(entries) - shown) if entries else []

    def _everything(self) -> list[Line]:
        def place(entry: Entry) -> tuple[bool, str]:
            changed_value = entry.status == "different" and describe.is_plain(entry)
            return not changed_value, keys.natural(entry.key) if self._view.sort == "key" else ""

        lines = []
        for entry in sorted(self._report.entries, key=place):
            mean = entry.stats.expected_mean if entry.stats and entry.status == "equal" else None
            text = f"{entry.status:<10} {entry.key}  {describe.types_text(entry)}"
            text += "" if mean is None else f"  mean={number(mean, 4)}"
            lines += self.prose(text, 0, _STYLES.get(entry.status, "yellow"), hang=11)
            texts = [*describe.details(entry), *terminal_figures.figures(entry)]
            for text in (*(finding.text for finding in entry.findings), *texts):
                lines += self.prose(text, 4)
        return lines

    def _added_errors(self) -> list[Line]:
        found = self._report.trace.added_errors if self._report.trace else ()
        shown = found if self._view.everything else found[:3]
        return [Line(f"  {number(each.error, 2):>6}  {each.module}") for each in shown]

    def _logits(self) -> Iterator[list[Line]]:
        entries = [entry for entry in self._report.entries if entry.logits]
        if not self._view.everything:  # a model returns its head's output, which is no news
            entries[1:] = [entry for entry in entries[1:] if entry.logits != entries[0].logits]
        if not self._report.trace:  # in a trace, later ones only echo the first
            entries.sort(key=lambda entry: -entry.logits.kl_max if entry.logits else 0)
        shown = len(entries) if self._view.everything else 1
        for entry in entries[:shown]:
            brief = self._report.trace is not None and not self._view.everything
            lines = terminal_figures.logits(entry, self._view.width, brief, self._view.everything)
            yield lines + _more(len(entries) - shown, " with logits")

    def _notes(self, is_brief: bool) -> list[Line]:
        report, texts = self._report, []
        for group in grouped([e for e in report.entries if e.findings and e.status == "close"])[:3]:
            texts.append(f"{some(group.patterns, 2)}: {group.cause}")
        cautions = summary.cautions(report, is_brief)
        shown = len(cautions) if self._view.everything else _LISTED
        texts += cautions[:shown]
        if self._view.everything:
            if not report.strict:
                texts += sentences(report._outcome.with_fate(Fate.HARMLESS_DIFFERENCE))
            texts += [f"skipped {skipped.file}: {skipped.why}" for skipped in report.skipped]
        lines = [line for text in texts for line in self.prose(text, 2)]
        return _titled("Notes", lines + _more(len(cautions) - shown), "bold yellow")


def _only_repeats_the_worst_index(entry: Entry) -> bool:
    kinds = [finding.kind for finding in entry.findings]
    return kinds == ["localized"] and entry.stats is not None and entry.stats.mismatched == 1

"""A comparison as one page. The templates escape text; the script sets it as text."""

from __future__ import annotations

import math
from typing import Any

from tensordiff._model.calls import Call
from tensordiff._model.comparison import Comparison
from tensordiff._model.results import Entry, Picture, Stats
from tensordiff._outcome.codes import Code

from . import charts, curves, describe, model_map, summary
from .cards import Card, error_of, has_new_nan, sections, undecided_keys, worst_first
from .model_map import Grid, Mark
from .page import cut, filled
from .page_table import Contents, Row, Table, table_of
from .schemes import scheme_texts
from .terminal_figures import figures, token_text
from .text import number

_LOGITS = 4  # tensors whose tokens are shown
_COLUMNS = ("Failing", "Max abs", "Mean rel", "Rel L2")
_TRACE_COLUMNS = ("Row error", "Limit", "Max abs", "Rel L2")  # the charts show the first two


def _failing_share(entry: Entry, stats: Stats) -> float | None:
    """None where the elements were not judged one by one, as in a quantized tensor."""
    if entry._basis not in ("elements", "bits") or not stats.count or stats.mismatched is None:
        return None
    return stats.mismatched / stats.count if entry.failed or not stats.mismatched else None


def _nonfinite(stats: Stats) -> float:
    """What stands for the error of a tensor with a NaN or an infinity that the other lacks."""
    is_infinite = stats.actual_nan == stats.expected_nan and (
        stats.actual_inf or stats.expected_inf
    )
    return math.inf if is_infinite else math.nan


def _contents(entry: Entry, columns: tuple[str, ...]) -> Contents:
    values: dict[str, float | None] = {}
    if stats := entry.stats:
        values = {"Max abs": stats.max_abs, "Mean rel": stats.mean_rel, "Rel L2": stats.rel_l2}
        values["Row error"] = entry.trace.error if entry.trace else None
        if has_new_nan(entry):
            values = dict.fromkeys(values, _nonfinite(stats))
        values["Failing"] = _failing_share(entry, stats)
        values["Limit"] = entry.trace.limit if entry.trace else None
    texts = [cut(text) for text in _texts(entry)]
    return Contents(describe.types_text(entry), texts, [values.get(title) for title in columns])


def _texts(entry: Entry) -> list[str]:
    causes = [finding.text for finding in entry.findings]
    return causes + (describe.details(entry) or figures(entry))


def _table(report: Comparison, cards: list[Card], drawn: list[str]) -> Table:
    places = {entry.key: place for place, entry in enumerate(report.entries)}
    in_doubt = undecided_keys(report)
    rows = [
        Row(e.key, places[e.key], "undecided" if e.key in in_doubt else e.status, e.failed)
        for e in worst_first(report.entries)
    ]
    rows.sort(key=lambda row: (not row.failed, row.key not in in_doubt))
    columns = _TRACE_COLUMNS if report.trace else _COLUMNS
    linked = [*(key for card in cards for _, key in card.links), *report._pictures]
    return table_of(
        rows, lambda row: _contents(report.entries[row.place], columns), columns, linked, drawn
    )


def _card(entry: Entry, picture: Picture) -> dict[str, Any]:
    assert entry.expected and entry.expected.shape is not None
    return {
        "key": entry.key,
        "type": describe.types_text(entry),
        "texts": _texts(entry),
        "values_chart": charts.histogram(picture.values, ("expected", "actual"), number),
        "errors": charts.histogram(picture.errors, ("errors",), lambda log: f"1e{log:.0f}"),
        "heat": charts.heat_map(picture.heat, entry.expected.shape),
    }


def _is_a_modules_input(key: str) -> bool:
    call = Call.of_key(key)
    return bool(call and call.module and call.role == "input" and not call.is_gradient)


def _map(report: Comparison) -> Grid | None:
    diverged, in_doubt = {each.key for each in report.divergences}, undecided_keys(report)

    def mark(entry: Entry) -> Mark:
        if not entry.failed:
            return Mark(
                entry.key, error_of(entry), "undecided" if entry.key in in_doubt else "pass"
            )
        if has_new_nan(entry):
            return Mark(entry.key, math.inf, "fail", "new NaN or infinity")
        return Mark(entry.key, error_of(entry), "fail", "" if entry.stats else entry.status)

    # Inputs mostly repeat outputs, and what one side lacks by design has no error.
    return model_map.by_layer(
        mark(entry)
        for entry in report.entries
        if not describe.is_plain(entry) and (entry.failed or entry.stats)
        if entry.key in diverged or not (report.trace and _is_a_modules_input(entry.key))
    )


def render(report: Comparison) -> str:
    entries = {entry.key: entry for entry in report.entries}
    found, grid = sections(report), _map(report)
    is_ordered = bool(report.trace and report.trace.ordered)
    depth = charts.depth_chart(report) if is_ordered else None
    tokens = charts.token_chart(report) if is_ordered else None
    drawn = [mark.key for mark in grid.marks] if grid else []
    drawn += [point.key for chart in (depth, tokens) if chart for point in chart.points]
    with_logits = [entry for entry in report.entries if entry.logits]
    return filled(
        "report.html",
        report=report,
        outcome=report.verdict,
        verdict=summary.verdict(report),
        coverage=[*summary.coverage(report).sentences(), summary.harmless(report, 200)],
        sections=found,
        not_accepted=[n for n in report._outcome.notices if n.code is Code.NOT_ACCEPTED],
        next_steps=summary.next_steps(report),
        schemes=scheme_texts(report, most_hurt=4),
        notes=summary.cautions(report),
        grid=grid,
        depth=depth,
        tokens=tokens,
        curves=curves.html_charts(report),
        table=_table(report, [card for cards in found.values() for card in cards], drawn),
        cards=[_card(entries[key], picture) for key, picture in report._pictures.items()],
        unequal=sum(
            e.stats is not None and bool(e.stats.mismatched != 0 or e.stats.max_abs)
            for e in report.entries
        ),
        logits=[
            (e.key, describe.logits_text(e.logits), e.logits)
            for e in with_logits[:_LOGITS]
            if e.logits
        ],
        more_logits=len(with_logits[_LOGITS:]),
        token_text=token_text,
        decades=charts.HEAT_DECADES,
    )

"""A comparison as one page. The templates escape text; the script sets it as text."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

from tensordiff._base.as_json import as_json
from tensordiff._model.calls import Call
from tensordiff._model.comparison import Comparison
from tensordiff._model.results import Entry, Picture

from . import charts, curves, describe, model_map, summary
from .cards import cards, error_of, has_new_nan, worst_first
from .model_map import Mark
from .page import cut, filled
from .schemes import scheme_texts
from .terminal_figures import figures, token_text
from .text import number

_TABLE_BYTES, _LOGITS = 3_000_000, 4
_COLUMNS = ("Failing", "Max abs", "Mean rel", "Rel L2")


def short(value: float | None) -> Any:
    return value if value is None else as_json(float(f"{value:.4g}"))


def _row(place: int, entry: Entry) -> list[Any]:
    stats, texts = entry.stats, [finding.text for finding in entry.findings]
    is_counted = stats and stats.count and stats.mismatched is not None and not entry.trace
    share = (stats.mismatched or 0) / stats.count if stats and is_counted else None
    values: list[float | None] = (
        [share, stats.max_abs, stats.mean_rel, stats.rel_l2] if stats else [None] * 4
    )
    if has_new_nan(entry):
        values[1:] = [math.nan] * 3
    texts += describe.details(entry) or figures(entry)
    shown = cut(entry.key), entry.status, cut(describe.types_text(entry))
    return [place, *shown, int(entry.failed), list(map(cut, texts)), *map(short, values)]


def table_of(rows: Iterable[list[Any]], total: int, columns: Sequence[str]) -> dict[str, Any]:
    """As many of the rows as fit, from the first."""
    texts, size = [], 0
    for row in rows:
        text = json.dumps(row, separators=(",", ":")).replace("<", "\\u003c")
        if (size := size + len(text)) > _TABLE_BYTES:
            break
        texts.append(text)
    return {"json": f"[{','.join(texts)}]", "absent": total - len(texts), "columns": columns}


def _card(entry: Entry, picture: Picture) -> dict[str, Any]:
    assert entry.expected and entry.expected.shape is not None
    texts = [finding.text for finding in entry.findings] + (
        describe.details(entry) or figures(entry)
    )
    return {
        "key": entry.key,
        "type": describe.types_text(entry),
        "texts": texts,
        "values_chart": charts.histogram(picture.values, ("expected", "actual"), number),
        "errors": charts.histogram(picture.errors, ("errors",), lambda log: f"1e{log:.0f}"),
        "heat": charts.heat_map(picture.heat, entry.expected.shape),
    }


def _is_a_modules_input(key: str) -> bool:
    call = Call.of_key(key)
    return bool(call and call.module and call.role == "input" and not call.is_gradient)


def render(report: Comparison) -> str:
    entries, places = (
        {e.key: e for e in report.entries},
        {e.key: n for n, e in enumerate(report.entries)},
    )
    found, is_ordered = list(cards(report)), bool(report.trace and report.trace.ordered)
    diverged = {each.key for each in report.divergences}
    # Inputs mostly repeat outputs, and what one side lacks by design has no error.
    marks = [
        Mark(e.key, error_of(e), e.failed)
        for e in report.entries
        if not describe.is_plain(e) and (e.failed or e.stats)
        if e.key in diverged or not (report.trace and _is_a_modules_input(e.key))
    ]
    grid = model_map.by_layer(marks)
    # What a link leads to must be in the table, whatever else is not.
    linked = [key for problem in found for _, key in problem.links] + list(report._pictures)
    linked += [
        cell.worst.key
        for _, cells in (grid.rows if grid else ())
        for cell in cells
        if cell and cell.worst.failed
    ]
    ranks = {entry.key: rank for rank, entry in enumerate(worst_first(report.entries))}
    rows = (
        [ranks[key], *_row(places[key], entries[key])] for key in dict.fromkeys((*linked, *ranks))
    )
    with_logits = [entry for entry in report.entries if entry.logits]
    return filled(
        "report.html",
        report=report,
        outcome=report.verdict,
        verdict=summary.verdict(report),
        coverage=[*summary.coverage(report), summary.harmless(report, 200)],
        problems=found,
        next_steps=summary.next_steps(report),
        schemes=scheme_texts(report, most_hurt=4),
        notes=summary.cautions(report),
        grid=grid,
        depth=charts.depth_chart(report) if is_ordered else None,
        tokens=charts.token_chart(report) if is_ordered else None,
        curves=curves.html_charts(report),
        table=table_of(rows, len(entries), _COLUMNS),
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

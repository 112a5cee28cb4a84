"""One self-contained page. Users' text is escaped here, or set as `textContent` by the script."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Iterable, Iterator
from html import escape
from importlib.resources import files
from typing import Any

from .._core.as_json import as_json
from .._core.results import Entry, Logits, Picture, Prediction, Report
from . import describe, summary, svg
from .groups import grouped, headline, rule_for
from .schemes import scheme_texts
from .terminal_figures import figures, token_text
from .text import number, safe, shell

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_TABLE_BYTES = 4_000_000
_ITEMS, _LOGITS, _CHARACTERS = 20, 4, 400


def _cut(text: str) -> str:
    text, half = safe(text), _CHARACTERS // 2
    return text if len(text) <= _CHARACTERS else f"{text[:half]} ... {text[-half:]}"


def _tag(name: str, text: str, kind: str = "") -> str:
    return _wrap(name, [escape(_cut(text))], kind)


def _wrap(name: str, parts: Iterable[str], kind: str = "") -> str:
    attribute = f' class="{kind}"' if kind else ""
    return f"<{name}{attribute}>{''.join(parts)}</{name}>"


def _section(title: str, parts: list[str], total: int = 0) -> str:
    more = (
        _tag("p", f"Not shown: {total - len(parts):,} more.", "muted") if total > len(parts) else ""
    )
    return _wrap("section", [_tag("h2", title), *parts, more]) if parts else ""


def _texts(title: str, texts: list[str]) -> str:
    return _section(title, [_tag("p", text, "note") for text in texts[:_ITEMS]], len(texts))


def _causes(report: Report) -> str:
    groups = grouped([entry for entry in report.entries if entry.findings])
    cards = []
    for group in groups[:_ITEMS]:
        patterns = group.patterns
        parts = [_tag("h3", headline(group, report))]
        parts += [_tag("code", pattern, "key") for pattern in patterns[:5]]
        if len(patterns) > 5:
            parts.append(_tag("p", f"and {len(patterns) - 5:,} more patterns", "muted"))
        if rule := rule_for(group, report):
            parts.append(_tag("p", "If that is intended, accept it in a --config file:", "muted"))
            parts.append(_wrap("pre", [escape("\n".join(map(_cut, rule)))]))
        cards.append(_wrap("div", parts, "card"))
    return _section("Causes", cards, len(groups))


def _trace(report: Report) -> Iterator[str]:
    if report.trace and report.trace.replayed:
        entries, cards = {entry.key: entry for entry in report.entries}, []
        for each in report.divergences[:_ITEMS]:
            texts = [
                *(f.text for f in each.findings),
                summary.replayed_text(each),
                *describe.details(entries[each.key]),
            ]
            title = _wrap("h3", [_tag("code", summary.module_name(each))])
            cards.append(
                _wrap("div", [title, *(_tag("p", text) for text in texts if text)], "card")
            )
        yield _section("Faulty modules", cards, len(report.divergences))
    elif found := report.first_divergence:
        entry = next(entry for entry in report.entries if entry.key == found.key)
        parts = [
            _wrap("h3", [_tag("code", found.key)]),
            _tag("p", " ".join(summary.divergence_text(report))),
        ]
        parts += [_tag("p", text, "muted") for text in describe.details(entry)]
        yield _section("First divergence", [_wrap("div", parts, "card")])
    if report.trace and report.trace.ordered and (chart := svg.depth_chart(report)):
        legend = "Median row error of each entry in execution order. The dashed line is its limit."
        yield _section(
            "Error against depth", [_wrap("div", [chart, _tag("p", legend, "muted")], "card")]
        )
    if report.trace and report.trace.ordered and (chart := svg.token_chart(report)):
        legend = (
            f"Tokens down, entries across; {svg.HEAT_DECADES} decades of each token's worst row."
        )
        yield _section(
            "Error by layer and token", [_wrap("div", [chart, _tag("p", legend, "muted")], "card")]
        )


def _picture(entry: Entry, picture: Picture) -> str:
    legend = _tag("span", "expected", "expected") + " and " + _tag("span", "actual", "actual")
    heat = f"Where: last axis across, the others down; {svg.HEAT_DECADES} decades of error"
    if any(float("inf") in row for row in picture.heat):
        heat += ", NaN or inf in violet"
    drawings = (
        (
            svg.histogram(picture.values, ("expected", "actual"), number),
            f"Values, {legend} (log count)",
        ),
        (
            svg.histogram(picture.errors, ("errors",), lambda log: f"1e{log:.0f}"),
            "Errors that are not 0 (log count)",
        ),
        (svg.heat_map(picture.heat), heat),
    )
    title = _wrap(
        "h3", [_tag("code", entry.key), " ", _tag("span", describe.types_text(entry), "muted")]
    )
    texts = [finding.text for finding in entry.findings] + (
        describe.details(entry) or figures(entry)
    )
    shown = (
        _wrap("figure", [drawing, _wrap("figcaption", [caption])]) for drawing, caption in drawings
    )
    return _wrap(
        "div", [title, _tag("p", "; ".join(texts), "muted"), _wrap("div", shown, "figures")], "card"
    )


def _tokens(prediction: Prediction, why: str) -> str:
    titles = "Expected, top", "Actual, top", "Expected, bottom", "Actual, bottom"
    rows = [_wrap("tr", (_tag("th", title) for title in titles))]
    for tokens in list(zip(*prediction.columns, strict=True))[:_ITEMS]:
        cells = (
            [_tag("code", token_text(t)), " ", _tag("span", number(t.probability), "muted")]
            for t in tokens
        )
        rows.append(_wrap("tr", (_wrap("td", cell) for cell in cells)))
    caption = f"At {list(prediction.position)}, {why}: KL {number(prediction.kl)}"
    return _wrap("div", [_wrap("table", [_tag("caption", caption), *rows])], "scroll")


def _logits(key: str, logits: Logits) -> str:
    parts = [_wrap("h3", [_tag("code", key)]), _tag("p", describe.logits_text(logits))]
    parts.append(_tokens(logits.last, "the last position"))
    if logits.worst.position != logits.last.position:
        parts.append(_tokens(logits.worst, "the largest KL"))
    return _wrap("div", parts, "card")


def _row(place: int, entry: Entry) -> list[Any]:
    stats = entry.stats
    share = stats.mismatched / stats.count if stats and stats.count and not entry.trace else None
    values = (share, stats.max_abs, stats.mean_rel, stats.rel_l2) if stats else (None,) * 4
    short = [value if value is None else as_json(float(f"{value:.4g}")) for value in values]
    texts = [finding.text for finding in entry.findings] + describe.details(entry)
    shown = _cut(entry.key), entry.status, _cut(describe.types_text(entry))
    return [place, *shown, *short, [_cut(text) for text in texts], int(entry.failed)]


def _table(report: Report) -> tuple[str, str]:
    """The table's frame, and its rows as JSON: failing entries first, as many as fit."""
    rows, size = [], 0
    for place, entry in sorted(enumerate(report.entries), key=lambda pair: not pair[1].failed):
        row = json.dumps(_row(place, entry), separators=(",", ":")).replace("<", "\\u003c")
        if (size := size + len(row)) > _TABLE_BYTES:
            break
        rows.append(row)
    frame = _asset("table.html")
    if absent := len(report.entries) - len(rows):
        text = f"Left out to keep the page small: {absent:,} more. The JSON report has all."
        frame += _tag("p", text, "muted")
    return _section("Entries", [frame] if rows else []), f"[{','.join(rows)}]"


def _asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _sections(report: Report) -> Iterator[str]:
    names = (("Expected", report.expected), ("Actual", report.actual))
    yield _wrap(
        "header",
        [
            _tag("h1", summary.verdict(report)),
            _wrap(
                "dl", (_tag("dt", side) + _wrap("dd", [_tag("code", name)]) for side, name in names)
            ),
            _wrap("p", (escape(_cut(text)) + " " for text in summary.coverage(report)), "muted"),
        ],
        "pass" if report.ok else "fail",
    )
    yield _texts(
        "Errors", list(dict.fromkeys(entry.error for entry in report.entries if entry.error))
    )
    yield from _trace(report)
    changed = (e for e in report.entries if e.status == "different" and describe.is_plain(e))
    yield _texts(
        "Changed values", [f"{entry.key}: {describe.types_text(entry)}" for entry in changed]
    )
    yield _texts("Side files", summary.side_file_texts(report, most_changes=6))
    yield _causes(report)
    yield _texts("Within their quantization", scheme_texts(report, most_hurt=4))
    steps = (
        _tag("p", s.text) + _wrap("pre", [escape(safe(shell(s.args))[:4000])])
        for s in report.suggestions
    )
    yield _section("Next, add these arguments", [_wrap("div", [step], "card") for step in steps])
    yield _texts("Notes", summary.cautions(report))


def _evidence(report: Report) -> Iterator[str]:
    entries = {entry.key: entry for entry in report.entries}
    pictures = [_picture(entries[key], picture) for key, picture in report._pictures.items()]
    unequal = sum(bool(entry.stats and entry.stats.max_abs) for entry in report.entries)
    yield _section("The worst tensors", pictures, unequal)
    with_logits = [(entry.key, entry.logits) for entry in report.entries if entry.logits]
    yield _section("Logits", [_logits(*found) for found in with_logits[:_LOGITS]], len(with_logits))
    yield _texts("Skipped files", [f"{skipped.file}: {skipped.why}" for skipped in report.skipped])


def render(report: Report) -> str:
    table, rows = _table(report)
    script = _asset("report.js")
    checksum = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"{_POLICY}; script-src 'sha256-{checksum}'"
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"{_tag('title', 'tensordiff ' + summary.verdict(report))}"
        f"<style>{_asset('report.css')}</style></head>"
        f"<body><main>{''.join([*_sections(report), table, *_evidence(report)])}</main>"
        f'<script type="application/json" id="rows">{rows}</script>'
        f"<script>{script}</script></body></html>\n"
    )

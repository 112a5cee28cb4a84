"""One row for each entry, for spreadsheets and `sort`."""

from __future__ import annotations

from collections.abc import Sequence

from tensordiff._model.results import Entry, Side

from .text import safe

_FIGURES = (
    *("count", "mismatched", "max_abs", "min_abs", "mean_abs", "std_abs", "sum_abs"),
    *("max_rel", "mean_rel", "rel_l2", "cosine", "expected_mean", "actual_mean", "passing_atol"),
)
_OF_A_SIDE = ("key", "dtype", "shape", "value")
COLUMNS = (
    *("key", "status", "reasons"),
    *_FIGURES,
    *(f"{side}_{name}" for side in ("expected", "actual") for name in _OF_A_SIDE),
    *("findings", "error"),
)


def _cell(text: str) -> str:
    # A spreadsheet would run the first four as a formula, and a quote would swallow tabs.
    text = safe(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@", '"')) else text


def _side(side: Side | None, unreadable: bool) -> list[str]:
    if side is None:
        return [""] * len(_OF_A_SIDE)
    if side.shape is not None:
        return [_cell(side.key), _cell(side.dtype or ""), str(list(side.shape)), ""]
    value = "" if unreadable else repr(side.value)
    return [_cell(side.key), "", "", value if type(side.value) in (int, float) else _cell(value)]


def _row(entry: Entry) -> list[str]:
    figures = (getattr(entry.stats, name, None) for name in _FIGURES)
    return [
        _cell(entry.key),
        entry.status,
        ",".join(entry.reasons),
        *("" if figure is None else repr(figure) for figure in figures),
        *_side(entry.expected, bool(entry.error)),
        *_side(entry.actual, bool(entry.error)),
        _cell("; ".join(finding.text for finding in entry.findings)),
        _cell(entry.error or ""),
    ]


def render(entries: Sequence[Entry], trouble: str | None) -> str:
    rows = [list(COLUMNS), *map(_row, entries)]
    if trouble and not any(entry.error for entry in entries):
        rows.append(_row(Entry("", "error", True, None, None, error=trouble)))
    return "".join("\t".join(row) + "\n" for row in rows)

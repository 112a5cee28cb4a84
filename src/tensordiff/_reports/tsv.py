"""One row for each entry, and for each problem that has none; for spreadsheets and `sort`."""

from __future__ import annotations

from tensordiff._base import keys
from tensordiff._model.comparison import Comparison
from tensordiff._model.results import Entry, Side

from .groups import ranked
from .problems import Problem, Topic, problems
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


def _problem_row(problem: Problem, text: str) -> list[str]:
    cells = {"key": f"({problem.title})", "reasons": problem.topic.name.lower()}
    if problem.topic is Topic.UNREADABLE:
        cells |= {"status": "error", "error": _cell(text)}
    else:
        status = "undecided" if problem.topic is Topic.UNDECIDED else "different"
        cells |= {"status": status, "findings": _cell(text)}
    return [cells.get(column, "") for column in COLUMNS]


def render(report: Comparison, sort: str | None) -> str:
    entries = list(report.entries)
    if sort == "key":
        entries.sort(key=lambda entry: keys.natural(entry.key))
    elif sort:
        entries = ranked(entries, sort)
    rows = [list(COLUMNS), *map(_row, entries)]
    for problem in problems(report):
        if (problem.counts or problem.topic is Topic.UNDECIDED) and not problem.entries:
            rows += [_problem_row(problem, text) for text in problem.texts]
    return "".join("\t".join(row) + "\n" for row in rows)

"""The table of an HTML page: as many rows as fit, and a count of the others."""

from __future__ import annotations

import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from tensordiff._base.as_json import as_json

from .page import cut

_TABLE_BYTES = 3_000_000  # keeps the page under 5 MB
_FIRST_FAILURES = 1000  # are kept before any row that only a chart leads to


class Row(NamedTuple):
    key: str
    place: int  # in the report, from 0
    status: str
    failed: bool


class Contents(NamedTuple):
    """What is worked out only for a row that is kept."""

    type: str
    details: Sequence[str]
    figures: Sequence[float | None]


class Table(NamedTuple):
    json: str
    columns: Sequence[str]  # of figures
    kept: frozenset[str]  # a link to any other would lead nowhere
    absent: Sequence[tuple[str, int]]  # how many rows of each status did not fit
    absent_failures: int


def table_of(
    ranked: Sequence[Row],
    contents: Callable[[Row], Contents],
    columns: Sequence[str],
    linked: Iterable[str],
    drawn: Iterable[str],
) -> Table:
    """`ranked` has the worst first. Problems link to the keys `linked`, and charts to `drawn`."""
    ranks = {row.key: rank for rank, row in enumerate(ranked)}
    failures = _failures_in_turn(ranked)
    wanted = dict.fromkeys([*linked, *failures[:_FIRST_FAILURES], *drawn, *failures, *ranks])
    texts: dict[str, str] = {}
    size = 0
    for key in wanted:
        row = ranked[ranks[key]]
        text = _as_json(ranks[key], row, contents(row))
        if (size := size + len(text)) > _TABLE_BYTES:
            break
        texts[key] = text
    absent = [row for row in ranked if row.key not in texts]
    return Table(
        json=f"[{','.join(texts.values())}]",
        columns=columns,
        kept=frozenset(texts),
        absent=list(Counter(row.status for row in absent).items()),
        absent_failures=sum(row.failed for row in absent),
    )


def _failures_in_turn(ranked: Sequence[Row]) -> list[str]:
    """One of each status in turn, so that many of one kind cannot crowd out a few of another."""
    by_status: dict[str, list[str]] = {}
    for row in ranked:
        if row.failed or row.status == "undecided":
            by_status.setdefault(row.status, []).append(row.key)
    turns = itertools.zip_longest(*by_status.values())
    return [key for turn in turns for key in turn if key is not None]


def _as_json(rank: int, row: Row, contents: Contents) -> str:
    """In the order in which the page's script takes them."""
    cells = [rank, row.place, cut(row.key), row.status, cut(contents.type), int(row.failed)]
    whole = [*cells, contents.details, *map(_short, contents.figures)]
    return json.dumps(whole, separators=(",", ":")).replace("<", "\\u003c")


def _short(value: float | None) -> Any:
    return value if value is None else as_json(float(f"{value:.4g}"))

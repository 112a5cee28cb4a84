"""The side files that fail, in words."""

from __future__ import annotations

from collections.abc import Iterator

from tensordiff._base import keys
from tensordiff._base.phrases import some
from tensordiff._model.change_text import change_text
from tensordiff._model.comparison import Comparison
from tensordiff._model.results import Change, SideFile

from .text import shell

_LEADS = {
    "different": "other bytes",
    "missing": "missing from actual",
    "unexpected": "only in actual",
}
_MOST_ALIKE = 8  # changes within one list or table, such as a vocabulary, that are each told


def side_file_texts(report: Comparison) -> list[str]:
    """A line for each changed value, and one for each other kind of difference."""
    failing = [file for file in report.side_files if file.failed]
    texts = [f"{file.file}: {text}" for file in failing for text in _changes_in(file)]
    for status, lead in _LEADS.items():
        if names := [file.file for file in failing if file.status == status and not file.changes]:
            texts.append(f"{lead}: {some(names, 6)}")
    return texts


def _changes_in(file: SideFile) -> Iterator[str]:
    """Every setting is told. Only the rows of a long table are folded."""
    failing = [change for change in file.changes if change.failed]
    by_table: dict[str, list[Change]] = {}
    for change in failing:
        by_table.setdefault(change._table or change.key, []).append(change)
    for table, changes in by_table.items():
        if len(changes) > _MOST_ALIKE:
            yield f"many values of {table} differ, such as {change_text(changes[0])}"
        else:
            yield from map(change_text, changes)


def first_exclusion(report: Comparison) -> str:
    file = next(file for file in report.side_files if file.failed)
    key = next((change.key for change in file.changes if change.failed), "")
    return shell(["--exclude", keys.join(file.file, key)])

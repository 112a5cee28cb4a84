"""The side files that are read for their meaning, and the names by which users select in them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from tensordiff._base.errors import FormatError, cause_of
from tensordiff._formats.interface import parse_json, read_header
from tensordiff._model.dump import Dump, FilePrint, SideSource
from tensordiff._tensor.source import Source

METADATA = "__metadata__"  # what a key of a file's metadata is below, as in a safetensors header
_LISTED_DEPTH = 4


def document_in(name: str, source: SideSource) -> Any:
    """A JSON file's contents, or a chat template's text. None for any other or a damaged one."""
    if isinstance(source, FilePrint):
        return source.document
    if source is None or not name.lower().endswith((".json", ".jinja")):
        return None
    try:
        data = read_header(source, 0, source.size)
        return data.decode() if name.lower().endswith(".jinja") else parse_json(data)
    except (FormatError, OSError, UnicodeError):
        return None


def why_not_json(source: Source) -> str | None:
    try:
        parse_json(read_header(source, 0, source.size))
    except (FormatError, OSError) as error:
        return cause_of(error)
    return None


def names_beside(dumps: Iterable[Dump]) -> set[str]:
    """It reads every JSON file, so it is only for a glob that has matched nothing else."""
    names: set[str] = set()
    for dump in dumps:
        names.update(dump.foreign, dump.metadata, (f"{METADATA}/{key}" for key in dump.metadata))
        for file, source in dump.all_side_files.items():
            names.update(_names_in(file, document_in(file, source), _LISTED_DEPTH))
    return names


def _names_in(name: str, value: Any, depth: int) -> Iterator[str]:
    yield name
    if depth and isinstance(value, dict):
        for key, child in value.items():
            yield from _names_in(f"{name}/{key}", child, depth - 1)

"""A JSON file that is given directly, as plain values. In a folder it is a side file."""

from __future__ import annotations

from tensordiff._tensor.source import Source

from .interface import Contents, Reader, parse_json, read_header


def _read(source: Source) -> Contents:
    from .text.parsed import Document
    from .text.special import offered

    value = parse_json(read_header(source, 0, source.size))
    return offered(Document(source, value)) or Contents(value)


READER = Reader("JSON", _read, (".json",))

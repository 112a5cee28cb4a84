"""What a text file holds once it is parsed, before it becomes plain tensors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from tensordiff._tensor.printed import PrintedTensor
from tensordiff._tensor.source import Source


class Document(NamedTuple):
    """JSON, as `json.loads` gives it. For JSON Lines, `value` is the list of its lines' values."""

    source: Source
    value: Any


class Table(NamedTuple):
    """A table with a header row.

    columns: by name, in order. A column of numbers is a tensor of one axis with its own digits;
    its `printed` holds the numbers, and its `blank` flags the empty cells, or is None if there
    are none. Any other column is the list of its cells.
    """

    source: Source
    columns: Mapping[str, PrintedTensor | list[str]]


class Log(NamedTuple):
    """Text that is neither JSON nor a table. It is decoded, and its lines end in a bare newline."""

    source: Source
    text: str


Parsed = Document | Table | Log

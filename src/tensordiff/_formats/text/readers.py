"""The readers of text. Their parsers are imported only when such a file is read."""

from __future__ import annotations

from tensordiff._conventions.files import WHOLE_DEBUG_TREE
from tensordiff._formats.interface import Contents, Folder, FolderReader, Reader
from tensordiff._tensor.source import Source


def _read_json(source: Source) -> Contents:
    from .reading import read_json

    return read_json(source)


def _read_json_lines(source: Source) -> Contents:
    from .reading import read_json_lines

    return read_json_lines(source)


def _read_text(source: Source) -> Contents:
    from .reading import read_text

    return read_text(source)


def _read_debug_trees(folder: Folder) -> Contents:
    from .debug_tree import read_folder

    return read_folder(folder)


JSON = Reader("JSON", _read_json, (".json",))
JSON_LINES = Reader("JSON Lines", _read_json_lines, (".jsonl", ".ndjson"))
TEXT = Reader("text", _read_text, (".txt", ".csv", ".tsv", ".log"))
# In a folder these names promise nothing; `_loading/text_files.py` says which are read there.
READERS = (JSON, JSON_LINES, TEXT)

DEBUG_TREES = FolderReader("model debugger", _read_debug_trees, (f"*{WHOLE_DEBUG_TREE}",))

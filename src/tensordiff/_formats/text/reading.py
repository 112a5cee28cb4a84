"""Finds out which kind of text a file is, and has it read."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from tensordiff._base.errors import FormatError, LimitError, NoNumbersError
from tensordiff._formats.interface import Contents, parse_json
from tensordiff._tensor.source import Source

from . import logs, tables
from .decoding import opened, whole_text
from .documents import with_tensors
from .layout import ELLIPSES, is_comment
from .parsed import Document, Log
from .printouts import parse_abridged_rows
from .special import offered

_HEAD = 1 << 16  # characters that show which kind it is
_FENCE = re.compile(r"\s*```\w*(?=\n)")  # of a paste from Markdown
_BEGINS_AS_JSON = re.compile(
    rf'(?:{_FENCE.pattern})?\s*+(?:\{{\s*["}}]|(?:\[\s*+)++(?:\{{|"|[-+.\w]++\s*+[,\]]))'
)
_Parser = Callable[[Source, str], Document]


def read_json(source: Source) -> Contents:
    return _contents_of(_document_in(source, _whole, _lines_of))


def read_json_lines(source: Source) -> Contents:
    return _contents_of(_document_in(source, _lines_of, _whole))


def _document_in(source: Source, as_named: _Parser, otherwise: _Parser) -> Document:
    """JSON and JSON Lines are often saved under each other's suffix."""
    text = whole_text(source, "JSON")
    if fence := _FENCE.match(text):
        text = text[fence.end() :].rstrip().removesuffix("```")
    try:
        return as_named(source, text)
    except FormatError as error:
        with suppress(FormatError):
            return otherwise(source, text)
        raise error


def _whole(source: Source, text: str) -> Document:
    return Document(source, parse_json(text))


def _lines_of(source: Source, text: str) -> Document:
    values = []
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                values.append(parse_json(line))
            except FormatError as error:
                cause = re.sub(r"line 1 (column \d+).*", r"\1", str(error))
                raise FormatError(f"line {number}: {cause}") from None
    if not values:
        raise FormatError("it holds no line of JSON")
    return Document(source, values)


def _contents_of(document: Document) -> Contents:
    return offered(document) or Contents(with_tensors(document))


def read_text(source: Source, is_alone: bool = True) -> Contents:
    """A table, a log with printed tensors, or JSON under another name.

    Unless it `is_alone`, it is one of a folder's files, and no special reader is asked.
    """
    with opened(source) as file:
        head = file.read(_HEAD)
    if "\0" in head:
        raise NoNumbersError("not text; give headerless data with --raw")
    if _BEGINS_AS_JSON.match(head) and is_alone:
        try:
            return read_json(source)
        except FormatError:
            # As a log, damaged JSON would lose all but its lists.
            if re.match(r'[\s\[]*\{\s*"', head) and "tensor(" not in head:
                raise
    if logs.may_hold_tensors(head):
        with suppress(NoNumbersError):
            return _read_log(source, is_alone)
        return tables.read_table(source, is_alone)
    if len(head) < _HEAD and any(each in head for each in ELLIPSES):
        if tensor := parse_abridged_rows([ln for ln in head.split("\n") if not is_comment(ln)]):
            return Contents(tensor)
    try:
        return tables.read_table(source, is_alone)
    except LimitError:
        raise
    except FormatError as error:
        if is_alone:  # its first tensor may come after a long preamble
            with suppress(NoNumbersError, LimitError):
                return _read_log(source, is_alone)
        raise error


def _read_log(source: Source, is_alone: bool) -> Contents:
    log = Log(source, whole_text(source, "a log"))
    return (offered(log) if is_alone else None) or logs.tensors_in(log.text)


def read_beside_others(source: Source, is_json: bool) -> Contents:
    """For a file in a folder."""
    if is_json:
        is_lines = not source.name.lower().endswith(".json")
        document = _document_in(source, *((_lines_of, _whole) if is_lines else (_whole, _lines_of)))
        return Contents(with_tensors(document), _format="JSON")
    return replace(read_text(source, is_alone=False), _format="text")

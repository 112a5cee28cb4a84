"""Runs a reader so that any failure has a cause that a user can act on."""

from __future__ import annotations

import posixpath
from dataclasses import replace

from tensordiff._base.errors import (
    FormatError,
    NoNumbersError,
    PartialFileError,
    TensorDiffError,
    cause_of,
)
from tensordiff._base.patterns import regex
from tensordiff._tensor.source import Source

from .interface import Contents, Reader

HEAD_BYTES = 512
OPENVINO_GRAPH = regex(rb"\A\W*(xml[^>]*>\s*<)?net\s[^>]*version=")
_UNFINISHED = (".incomplete", ".part", ".partial", ".crdownload")


def head_of(source: Source) -> bytes:
    return source.read(0, min(source.size, HEAD_BYTES))


def everyday_cause(source: Source) -> str | None:
    """What the file is, when it is one of the things that stand in for weights by mistake."""
    head = head_of(source)
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        return "the file is empty"
    if text.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer, not the data; run `git lfs pull`"
    if OPENVINO_GRAPH.search(head):
        return "the graph of an OpenVINO model, which cannot be read; convert it"
    if text.startswith((b"<!doctype html", b"<html", b"<head", b"<?xml")):
        return "an HTML or XML page, probably an error saved by a download; fetch the file again"
    if source.name.lower().endswith(_UNFINISHED) or (len(head) == HEAD_BYTES and not any(head)):
        return "an unfinished download or copy"
    return None


def is_apple_double(source: Source) -> bool:
    """`._NAME`, in which macOS keeps the attributes of NAME on other file systems."""
    is_named_so = posixpath.basename(source.name).startswith("._")
    return is_named_so and head_of(source).startswith(b"\0\5\x16\7")


def explained(reader: Reader, source: Source) -> Contents:
    try:
        return replace(reader.read(source), _format=reader.name, _source=source)
    except Exception as error:
        raise _as_damage(error, reader, source) from None


def recognizes(reader: Reader, source: Source, head: bytes) -> bool:
    try:
        return reader.sniff is not None and reader.sniff(source, head)
    except Exception as error:
        raise _as_damage(error, reader, source) from None


def _as_damage(error: Exception, reader: Reader, source: Source) -> Exception:
    if isinstance(error, FormatError):
        kind = type(error) if isinstance(error, PartialFileError | NoNumbersError) else FormatError
        return kind(everyday_cause(source) or str(error))
    if isinstance(error, TensorDiffError | OSError):
        return error
    # A structure that no writer makes fails in arbitrary ways. All of them mean damage.
    cause = f"not a valid {reader.name} file ({cause_of(error)})"
    return FormatError(everyday_cause(source) or cause)

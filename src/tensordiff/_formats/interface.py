"""The interface of a format, and helpers that several formats share."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from typing import Any

from tensordiff._base import limits
from tensordiff._base.errors import FormatError
from tensordiff._base.records import record
from tensordiff._model.calls import Call
from tensordiff._model.dump import Holds, Node, Program, Remarks, Replay
from tensordiff._model.original import Original
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._tensor.source import Source


@record
class Contents:
    """What a reader found in a file.

    root: a Tensor, or dicts and lists of Tensors, arrays and plain values.
    ordered: the order of `root` is the order in which its tensors were made.
    claims: other files that belong to this one, relative to its folder.
    name: what the file adds to its keys, when that is not its name less the suffix.
    warnings: anything left out. The verdict is then undecided, unless both files are the same.
    metadata: text that describes the file; it is compared too.
    arbitrary_order: the format chose the order of the keys, so `peek` sorts them.
    """

    root: Any
    ordered: bool = False
    claims: Sequence[str] = ()
    name: str | None = None
    warnings: Sequence[str] = ()
    metadata: Mapping[str, str] = field(default_factory=dict)
    arbitrary_order: bool = False
    # Not part of the plugin interface:
    _format: str = ""  # the name of the reader
    _notices: Sequence[Notice] = ()
    _source: Source | None = None
    _program: Program | None = None
    _remarks: Remarks | None = None
    _nodes: Sequence[Node] = ()
    _calls: Mapping[str, Call] = field(default_factory=dict)  # by key
    _replay: Replay | None = None
    _original: Original | None = None
    _weight_types: Mapping[str, str] = field(default_factory=dict)
    _precisions: Mapping[str, str] = field(default_factory=dict)  # by key
    _keeps_cache: bool = False
    _holds: Holds = Holds.TENSORS

    @property
    def _all_notices(self) -> list[Notice]:
        """A plugin's warnings have no code, so each is taken to say that something was left out."""
        return [
            *self._notices,
            *(
                Notice(Code.PARTLY_READ, text, label="a file was only partly read")
                for text in self.warnings
            ),
        ]


@record
class Reader:
    """A file format.

    read: parses headers, and leaves bulk data to lazy Tensors.
    suffixes: lower-case endings of file names that promise this format.
    sniff: whether the content is in this format, given the source and its first bytes.
    filenames: whole file names that promise this format.
    gathers: its files may claim others, so they are read first.
    untyped_arrays: its arrays may lack a type; --raw then names that type, and the file is read.
    named_by_folder: a file's key is the name of its folder, also under --raw.
    """

    name: str
    read: Callable[[Source], Contents]
    suffixes: Sequence[str] = ()
    sniff: Callable[[Source, bytes], bool] | None = None
    filenames: Sequence[str] = ()
    gathers: bool = False
    untyped_arrays: bool = False
    named_by_folder: bool = False


@record
class Folder:
    """Every file below one folder, by its path from there."""

    name: str
    files: Mapping[str, Source]


@record
class FolderReader:
    """A format that is a whole folder.

    markers: globs; a folder that directly holds a file with such a name is in this format.
    read: its `claims` lists the files that it accounts for. The others are read as usual.
    """

    name: str
    read: Callable[[Folder], Contents]
    markers: Sequence[str]


def read_header(source: Source, offset: int, length: int) -> bytes:
    if length > limits.HEADER_BYTES:
        raise FormatError(
            f"a header of {length:,} bytes, past the limit of {limits.HEADER_BYTES:,}"
        )
    return source.read(offset, length)


def parse_json(text: bytes | str, object_of: Callable[[list[Any]], Any] | None = None) -> Any:
    """JSON with or without a BOM. A repeated key would hide an entry, so it is refused.

    `object_of` takes the place of `without_repeats`, and must refuse them too.
    """
    try:
        return json.loads(text, object_pairs_hook=object_of or without_repeats)
    except RecursionError:
        raise FormatError("its JSON is nested too deeply") from None
    except ValueError as error:
        raise FormatError(f"its JSON is not valid: {error}") from None


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        seen = set()
        for key, _ in pairs:
            if key in seen:
                raise FormatError(f"its JSON has the key {key!r} twice")
            seen.add(key)
    return mapping

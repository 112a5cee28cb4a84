"""Chooses the reader for a file, by its name and by its content."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, cached_property

from .._core.errors import FormatError, cause_of
from .._core.source import Source
from . import distributed, numpy, oneflow, onnx, recording, safetensors, shard_index, torch
from .base import Contents, Reader
from .damage import explained, head_of, recognizes

ENTRY_POINT_GROUP = "tensordiff.readers"
_BUILT_IN = (
    shard_index.READER,
    numpy.NPY,
    safetensors.READER,
    torch.READER,
    numpy.NPZ,
    onnx.MODEL,
    onnx.TENSOR,
    oneflow.READER,
    recording.READER,
    distributed.READER,
    distributed.STRAY_SHARD,
)


class Registry:
    """Plugins are looked up only for a file that no built-in reader is named for."""

    def __init__(self, warnings: list[str]) -> None:
        self._warnings = warnings

    @cached_property
    def _plugins(self) -> list[Reader]:
        readers, failures = _load_plugins()
        self._warnings.extend(failures)
        return readers

    def by_name(self, filename: str) -> tuple[Reader | None, str]:
        """The reader that the name promises, and the name less that format's suffix."""
        lower = filename.lower()
        candidates = _built_in_for(lower.rpartition(".")[2])
        found = _first_named(candidates, lower) or _first_named(self._plugins, lower)
        return (found[0], filename[: len(filename) - found[1]]) if found else (None, filename)

    def read(self, source: Source, promised: Reader | None) -> Contents | None:
        """The contents, or None when the file promises no format and is in none."""
        if promised is None or promised.filenames or promised is numpy.NPZ:
            reader = self._by_content(source) or promised
            return explained(reader, source) if reader else None
        try:
            return explained(promised, source)
        except FormatError:
            # The suffix may be wrong. A stray shard looks like a torch file, but is only a part.
            other = self._by_content(source)
            if other is None or other is promised or promised is distributed.STRAY_SHARD:
                raise
            return explained(other, source)

    def _by_content(self, source: Source) -> Reader | None:
        head = head_of(source)

        def first_match(readers: Sequence[Reader]) -> Reader | None:
            return next((r for r in readers if recognizes(r, source, head)), None)

        return first_match(_BUILT_IN) or first_match(self._plugins)


@cache
def _load_plugins() -> tuple[list[Reader], list[str]]:
    from importlib.metadata import entry_points

    readers, failures = [], []
    for point in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda point: point.name):
        try:
            reader = point.load()
            if not isinstance(reader, Reader):
                raise TypeError("it is not a tensordiff.plugins.Reader")
            readers.append(reader)
        except Exception as error:
            failures.append(f"the reader plugin {point.name} failed: {cause_of(error)}")
    return readers, failures


@cache
def _built_in_for(ending: str) -> list[Reader]:
    return [
        reader
        for reader in _BUILT_IN
        if any(name.rpartition(".")[2] == ending for name in (*reader.suffixes, *reader.filenames))
    ]


def _first_named(readers: Sequence[Reader], filename: str) -> tuple[Reader, int] | None:
    for reader in readers:
        if filename in reader.filenames:
            return reader, 0
        for suffix in reader.suffixes:
            if filename.endswith(suffix):
                return reader, len(suffix)
    return None

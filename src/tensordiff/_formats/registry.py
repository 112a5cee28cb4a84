"""Chooses the reader for a file, by its name and by its content."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, cached_property

from tensordiff._base import keys
from tensordiff._base.errors import FormatError, NoNumbersError, PartialFileError, cause_of
from tensordiff._tensor.source import Source

from . import built_in, sglang
from .damage import explained, head_of, recognizes
from .interface import Contents, FolderReader, Reader
from .logged import readers as logged
from .text import readers as text

ENTRY_POINT_GROUP = "tensordiff.readers"
_BUILT_IN_FOLDERS: tuple[FolderReader, ...] = (
    *built_in.FOLDER_READERS,
    text.DEBUG_TREES,
    logged.LLAMA_DEBUG_FOLDER,
)
_ONLY_WHEN_GIVEN_DIRECTLY = text.READERS
_BUILT_IN = (*built_in.READERS, logged.LLAMA_DEBUG_FILE)


class Registry:
    """Plugins are looked up only for a file that no built-in reader is named for."""

    def __init__(self) -> None:
        self.plugin_failures: list[str] = []

    @cached_property
    def _loaded(self) -> list[Reader | FolderReader]:
        readers, self.plugin_failures = _load_plugins()
        return readers

    @cached_property
    def _plugins(self) -> list[Reader]:
        return [reader for reader in self._loaded if isinstance(reader, Reader)]

    def by_marker(self, filename: str) -> FolderReader | None:
        """The format of a folder that holds a file of this name."""
        if sglang.is_its_file(filename):
            return sglang.READER
        if self.by_name(filename)[0]:
            return None
        plugins = (reader for reader in self._loaded if isinstance(reader, FolderReader))
        for reader in (*_BUILT_IN_FOLDERS, *plugins):
            if any(keys.matches(marker, filename) for marker in reader.markers):
                return reader
        return None

    def by_name(self, filename: str) -> tuple[Reader | None, str]:
        """The reader that the name promises, and the name less that format's suffix."""
        lower = filename.lower()
        candidates = _built_in_for(lower.rpartition(".")[2])
        found = _first_named(candidates, lower) or _first_named(self._plugins, lower)
        return (found[0], filename[: len(filename) - found[1]]) if found else (None, filename)

    def by_name_alone(self, filename: str) -> Reader | None:
        """The same for a file that is given directly."""
        if logged.is_event_file(filename):
            return logged.EVENTS
        reader, _ = self.by_name(filename)
        found = None if reader else _first_named(_ONLY_WHEN_GIVEN_DIRECTLY, filename.lower())
        return found[0] if found else reader

    def read(self, source: Source, promised: Reader | None) -> Contents | None:
        """The contents, or None when the file promises no format and is in none."""
        if promised is None or promised.named_by_folder:  # such a name promises little
            reader = self._by_content(source) or promised
            return explained(reader, source) if reader else None
        if promised is text.TEXT and (reader := self._by_content(source)):
            return explained(reader, source)
        try:
            return explained(promised, source)
        except PartialFileError:
            raise
        except FormatError:
            other = self._by_content(source)  # the suffix may be wrong
            if other is None or other is promised:
                raise
            return explained(other, source)

    def read_if_text(self, source: Source) -> Contents | None:
        """For a file that is given directly, and that no name and no other format claims."""
        try:
            return explained(text.TEXT, source)
        except NoNumbersError:
            return None

    def _by_content(self, source: Source) -> Reader | None:
        head = head_of(source)

        def first_match(readers: Sequence[Reader]) -> Reader | None:
            return next((r for r in readers if recognizes(r, source, head)), None)

        return first_match(_BUILT_IN) or first_match(self._plugins)


@cache
def _load_plugins() -> tuple[list[Reader | FolderReader], list[str]]:
    from importlib.metadata import entry_points

    readers, failures = [], []
    for point in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda point: point.name):
        try:
            reader = point.load()
            if not isinstance(reader, Reader | FolderReader):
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

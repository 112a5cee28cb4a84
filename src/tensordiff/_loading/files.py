"""Decides what becomes of each file: it is read, claimed by another, skipped or unreadable."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable
from typing import NamedTuple

from .._core import keys
from .._core.dump import Fault, UnreadableFile
from .._core.errors import FormatError, TensorDiffError, cause_of
from .._core.notices import Caution, Skipped
from .._core.source import Source
from .._core.tensor import Tensor
from .._formats.damage import everyday_cause
from .._formats.interface import Contents, Folder, FolderReader, Reader
from .._formats.raw import RawTensor
from .._formats.registry import Registry
from .._storage.folders import Found
from .builder import DumpBuilder
from .untyped import RawRules

_UNNAMED_CONTAINERS = ("model", "pytorch_model")
_NEVER_TENSORS = (".md", ".txt", ".log", ".json", ".yaml", ".yml", ".py", ".lock")
_Outcome = Contents | Fault | Skipped


class _File(NamedTuple):
    found: Found
    folder: str
    stem: str
    reader: Reader | None  # the one that its name promises


class FileReading:
    def __init__(self, builder: DumpBuilder, raw_rules: RawRules) -> None:
        self._builder, self._dump, self._raw_rules = builder, builder.dump, raw_rules
        self._registry = Registry()
        self._claimed: set[str] = set()

    def add(self, found: Source | list[Found]) -> None:
        if isinstance(found, Source):
            self._add_only_file(found)
        else:
            found.sort(key=lambda file: keys.natural(file.relative))
            self._add_whole_folders(found)
            self._add_files(found)
        self._dump.raw_globs |= self._raw_rules.used
        self._dump.notices += map(Caution, self._registry.plugin_failures)

    def _add_only_file(self, source: Source) -> None:
        filename = posixpath.basename(source.name)
        contents = self._read(source, filename, self._registry.by_name(filename)[0])
        if contents is None:
            hint = "not in a known format; give headerless data with --raw"
            raise FormatError(everyday_cause(source) or hint)
        self._builder.add(contents, "", source.name, filename)

    def _add_whole_folders(self, files: list[Found]) -> None:
        """Outer folders first, since one format's folder may hold others as its parts."""
        marked: dict[str, tuple[str, FolderReader]] = {}
        for file in files:
            folder, _, filename = file.relative.rpartition("/")
            if reader := self._registry.by_marker(filename):
                marked.setdefault(folder, (file.relative, reader))
        for folder, (marker, reader) in sorted(marked.items(), key=lambda pair: len(pair[0])):
            if marker not in self._claimed:
                self._add_whole_folder(folder, reader, files)

    def _add_whole_folder(self, folder: str, reader: FolderReader, files: list[Found]) -> None:
        path = posixpath.join(self._dump.name, folder) if folder else self._dump.name
        prefix = f"{folder}/" if folder else ""
        sources = {
            file.relative.removeprefix(prefix): file.source
            for file in files
            if file.source and file.relative.startswith(prefix)
        }
        try:
            contents = reader.read(Folder(path, sources))
            self._builder.add(contents, folder, path, folder)
            self._claim(folder, contents.claims)
        except Exception as error:  # a structure that no writer makes fails in arbitrary ways
            cause = f"not a readable {reader.name} folder ({cause_of(error)})"
            key = folder or "."
            self._dump.unreadable[key] = UnreadableFile(key, path, cause, covers=folder)
            self._claim(folder, sources)

    def _claim(self, folder: str, names: Iterable[str]) -> None:
        self._claimed.update(posixpath.normpath(posixpath.join(folder, name)) for name in names)

    def _add_files(self, found: list[Found]) -> None:
        files = []
        for each in found:
            folder, _, filename = each.relative.rpartition("/")
            reader, stem = self._registry.by_name(filename)
            files.append(_File(each, folder, stem, reader))
        outcomes: dict[str, _Outcome] = {}
        # Files that may claim others are read first; all are added in their own order.
        for file in sorted(files, key=lambda file: not (file.reader and file.reader.gathers)):
            if file.found.relative not in self._claimed:
                outcome = outcomes[file.found.relative] = self._outcome(file.found, file.reader)
                if isinstance(outcome, Contents) and outcome.claims:
                    self._claim(file.folder, outcome.claims)
        for file in files:
            if file.found.relative in outcomes:
                self._add_outcome(file, outcomes.pop(file.found.relative))

    def _outcome(self, file: Found, reader: Reader | None) -> _Outcome:
        problem = file.problem
        if file.source is not None:
            try:
                contents = self._read(file.source, file.relative, reader)
                return contents or Skipped(file.source.name, "not in a known format")
            except (TensorDiffError, OSError) as error:
                problem = cause_of(error)
        harmless = file.harmless or (not file.source and file.relative.endswith(_NEVER_TENSORS))
        return Skipped(self._path(file), problem) if harmless and not reader else Fault(problem)

    def _read(self, source: Source, relative: str, reader: Reader | None) -> Contents | None:
        dtype = self._raw_rules.dtype_for(relative, source.name)
        if dtype is None or (reader and reader.untyped_arrays):
            return self._registry.read(source, reader)
        name = "" if reader and reader.named_by_folder else None
        return Contents(RawTensor(source, dtype), name=name)

    def _path(self, file: Found) -> str:
        return file.source.name if file.source else posixpath.join(self._dump.name, file.relative)

    def _add_outcome(self, file: _File, outcome: _Outcome) -> None:
        if isinstance(outcome, Skipped):
            self._dump.notices.append(outcome)
            return
        relative, path = file.found.relative, self._path(file.found)
        if isinstance(outcome, Contents):
            try:
                return self._builder.add(outcome, _prefix(file, outcome), path, relative)
            except FormatError as error:
                outcome = Fault(str(error))
        covers = keys.join(file.folder, "" if file.stem in _UNNAMED_CONTAINERS else file.stem)
        self._dump.unreadable[relative] = UnreadableFile(relative, path, outcome.cause, covers)


def _prefix(file: _File, contents: Contents) -> str:
    name = file.stem if contents.name is None else contents.name
    is_container = file.reader is not None and not isinstance(contents.root, Tensor)
    return keys.join(file.folder, "" if is_container and name in _UNNAMED_CONTAINERS else name)

"""Decides what becomes of each file: it is read, claimed by another, skipped or unreadable."""

from __future__ import annotations

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Sequence

from tensordiff._base import keys
from tensordiff._base.errors import ForeignFormatError, FormatError, TensorDiffError, cause_of
from tensordiff._base.phrases import shell_word
from tensordiff._base.records import NamedTuple
from tensordiff._conventions.files import MODEL_FILES, MODEL_FILES_IN_ARCHIVES
from tensordiff._formats.built_in import RECORDING
from tensordiff._formats.damage import everyday_cause, head_of, is_apple_double
from tensordiff._formats.foreign import (
    foreign_kind,
    is_named_like_weights,
    is_never_weights,
    is_stand_in,
)
from tensordiff._formats.interface import Contents, Folder, FolderReader, Reader
from tensordiff._formats.logged.readers import is_event_file
from tensordiff._formats.raw import RawTensor
from tensordiff._formats.registry import Registry
from tensordiff._model.dump import Fault, ForeignWeights, UnreadableFile
from tensordiff._outcome.codes import Code
from tensordiff._outcome.inventory import Kind
from tensordiff._outcome.notices import Notice
from tensordiff._storage.folders import Found
from tensordiff._storage.temporary import TemporaryFolderError
from tensordiff._tensor.source import Source
from tensordiff._tensor.tensor import Tensor

from .allowance import Allowance
from .builder import DumpBuilder
from .untyped import RawRules

_WHOLE_DUMP, _DEEPEST = ".", 2
_NEVER_TENSORS = (".md", ".txt", ".log", ".json", ".yaml", ".yml", ".py", ".lock")


class _Foreign(NamedTuple):
    kind: str
    source: Source


_Outcome = Contents | Fault | Notice | _Foreign  # a notice says why the file gives no keys


class _File(NamedTuple):
    found: Found
    folder: str
    stem: str
    reader: Reader | None  # the one that its name promises


class FileReading:
    _allowance: Allowance  # of the whole input, which an archive shares with what is around it

    def __init__(
        self, builder: DumpBuilder, raw_rules: RawRules, excluded: Sequence[str], depth: int = 0
    ) -> None:
        """`depth` counts the archives around these files."""
        self._excluded, self._depth = excluded, depth
        self._builder, self._dump, self._raw_rules = builder, builder.dump, raw_rules
        self._registry = Registry()
        self._claimed: set[str] = set()
        self._reads_logs = False

    def add(self, found: Source | list[Found], reads_logs: bool = False) -> None:
        """A whole input. Unless it `reads_logs`, event files and text are always side files."""
        self._reads_logs = reads_logs
        allowance = Allowance(found)
        self._add_within(allowance, found)
        allowance.spool.end_of_parsing()

    def _add_within(self, allowance: Allowance, found: Source | list[Found]) -> None:
        self._allowance = allowance
        if isinstance(found, Source):
            self._add_only_file(found)
        else:
            found.sort(key=lambda file: keys.natural(file.relative))
            self._dump.inventory.add(Kind.FILE, (file.relative for file in found))
            self._add_whole_folders(found)
            if self._reads_logs:
                self._add_event_files(found)
            self._add_files(found)
        self._dump.raw_globs |= self._raw_rules.used
        self._dump.notices += [Notice(Code.NOTE, text) for text in self._registry.plugin_failures]

    def _add_contents(self, contents: Contents, prefix: str, file: str, relative: str) -> None:
        self._allowance.spend(contents)
        self._builder.add(contents, prefix, file, relative)

    def _add_only_file(self, source: Source) -> None:
        filename, self._dump.only_file = posixpath.basename(source.name), source
        outcome = self._read(source, filename, self._registry.by_name_alone(filename))
        if (outcome := outcome or self._registry.read_if_text(source)) is None:
            hint = "not in a known format; give headerless data with --raw"
            raise FormatError(everyday_cause(source) or hint)
        if isinstance(outcome, Contents):
            self._add_contents(outcome, "", source.name, filename)
        elif outcome := self._unpack(outcome, ""):
            self._add_foreign(
                outcome.kind, _WHOLE_DUMP, source.name, "", {"": source}, is_error=True
            )

    def _unpack(self, file: _Foreign, relative: str) -> _Foreign | None:
        """Adds what it holds. Where that cannot be done, it stays foreign and is returned."""
        if self._depth >= _DEEPEST or any(keys.matches(glob, relative) for glob in self._excluded):
            return file
        from .unpack import plain_name, unpacked, with_data_left_packed

        name = plain_name(relative or posixpath.basename(file.source.name))
        reader, stem = self._registry.by_name(posixpath.basename(name))
        try:
            contents = with_data_left_packed(file.source, reader, self._allowance.spool)
            inner = contents._source if contents else unpacked(file.source, self._allowance.spool)
            if isinstance(inner, Source):
                if (contents := contents or self._registry.read(inner, reader)) is None:
                    return file
                own = _File(Found(relative, inner), posixpath.dirname(relative), stem, reader)
                self._add_contents(
                    contents, _prefix(own, contents) if relative else "", inner.name, name
                )
                return None
        except TemporaryFolderError:
            raise
        except Exception as error:  # each library has its own kinds for damage
            return file._replace(kind=f"{file.kind} ({cause_of(error).partition(';')[0]})")
        if not inner:
            return file
        folder, name = posixpath.split(plain_name(relative))
        folder = keys.join(folder, "" if name in MODEL_FILES else name)
        members = [Found(keys.join(folder, path), source) for path, source in inner.items()]
        reading = FileReading(self._builder, self._raw_rules, self._excluded, self._depth + 1)
        reading._add_within(self._allowance, members)
        return None

    def _add_foreign(
        self,
        kind: str,
        key: str,
        path: str,
        covers: str,
        sources: dict[str, Source],
        is_error: bool,
    ) -> None:
        """It `is_error` even to a command that compares nothing, if tensors were promised."""
        cause = f"{kind}, which cannot be read; unpack or convert it"
        if key != _WHOLE_DUMP:
            cause += f", or leave it out with --exclude {shell_word(key)}"
        unreadable = UnreadableFile(key, path, cause, covers)
        self._dump.foreign[key] = ForeignWeights(kind, sources, unreadable)
        if is_error:
            self._dump.unreadable[key] = unreadable
        else:
            self._dump.notices.append(
                Notice(Code.NO_TENSORS, f"{kind}, which cannot be read", (path,))
            )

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
        key, prefix = folder or _WHOLE_DUMP, f"{folder}/" if folder else ""
        sources = {
            file.relative.removeprefix(prefix): file.source
            for file in files
            if file.source and file.relative.startswith(prefix)
        }
        try:
            contents = reader.read(Folder(path, sources))
            self._add_contents(contents, folder, path, folder)
            self._claim(folder, contents.claims)
        except ForeignFormatError as error:
            own = {
                name: source
                for name, source in sources.items()
                if not self._registry.by_name(posixpath.basename(name))[0]
            }
            self._add_foreign(str(error), key, path, folder, own, is_error=False)
            self._claim(folder, own)
        except Exception as error:  # a structure that no writer makes fails in arbitrary ways
            cause = f"not a readable {reader.name} folder ({cause_of(error)})"
            self._dump.unreadable[key] = UnreadableFile(key, path, cause, covers=folder)
            self._claim(folder, sources)

    def _add_event_files(self, files: list[Found]) -> None:
        """TensorBoard's, where no weights lie beside them. Those of one folder are one run."""
        events = [file for file in files if file.source and is_event_file(file.relative)]
        names = (posixpath.basename(file.relative) for file in files)
        if events and not (self._claimed or any(self._registry.by_name(n)[0] for n in names)):
            from .event_files import runs_in

            for contents, prefix, paths in runs_in(events):
                path = posixpath.join(self._dump.name, paths[0])
                self._add_contents(contents, prefix, path, prefix)
                self._claim("", paths)

    def _claim(self, folder: str, names: Iterable[str]) -> None:
        for name in names:
            relative = posixpath.normpath(posixpath.join(folder, name))
            self._claimed.add(relative)
            self._dump.inventory.opened(relative)

    def _add_files(self, found: list[Found]) -> None:
        files, names_by_folder = [], defaultdict[str, list[str]](list)
        for each in found:
            folder, _, filename = each.relative.rpartition("/")
            reader, stem = self._registry.by_name(filename)
            files.append(_File(each, folder, stem, reader))
            names_by_folder[folder].append(filename)
        outcomes: dict[str, _Outcome] = {}
        # Files that may claim others are read first; all are added in their own order.
        for file in sorted(files, key=lambda file: not (file.reader and file.reader.gathers)):
            if file.found.relative not in self._claimed:
                outcome = self._outcome(file.found, file.reader)
                if isinstance(outcome, Contents) and file.reader is RECORDING:
                    from tensordiff._formats.recording import with_leftovers

                    outcome = with_leftovers(outcome, names_by_folder[file.folder])
                outcomes[file.found.relative] = outcome
                if isinstance(outcome, Contents) and outcome.claims:
                    self._claim(file.folder, outcome.claims)
        read = [each for each in outcomes.values() if not isinstance(each, Notice)]
        are_arrays = all(isinstance(c, Contents) and isinstance(c.root, Tensor) for c in read)
        if self._reads_logs and are_arrays and self._dump.side_files and not self._claimed:
            from .text_files import read_text_dumps

            outcomes |= read_text_dumps(self._dump, self._excluded, has_arrays=bool(read))
        for file in files:
            if file.found.relative in outcomes:
                self._add_outcome(file, outcomes.pop(file.found.relative))

    def _outcome(self, file: Found, reader: Reader | None) -> _Outcome:
        problem = file.problem
        if file.source is not None:
            try:
                if is_apple_double(file.source):
                    return self._skipped(file, Code.NO_DATA, "macOS attributes of another file")
                if outcome := self._read(file.source, file.relative, reader):
                    return outcome
                name = posixpath.basename(file.relative)
                if self._depth and not is_never_weights(name):  # an archive hides nothing
                    return _Foreign("a file of an unknown kind in an archive", file.source)
                if not (is_named_like_weights(name) and is_stand_in(head_of(file.source))):
                    self._dump.side_files[file.relative] = file.source
                    return self._skipped(file, Code.NO_TENSORS, "not in a known format")
                problem = everyday_cause(file.source) or "not in a known format"
            except (TensorDiffError, OSError) as error:
                problem = cause_of(error)
        if reader is None and file.code:
            return self._skipped(file, file.code, problem)
        if reader is None and not file.source and file.relative.endswith(_NEVER_TENSORS):
            self._dump.side_files[file.relative] = None
            return self._skipped(file, Code.NO_TENSORS, problem)
        return Fault(problem)

    def _skipped(self, file: Found, code: Code, why: str) -> Notice:
        itself = self._dump.inventory.things(Kind.FILE, [file.relative])
        return Notice(code, why, (self._path(file),), settles=(itself,))

    def _read(
        self, source: Source, relative: str, reader: Reader | None
    ) -> Contents | _Foreign | None:
        dtype = self._raw_rules.dtype_for(relative, source.name)
        if dtype is not None and not (reader and reader.untyped_arrays):
            name = "" if reader and reader.named_by_folder else None
            return Contents(RawTensor(source, dtype), name=name)
        try:
            contents = self._registry.read(source, reader)
        except FormatError:
            if kind := foreign_kind(source, was_refused=True):
                return _Foreign(kind, source)
            raise
        if contents is None and (kind := foreign_kind(source, was_refused=False)):
            return _Foreign(kind, source)
        return contents

    def _path(self, file: Found) -> str:
        return file.source.name if file.source else posixpath.join(self._dump.name, file.relative)

    def _add_outcome(self, file: _File, outcome: _Outcome) -> None:
        if isinstance(outcome, Notice):
            self._dump.notices.append(outcome)
            return
        relative, path = file.found.relative, self._path(file.found)
        self._dump.inventory.opened(relative)
        if isinstance(outcome, Contents):
            try:
                if self._depth and file.stem in MODEL_FILES_IN_ARCHIVES:
                    file = file._replace(stem="")
                return self._add_contents(outcome, _prefix(file, outcome), path, relative)
            except FormatError as error:
                outcome = Fault(str(error))
        covers = keys.join(file.folder, "" if file.stem in MODEL_FILES else file.stem)
        if isinstance(outcome, Fault) and self._depth and file.found.source:
            outcome = _Foreign(
                f"a file in an archive ({outcome.cause.partition(';')[0]})", file.found.source
            )
        if isinstance(outcome, _Foreign):
            if (outcome := self._unpack(outcome, relative)) is None:  # type: ignore[assignment]
                return
            sources, is_promised = {"": outcome.source}, file.reader is not None
            self._add_foreign(outcome.kind, relative, path, covers, sources, is_error=is_promised)
        else:
            self._dump.unreadable[relative] = UnreadableFile(relative, path, outcome.cause, covers)


def _prefix(file: _File, contents: Contents) -> str:
    name = file.stem if contents.name is None else contents.name
    is_container = file.reader is not None and not isinstance(contents.root, Tensor)
    return keys.join(file.folder, "" if is_container and name in MODEL_FILES else name)

"""From a path, a URL or an object in memory to a Dump."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._core import keys, limits, urls
from .._core.dump import Dump, Fault, Item, Skipped
from .._core.errors import FormatError, TensorDiffError, cause_of
from .._core.source import FileSource, Source
from .._core.tensor import Tensor
from . import raw
from .base import Contents, Reader
from .damage import everyday_cause
from .nest import Path, Simplifier, flatten
from .registry import Registry
from .walk import Found, walk

_UNNAMED_CONTAINERS = ("model", "pytorch_model")
_NEVER_TENSORS = (".md", ".txt", ".log", ".json", ".yaml", ".yml", ".py", ".lock")
MEMORY = "<memory>"
RawRules = Sequence[tuple[str, str]]


def load_dump(given: Any, raw_rules: RawRules = ()) -> Dump:
    """Reads headers only. A bad file inside a folder becomes a Fault; a bad argument raises."""
    if not isinstance(given, str | os.PathLike):
        return dump_of_object(given)
    name = os.fsdecode(given)
    location, name, recheck = urls.local_path(name), urls.redacted(name), None
    try:
        if location is None:
            from .remote import Store

            store = Store(os.fsdecode(given))
            found, recheck = store.locate(), store.recheck
        else:
            found = walk(location) if os.path.isdir(location) else FileSource(location)
        builder = _Builder(Dump(name, recheck=recheck), raw_rules)
        builder.add_folder(found) if isinstance(found, list) else builder.add_only_file(found)
        return builder.finish()
    except (TensorDiffError, OSError) as error:
        raise TensorDiffError(f"{name}: {cause_of(error)}") from error


def dump_of_object(value: Any, prefix: str = "") -> Dump:
    from .memory import LiveObjects

    builder = _Builder(Dump(MEMORY), ())
    objects = LiveObjects()
    root = objects.simplify(np.asarray(value) if isinstance(value, np.generic) else value)
    warnings = list(dict.fromkeys(objects.warnings))
    builder.add(Contents(root, ordered=True, warnings=warnings), prefix, None, "")
    return builder.finish()


class _Builder:
    def __init__(self, dump: Dump, raw_rules: RawRules) -> None:
        self._dump = dump
        self._raw_rules = raw_rules
        self._registry = Registry(self._dump.warnings)
        self._leaves: list[tuple[Item, Path]] = []
        self._ordered: list[bool] = []
        self._file_warnings: dict[str, list[str]] = {}

    def add_only_file(self, source: Source) -> None:
        filename = posixpath.basename(source.name)
        contents = self._read(source, filename, self._registry.by_name(filename)[0])
        if contents is None:
            hint = "not in a known format; give headerless data with --raw"
            raise FormatError(everyday_cause(source) or hint)
        self.add(contents, "", source.name, filename)

    def add_folder(self, files: list[Found]) -> None:
        files.sort(key=lambda file: keys.natural(file.relative))
        named = [
            (file, *self._registry.by_name(file.relative.rpartition("/")[2])) for file in files
        ]
        claimed: set[str] = set()
        outcomes: dict[str, Contents | Fault | Skipped] = {}
        for file, reader, _ in sorted(named, key=lambda n: not (n[1] and n[1].gathers)):
            if file.relative not in claimed:
                outcome = outcomes[file.relative] = self._outcome(file, reader)
                folder = file.relative.rpartition("/")[0]
                for claim in outcome.claims if isinstance(outcome, Contents) else ():
                    claimed.add(posixpath.normpath(posixpath.join(folder, claim)))
        for file, reader, stem in named:
            if file.relative in outcomes:
                self._add_outcome(file, outcomes.pop(file.relative), stem, reader is not None)

    def _outcome(self, file: Found, reader: Reader | None) -> Contents | Fault | Skipped:
        problem = file.problem
        if file.source is not None:
            try:
                contents = self._read(file.source, file.relative, reader)
                return contents or Skipped(file.source.name, "not in a known format")
            except (TensorDiffError, OSError) as error:
                problem = cause_of(error)
        harmless = file.harmless or (not file.source and file.relative.endswith(_NEVER_TENSORS))
        return Skipped(self._path(file), problem) if harmless and not reader else Fault(problem)

    def _path(self, file: Found) -> str:
        return file.source.name if file.source else posixpath.join(self._dump.name, file.relative)

    def _add_outcome(
        self, file: Found, outcome: Contents | Fault | Skipped, stem: str, has_suffix: bool
    ) -> None:
        if isinstance(outcome, Skipped):
            self._dump.skipped.append(outcome)
            return
        folder = file.relative.rpartition("/")[0]
        if isinstance(outcome, Contents):
            name = stem if outcome.name is None else outcome.name
            if has_suffix and name in _UNNAMED_CONTAINERS and not isinstance(outcome.root, Tensor):
                name = ""
            try:
                self.add(outcome, keys.join(folder, name), self._path(file), file.relative)
                return
            except FormatError as error:
                outcome = Fault(str(error))
        covers = keys.join(folder, "" if stem in _UNNAMED_CONTAINERS else stem)
        fault = Fault(outcome.cause, covers)
        self._leaves.append((Item(file.relative, fault, self._path(file)), ()))

    def _raw_dtype(self, *names: str) -> str | None:
        for glob, dtype in reversed(self._raw_rules):
            if any(keys.matches(glob, name) for name in names):
                self._dump.raw_globs.add(glob)
                return dtype
        return None

    def _read(self, source: Source, relative: str, reader: Reader | None) -> Contents | None:
        dtype = self._raw_dtype(relative, source.name)
        # NumPy files have a header; for them --raw names the type of untyped arrays.
        if dtype is None or (reader and reader.name in ("npy", "npz")):
            return self._registry.read(source, reader)
        is_variable = reader is not None and reader.name == "OneFlow"
        return Contents(raw.RawTensor(source, dtype), name="" if is_variable else None)

    def add(self, contents: Contents, prefix: str, file: str | None, relative: str) -> None:
        dump = self._dump
        if isinstance(contents.root, Tensor):
            root = contents.root
            leaves = [(Item(prefix or keys.BARE_KEY, root, file), Path())]
        else:
            root = Simplifier().simplify(contents.root)
            leaves = list(flatten(root, prefix, file, dump.branches))
        if self._raw_rules:
            leaves = [(self._typed(item, relative), path) for item, path in leaves]
        if len(self._leaves) + len(leaves) > limits.ENTRIES:
            raise FormatError(f"more than {limits.ENTRIES:,} entries, past the limit")
        if not leaves and file:
            dump.skipped.append(Skipped(file, "it holds no entries"))
        self._leaves += leaves
        self._ordered.append(contents.ordered)
        dump.roots[relative] = root
        dump.metadata.update({keys.join(prefix, k): v for k, v in contents.metadata.items()})
        for warning in contents.warnings:
            self._file_warnings.setdefault(warning, []).append(file or dump.name)

    def _typed(self, item: Item, relative: str) -> Item:
        if raw.is_untyped(item.leaf):
            dtype = self._raw_dtype(item.key, relative, item.file or "")
            if dtype not in (None, raw.BYTES):
                return item._replace(leaf=raw.with_type(item.leaf, str(dtype)))
        return item

    def finish(self) -> Dump:
        dump = self._dump
        dump.ordered = self._ordered == [True]
        for warning, (first, *others) in self._file_warnings.items():
            more = f" and {len(others):,} more" if others else ""
            dump.warnings.append(f"{first}{more}: {warning}")
        dump.items = {item.key: item for item, _ in self._leaves}
        if len(dump.items) < len(self._leaves):
            self._separate_clashes()
        return dump

    def _separate_clashes(self) -> None:
        """The first claimant, by file and path, keeps the key; the others get `#2`, `#3`…"""
        dump, leaves = self._dump, self._leaves
        claimants: dict[str, list[int]] = {}
        for position, (item, _) in enumerate(leaves):
            claimants.setdefault(item.key, []).append(position)
        items, renamed = [item for item, _ in leaves], []
        for key, positions in claimants.items():
            positions.sort(key=lambda at: (leaves[at][0].file or "", repr(leaves[at][1])))
            number = 1
            for position in positions[1:]:
                number += 1
                while f"{key}#{number}" in claimants:
                    number += 1
                items[position] = items[position]._replace(key=f"{key}#{number}")
                renamed.append(items[position])
        dump.items = {item.key: item for item in items}
        dump.warnings.append(
            f"{dump.name}: {len(renamed):,} keys are claimed twice and kept apart,"
            f" such as {renamed[0].key} from {renamed[0].file or 'memory'}"
        )

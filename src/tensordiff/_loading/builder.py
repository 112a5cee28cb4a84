"""Gathers the contents of files into one dump, under keys that are all distinct."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from tensordiff._base import keys, limits
from tensordiff._base.errors import FormatError
from tensordiff._base.phrases import counted
from tensordiff._formats.interface import Contents
from tensordiff._model.calls import RANK_FOLDER
from tensordiff._model.dump import Dump, Holds, Item, Packaging, ReadFile
from tensordiff._model.nest import Path, Simplifier, flatten
from tensordiff._model.original import Original
from tensordiff._outcome.codes import Code
from tensordiff._outcome.inventory import Kind
from tensordiff._outcome.notices import Notice
from tensordiff._tensor.tensor import Tensor

Value = TypeVar("Value")


def _is_flat(root: object) -> bool:
    """Most files are one dict of named tensors, which needs no walk."""
    if type(root) is not dict or "" in root or not set(map(type, root)) <= {str}:
        return False
    return all(issubclass(kind, Tensor) for kind in set(map(type, root.values())))


def _with_call(item: Item, contents: Contents, prefix: str) -> Item:
    call = contents._calls.get(item.inner)
    if call and prefix:
        call = call._replace(scope=f"{prefix}/{call.scope}")
    return item._replace(call=call)


class DumpBuilder:
    def __init__(self, dump: Dump) -> None:
        self.dump = dump
        self._leaves: list[tuple[Item, Path]] = []
        self._ordered: list[bool] = []
        self._places_in_ranks: list[int] = []  # of the leaves that a rank recorded
        self._files_by_notice: dict[Notice, list[str]] = {}
        self._packagings: dict[
            str, tuple[str, Packaging]
        ] = {}  # of fingerprints, with their prefix

    def add(self, contents: Contents, prefix: str, file: str | None, relative: str) -> None:
        dump = self.dump
        if isinstance(contents.root, Tensor):
            root = contents.root
            leaves = [(Item(prefix or keys.BARE_KEY, root, file), Path())]
        elif _is_flat(contents.root):
            root = contents.root
            dump.branches.setdefault(prefix, f"dict of {len(root):,}")
            start = f"{prefix}/" if prefix else ""
            leaves = [
                (Item(start + name, leaf, file, name), (name,)) for name, leaf in root.items()
            ]
        else:
            root = Simplifier().simplify(contents.root)
            leaves = list(flatten(root, prefix, file, dump.branches))
        if not prefix and (contents._replay or contents._weight_types):
            dump.replay, dump.weight_types = contents._replay, contents._weight_types
        for key, precision in contents._precisions.items():
            dump.precisions[f"{prefix}/{key}" if prefix else key] = precision
        dump.keeps_cache |= contents._keeps_cache
        if contents._holds is not Holds.TENSORS:
            dump.holds = contents._holds
        if contents._original:
            leaves = self._restored(contents._original, prefix, leaves)
            self._packagings[relative] = prefix, contents._original.packaging
        if contents._calls:
            leaves = [(_with_call(item, contents, prefix), path) for item, path in leaves]
        if contents.ordered and RANK_FOLDER.fullmatch(prefix):
            self._places_in_ranks += range(len(leaves))
        if len(self._leaves) + len(leaves) > limits.ENTRIES:
            raise FormatError(f"more than {limits.ENTRIES:,} entries, past the limit")
        if file:
            source = None if contents.claims or contents._original else contents._source
            dump.files[file] = ReadFile(
                relative, contents._format, contents._nodes, source, contents._remarks
            )
            if not leaves:
                dump.notices.append(Notice(Code.NO_DATA, "it holds no entries", (file,)))
            if contents.arbitrary_order:
                dump.unordered_files.add(file)
        self._leaves += leaves
        self._ordered.append(contents.ordered)
        dump.roots[relative] = root
        # Two files may share a prefix, as model.onnx and model.pt do. The later goes by its path.
        for name, value in contents.metadata.items():
            if dump.metadata.setdefault(keys.join(prefix, name), value) != value:
                dump.metadata[keys.join(relative, name)] = value
        if contents._program:
            dump.programs[relative if prefix in dump.programs else prefix] = contents._program
        for notice in contents._all_notices:
            notice = replace(notice, keys=tuple(keys.join(prefix, key) for key in notice.keys))
            self._files_by_notice.setdefault(notice, []).append(file or dump.name)

    def _restored(
        self, original: Original, prefix: str, leaves: list[tuple[Item, Path]]
    ) -> list[tuple[Item, Path]]:
        """Gives the dump what a fingerprint's source had, and the attributes their owners."""
        dump = self.dump
        dump.file_prints |= _below(prefix, original.file_prints)
        dump.programs |= _below(prefix, original.programs)
        dump.extras |= _below(prefix, original.extras)
        dump.replicas |= _below(prefix, original.replicas)
        owners = {key: keys.join(prefix, owner) for key, owner in original.owners.items()}
        return [(item._replace(owner=owners.get(item.inner)), path) for item, path in leaves]

    def finish(self) -> Dump:
        dump = self.dump
        dump.ordered = self._ordered == [True]
        if len(self._ordered) > 1 and len(self._places_in_ranks) == len(self._leaves):
            # Ranks run in step with each other.
            order = sorted(range(len(self._leaves)), key=self._places_in_ranks.__getitem__)
            self._leaves, dump.ordered = [self._leaves[at] for at in order], True
        for notice, files in self._files_by_notice.items():
            dump.notices.append(replace(notice, files=tuple(files)))
        dump.items = {item.key: item for item, _ in self._leaves}
        if len(dump.items) < len(self._leaves) or not dump.items.keys().isdisjoint(dump.unreadable):
            self._separate_clashes()
        self._leaves = []  # their memory goes to the inventory
        self._list_contents()
        dump.packaging = _packaging_of(dump, self._packagings)
        return dump

    def _list_contents(self) -> None:
        """A file that cannot be read is listed as the key that stands in for it."""
        dump = self.dump
        dump.inventory.add(Kind.KEY, [*dump.items, *dump.unreadable, *dump.foreign])
        dump.inventory.add(Kind.METADATA, dump.metadata)
        dump.inventory.add(Kind.PROGRAM, dump.programs)
        dump.inventory.add(Kind.FILE, dump.file_prints)
        dump.inventory.add(Kind.REPLICAS, dump.replicas)
        results = (key for key, item in dump.items.items() if item.call and item.call.is_result)
        dump.inventory.add(Kind.RESULT, results)

    def _separate_clashes(self) -> None:
        """The first claimant, by file and path, keeps the key; the others get `#2`, `#3`…"""
        dump, leaves = self.dump, self._leaves
        claimants: dict[str, list[int]] = {key: [] for key in dump.unreadable}
        for position, (item, _) in enumerate(leaves):
            claimants.setdefault(item.key, []).append(position)
        items, renamed = [item for item, _ in leaves], []
        for key, positions in claimants.items():
            positions.sort(key=lambda at: (leaves[at][0].file or "", repr(leaves[at][1])))
            number = 1
            for position in positions if key in dump.unreadable else positions[1:]:
                number += 1
                while f"{key}#{number}" in claimants:
                    number += 1
                items[position] = items[position]._replace(key=f"{key}#{number}")
                renamed.append(items[position])
        dump.items = {item.key: item for item in items}
        text = (
            f"{counted(len(renamed), 'repeated key')} got a number, such as {renamed[0].key} from"
            f" {renamed[0].file or 'memory'}"
        )
        dump.notices.append(Notice(Code.NOTE, text, (dump.name,)))


def _below(prefix: str, table: Mapping[str, Value]) -> dict[str, Value]:
    return {keys.join(prefix, key): value for key, value in table.items()}


def _packaging_of(dump: Dump, fingerprints: Mapping[str, tuple[str, Packaging]]) -> Packaging:
    """A fingerprint counts as what it was made from."""
    files = [file for file in dump.files.values() if file.relative not in fingerprints]
    is_a_folder = dump.only_file is None or bool(dump.side_files)  # an archive stands for one
    paths = {file.relative for file in files if is_a_folder}
    # A checkpoint in shards is packaged as one in a single file is.
    formats = {"safetensors" if ".safetensors." in file.relative else file.format for file in files}
    for prefix, packaging in fingerprints.values():
        paths |= {keys.join(prefix, path) for path in packaging.weight_files}
        formats |= packaging.formats
    is_known = all(packaging.is_known for _, packaging in fingerprints.values())
    return Packaging(frozenset(paths), frozenset(formats), is_known)

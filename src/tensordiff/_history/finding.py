"""Sorts the files of a run into families of checkpoints, each in the order of the run."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator, Sequence

from tensordiff._base import keys
from tensordiff._base.errors import TensorDiffError
from tensordiff._conventions import checkpoints, configs
from tensordiff._formats.registry import Registry
from tensordiff._outcome.codes import Code
from tensordiff._outcome.inventory import Inventory, Kind, Things
from tensordiff._outcome.notices import Notice, has_code
from tensordiff._storage.folders import Found
from tensordiff._storage.local import walk

from .families import Family, families_of
from .files import NOT_SELECTED, is_known_to_hold_no_weights
from .names import Meaning, grouped, parsed, training_steps
from .reading import Checkpoint, Reader


def find_families(paths: Sequence[str], reader: Reader) -> list[Family]:
    """`paths` is a run's folder, or its checkpoints in order."""
    if len(paths) > 1:
        return [_as_given(paths, reader)]
    (folder,) = paths
    if not os.path.isdir(folder):
        raise TensorDiffError("history needs two or more checkpoints, or a run's folder")
    files, inventory = walk(folder, reader.inputs), Inventory(folder)
    inventory.add(Kind.FILE, (file.relative for file in files))
    reader.inventories.append(inventory)
    families = list(_Folder(folder, "", files, inventory, reader).families())
    if all(len(family.checkpoints) < 2 for family in families):
        why = f"{folder}: it holds no two checkpoints of one model in a known format"
        is_cut = has_code(Code.NOT_SELECTED, reader.notices)
        raise TensorDiffError(f"{why}, beside those that --exclude leaves out" if is_cut else why)
    return families


def _as_given(paths: Sequence[str], reader: Reader) -> Family:
    """The folders above all of them say nothing of their steps."""
    above = paths[0].rpartition("/")[0]
    while above and not all(path.startswith(f"{above}/") for path in paths):
        above = above.rpartition("/")[0]
    names = [path.removeprefix(above) for path in paths]
    numbered = max(grouped(names), key=len)
    steps = dict(zip(numbered, training_steps(numbered), strict=True))
    if [name for name in names if name in steps] != numbered and None not in steps.values():
        text = (
            "the checkpoints are compared in the order that you gave, which is not the order of"
            " their step numbers"
        )
        reader.notices.append(Notice(Code.NOTE, text))
    return Family([Checkpoint(path, step=steps.get(path.removeprefix(above))) for path in paths])


class _Folder:
    """A run's folder, or a folder in it that holds checkpoints of its own."""

    def __init__(
        self, path: str, in_run: str, files: list[Found], inventory: Inventory, reader: Reader
    ) -> None:
        """`files` go by their paths from this folder. `inventory` is that of the whole run."""
        self._path, self._in_run, self._inventory, self._reader = path, in_run, inventory, reader
        self._registry = Registry()
        self._members: dict[str, list[Found]] = {}  # by the name of each file or folder in it
        for file in sorted(files, key=lambda file: keys.natural(file.relative)):
            self._members.setdefault(file.relative.partition("/")[0], []).append(file)

    def families(self) -> Iterator[Family]:
        names = []
        for name in self._members:
            if self._reader.selection.excludes(name, keys.join(self._in_run, name)):
                self._leave_out(name)
            elif self._holds_checkpoints(name):
                yield from self._entered(name).families()
            else:
                names.append(name)
        separate = self._separate_checkpoints(names)
        together = [name for name in names if name not in separate]
        found = [self._checkpoint(name) for name in separate]
        yield from families_of(found, self._rest(together), self._reader)

    def _inside(self, name: str) -> list[Found]:
        """The files of a member that is a folder, by their paths from it."""
        files = (file for file in self._members[name] if file.relative != name)
        return [file._replace(relative=file.relative.partition("/")[2]) for file in files]

    def _entered(self, name: str) -> _Folder:
        path, in_run = posixpath.join(self._path, name), keys.join(self._in_run, name)
        return _Folder(path, in_run, self._inside(name), self._inventory, self._reader)

    def _holds_checkpoints(self, name: str) -> bool:
        """Whether it is a folder such as `checkpoints/` or `version_0/`, and not a checkpoint."""
        parts = parsed(name)
        if _counts_steps(name) or parts.has_word((*checkpoints.LAST_WORDS, checkpoints.BEST_WORD)):
            return False
        paths = [file.relative for file in self._inside(name) if _may_hold_weights(file)]
        folders = {name, *(part for path in paths for part in path.split("/")[:-1])}
        if paths and checkpoints.CHECKPOINTS_FOLDER in folders:
            return True
        # Within a numbered folder, a bare number may be a layer's or a rank's.
        is_numbered = _counts_steps if parts.progress else _has_a_number
        series = grouped({part for path in paths for part in path.split("/") if is_numbered(part)})
        return any(len(group) > 1 for group in series) and not self._is_one_store(name)

    def _is_one_store(self, name: str) -> bool:
        """Whether it is a folder in a format that has numbered parts, as Zarr does."""
        names = (file.relative for file in self._inside(name) if "/" not in file.relative)
        return any(self._registry.by_marker(each) for each in names)

    def _separate_checkpoints(self, names: Sequence[str]) -> dict[str, None]:
        """Those that are read alone. What a checkpoint's folder holds too is the final model's."""
        numbered = [name for group in grouped(names) if len(group) > 1 for name in group]
        of_a_model = {f.relative.partition("/")[0] for n in numbered for f in self._inside(n)}
        return dict.fromkeys(n for n in names if n not in of_a_model and self._stands_alone(n))

    def _stands_alone(self, name: str) -> bool:
        if inside := self._inside(name):
            return _has_a_number(name) or any(map(_may_hold_weights, inside))
        (file,), parts = self._members[name], parsed(name)
        is_a_part = bool(parts.texts_of(Meaning.PART)) and not parts.progress
        if is_a_part or configs.TRANSFORMERS_WEIGHTS.fullmatch(name):
            return False
        reader, _ = self._registry.by_name(name)
        if reader and not reader.named_by_folder:
            return not name.endswith(".json")  # an index belongs with its shards
        return self._reader.can_read(file)

    def _files_of(self, names: Sequence[str]) -> list[Found]:
        return [file for name in names for file in self._members[name]]

    def _things(self, names: Sequence[str]) -> Things:
        paths = (keys.join(self._in_run, file.relative) for file in self._files_of(names))
        return self._inventory.things(Kind.FILE, paths)

    def _leave_out(self, name: str) -> None:
        things = self._things([name])
        self._reader.notices.append(
            Notice(Code.NOT_SELECTED, NOT_SELECTED, keys=(name,), settles=(things,))
        )

    def _checkpoint(self, name: str) -> Checkpoint:
        path, in_run = posixpath.join(self._path, name), keys.join(self._in_run, name)
        return Checkpoint(path, in_run, self._things([name]))

    def _rest(self, names: Sequence[str]) -> Checkpoint | None:
        """All else, read together: a Trainer's final model, configs, logs and unknown files."""
        if not names:
            return None
        return Checkpoint(self._path, self._in_run, self._things(names), self._files_of(names))


def _may_hold_weights(file: Found) -> bool:
    return not is_known_to_hold_no_weights(file.relative)


def _has_a_number(name: str) -> bool:
    parts = parsed(name)
    return bool(parts.progress or parts.texts_of(Meaning.METRIC))


def _counts_steps(name: str) -> bool:
    """Whether a word of the name says that its number is a training step."""
    parts = parsed(name.partition(".")[0])
    is_labelled = bool(parts.texts_of(Meaning.EPOCH, Meaning.STEP))
    return is_labelled or (bool(parts.progress) and parts.has_word(checkpoints.CHECKPOINT_WORDS))

"""Opens one checkpoint, and sorts all that it holds into tensors, numbers and the rest."""

from __future__ import annotations

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensordiff._base import keys
from tensordiff._base.errors import TensorDiffError
from tensordiff._base.phrases import some
from tensordiff._conventions.checkpoints import TRAINER_STATE
from tensordiff._formats.raw import is_untyped
from tensordiff._loading.builder import DumpBuilder
from tensordiff._loading.documents import document_in
from tensordiff._loading.files import FileReading
from tensordiff._loading.load import STAGES, load_dump
from tensordiff._loading.untyped import RawRules
from tensordiff._model.dump import Dump, Item
from tensordiff._options.options import Options
from tensordiff._outcome.codes import Code
from tensordiff._outcome.inventory import Inventory, Kind, Things
from tensordiff._outcome.notices import Notice
from tensordiff._pairing.members import first_item, members_of
from tensordiff._storage.folders import Found
from tensordiff._storage.inputs import Inputs
from tensordiff._tensor.tensor import Tensor

from . import numbers
from .files import account_for_files
from .names import without_step
from .numbers import NonFinite
from .roles import Role, role_of_file, role_of_tensor
from .selection import Selection

REPLICA_MARK = "@"  # as in `norm.weight@rank1`


@dataclass(frozen=True)
class Checkpoint:
    """Where a checkpoint lies, and what its name and its neighbours say of it."""

    path: str
    in_run: str = ""  # its path from the run's folder
    files: Things | None = None  # those of the run's folder that it stands for
    loose_files: Sequence[Found] = ()  # all that it is, if it shares its folder with others
    step: float | None = None
    # Of a model that was saved alone: the branch under which the run's checkpoints keep it.
    branch: str = ""
    is_last: bool = False  # it is named as the run's end, and not by a step

    @property
    def name(self) -> str:
        return posixpath.basename(self.path.rstrip("/"))


class Held(NamedTuple):
    """A tensor of a checkpoint."""

    tensor: Tensor
    role: Role
    replica_of: str | None = None  # the key of the first rank's copy


@dataclass
class Contents:
    """What is selected in a checkpoint."""

    name: str
    tensors: dict[str, Held] = field(default_factory=dict)
    numbers: dict[str, NonFinite] = field(default_factory=dict)
    own_step: float | None = None
    best: str | None = None  # the name of the checkpoint that its trainer holds to be the best
    has_no_learning_rate: bool = False
    # What `tensors` and `numbers` stand for. Whoever judges those settles these.
    things: list[Things] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)

    @property
    def weights(self) -> set[str]:
        return {key for key, held in self.tensors.items() if held.role.is_weight}


class Reader:
    """Opens checkpoints, and keeps the inventory and the notices of each for the verdict."""

    def __init__(self, options: Options, inputs: Inputs) -> None:
        self.options, self.inputs = options, inputs
        self.selection = Selection(options)
        self.inventories: list[Inventory] = []
        self.notices: list[Notice] = []

    def open(self, checkpoint: Checkpoint) -> Contents:
        """Only headers are read. From here on, all that it holds must be accounted for."""
        dump = self._load(checkpoint)
        contents = self._contents(checkpoint, dump)
        self.inventories.append(dump.inventory)
        self.notices += [*dump.notices, *contents.notices]
        if checkpoint.files:  # the dump's own inventory lists them now
            self.notices.append(Notice(Code.LAYOUT, settles=(checkpoint.files,)))
        return contents

    def preview(self, checkpoint: Checkpoint) -> Contents:
        """The same contents, with no effect on the verdict."""
        return self._contents(checkpoint, self._load(checkpoint))

    def can_read(self, file: Found) -> bool:
        """Whether a file's content, or --raw, gives it a format."""
        return not self._gather("", [file]).is_empty

    def _gather(self, folder: str, files: Sequence[Found]) -> Dump:
        builder = DumpBuilder(Dump(folder))
        FileReading(builder, RawRules(self.options.raw), self.options.exclude).add(list(files))
        return builder.finish()

    def _load(self, checkpoint: Checkpoint) -> Dump:
        if not checkpoint.loose_files:
            return load_dump(checkpoint.path, self.options, self.inputs, reads_logs=False)
        dump = self._gather(checkpoint.path, checkpoint.loose_files)
        for stage in STAGES:
            dump, notices = stage(dump, self.options)
            dump.notices += notices
        return dump

    def _contents(self, checkpoint: Checkpoint, dump: Dump) -> Contents:
        self.selection.look_at(dump)
        return _Sorting(checkpoint, dump, self.selection).sorted()


class _Sorting:
    """Fills the contents of one checkpoint from its dump."""

    def __init__(self, checkpoint: Checkpoint, dump: Dump, selection: Selection) -> None:
        self._checkpoint, self._dump, self._selection = checkpoint, dump, selection
        self._contents = Contents(dump.name)
        self._role_of_file = role_of_file(checkpoint.name) if dump.only_file else None
        self._stepless = _stepless_names(dump)

    def sorted(self) -> Contents:
        contents, dump = self._contents, self._dump
        self._add_entries()
        for key, loss in numbers.losses_in_metadata(dump).items():
            self._add_number(key, loss)
        trainer_state = self._trainer_state()
        for name, losses in numbers.logged_losses(trainer_state).items():
            self._add_number(f"{TRAINER_STATE}/{name}", losses)
        contents.own_step = numbers.own_step(dump, trainer_state)
        contents.best = numbers.best_checkpoint(trainer_state)
        contents.has_no_learning_rate = numbers.has_no_learning_rate(dump)
        contents.notices += account_for_files(dump, self._is_excluded)
        return contents

    def _is_excluded(self, path: str) -> bool:
        """A file goes by its path from the checkpoint, or from the run's folder."""
        return self._selection.excludes(path, keys.join(self._checkpoint.in_run, path))

    def _key_of(self, item: Item) -> str:
        """Its key in the run, which is the same in every checkpoint."""
        first, slash, rest = item.key.partition("/")
        return keys.join(self._checkpoint.branch, self._stepless.get(first, first) + slash + rest)

    def _add_entries(self) -> None:
        by_reason: dict[str | None, list[Item]] = {None: []}
        for member in members_of(self._dump).values():
            item = first_item(member)
            named = item._replace(key=self._key_of(item)) if member is item else member
            by_reason.setdefault(self._selection.why_not(named), []).append(item)
        for why_not, items in by_reason.items():
            if why_not:
                names, things = tuple(map(self._key_of, items)), self._things(items)
                notice = Notice(Code.NOT_SELECTED, why_not, keys=names, settles=things)
                self._contents.notices.append(notice)
        for item in by_reason[None]:
            self._add(item)
        self._contents.things += self._things(by_reason[None])
        self._doubt_untyped(by_reason[None])

    def _doubt_untyped(self, items: Sequence[Item]) -> None:
        tensors = (
            item for item in items if isinstance(item.leaf, Tensor) and is_untyped(item.leaf)
        )
        if names := tuple(map(self._key_of, tensors)):
            text = (
                f"no dtype is stored for {some(names)}, as when NumPy saves bfloat16; give one with"
                " --raw '*=bfloat16', or leave them out with --exclude"
            )
            label = "arrays without a dtype were not read"
            self._contents.notices.append(Notice(Code.PARTLY_READ, text, keys=names, label=label))

    def _things(self, items: Sequence[Item]) -> tuple[Things, ...]:
        replicated = (item.key for item in items if item.key in self._dump.replicas)
        return (
            *self._dump.things_in(items),
            self._dump.inventory.things(Kind.REPLICAS, replicated),
        )

    def _add(self, item: Item) -> None:
        """The item, and its copy on each other rank."""
        if item.error:
            raise TensorDiffError(item.error)
        first = self._key_of(item)
        _, *others = self._dump.replicas.get(item.key, {"": item.leaf}).items()
        copies = {first: item.leaf} | {
            f"{first}{REPLICA_MARK}{rank}": leaf for rank, leaf in others
        }
        for key, leaf in copies.items():
            if not isinstance(leaf, Tensor):
                self._contents.numbers[key] = numbers.nonfinite_in(leaf)
            elif leaf.element_type.numeric and leaf.size:  # the others hold no number
                role = role_of_tensor(item, leaf, self._role_of_file)
                self._contents.tensors[key] = Held(leaf, role, None if key == first else first)

    def _add_number(self, key: str, value: Any) -> None:
        """One that is no entry of the dump."""
        if why_not := self._selection.why_not(Item(key, value, None)):
            self._contents.notices.append(Notice(Code.NOT_SELECTED, why_not, keys=(key,)))
        else:
            self._contents.numbers[key] = numbers.nonfinite_in(value)

    def _trainer_state(self) -> dict[str, Any]:
        if TRAINER_STATE not in self._dump.side_files or self._is_excluded(TRAINER_STATE):
            return {}
        document = document_in(TRAINER_STATE, self._dump.side_files[TRAINER_STATE])
        if isinstance(document, dict):
            return document
        text = f"it cannot be read, so its losses are unknown; fix it, or --exclude {TRAINER_STATE}"
        file = posixpath.join(self._dump.name, TRAINER_STATE)
        label = "the losses were not read"
        self._contents.notices.append(Notice(Code.SIDE_FILE_UNREAD, text, (file,), label=label))
        return {}


def _stepless_names(dump: Dump) -> dict[str, str]:
    """`global_step*` for `global_step500`, of each file or folder that puts a step into keys."""
    tops = {file.relative.partition("/")[0] for file in dump.files.values()}
    names = () if dump.only_file else {top.partition(".")[0] for top in tops}
    by_pattern: dict[str, list[str]] = {}
    for name in names:
        by_pattern.setdefault(without_step(name), []).append(name)
    return {alike[0]: pattern for pattern, alike in by_pattern.items() if len(alike) == 1}

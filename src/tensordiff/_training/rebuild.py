"""Takes a dump's per-rank files out, and puts whole tensors in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tensordiff._base.errors import FormatError
from tensordiff._conventions.training import SHARED_COUNTER
from tensordiff._model.dump import Dump, Fault, Item, Leaf
from tensordiff._outcome.codes import Code
from tensordiff._outcome.inventory import Kind
from tensordiff._outcome.notices import Notice
from tensordiff._tensor.tensor import Tensor

Fields = dict[str, Any]  # a file's leaves, by their keys within it


class Rebuild:
    def __init__(self, dump: Dump) -> None:
        self.dump = dump
        self.notices: list[Notice] = []
        self._items: dict[str, list[Item]] = {}
        for item in dump.items.values():
            if item.file in dump.files:
                self._items.setdefault(dump.files[item.file].relative, []).append(item)
        # Of each file that is still there, by its path from the dump's folder.
        self.files: dict[str, Fields] = {
            relative: {item.inner: item.leaf for item in items}
            for relative, items in self._items.items()
        }

    def name_of(self, relative: str) -> str:
        return self._items[relative][0].file or relative

    def prefix_of(self, relative: str) -> str:
        item = self._items[relative][0]
        return item.key.removesuffix(item.inner).removesuffix("/")

    def take(self, relative: str) -> Fields:
        for item in self._items[relative]:
            if isinstance(item.leaf, Fault):
                raise FormatError(str(item.error))
            del self.dump.items[item.key]
        name = self.name_of(relative)
        self.dump.notices = [
            n for n in self.dump.notices if not (n.code is Code.ONE_SHARD and name in n.files)
        ]
        self.notices.append(Notice(Code.LAYOUT, settles=self.dump.things_in(self._items[relative])))
        self.dump.ordered = False
        return self.files.pop(relative)

    def put(self, key: str, leaf: Leaf, relative: str, extra: str | None = None) -> None:
        """`extra` names what it is, if an export of the model would not hold it."""
        if key in self.dump.items:
            raise FormatError(
                f"{key} is in {self.dump.items[key].file} too; give only the ranks' folder"
            )
        self.dump.items[key] = Item(key, leaf, self.name_of(relative), key)
        self.dump.inventory.add(Kind.KEY, [key])
        if extra:
            self.dump.extras[key] = extra

    def put_replicas(
        self, key: str, copies: Mapping[int, Leaf], relative: str, extra: str | None = None
    ) -> None:
        """The first stands for all. A comparison checks the others."""
        first, *others = copies.values()
        if SHARED_COUNTER.search(key) and not (isinstance(first, Tensor) and first.size > 1):
            counts = {rank: _as_number(leaf) for rank, leaf in copies.items()}
            if len(set(map(repr, counts.values()))) > 1:
                each = ", ".join(
                    f"{count} on rank {rank}" for rank, count in list(counts.items())[:4]
                )
                raise FormatError(f"the ranks are from different steps: {key} is {each}")
        elif others:
            self.dump.replicas[key] = {f"rank{rank}": leaf for rank, leaf in copies.items()}
            self.dump.inventory.add(Kind.REPLICAS, [key])
        self.put(key, first, relative, extra)


def _as_number(leaf: Leaf) -> Any:
    return leaf.values(0, 1)[0].item() if isinstance(leaf, Tensor) and leaf.size == 1 else leaf


def below(fields: Fields, branch: str) -> Fields:
    start = f"{branch}/"
    return {key.removeprefix(start): leaf for key, leaf in fields.items() if key.startswith(start)}


def check_ranks(found: Sequence[int], world: int, what: str) -> None:
    if (absent := next((rank for rank in range(world) if rank not in found), None)) is not None:
        raise FormatError(f"rank {absent} of {world} is missing from {what}")
    if len(found) != world:
        raise FormatError(f"{what} has files of {len(found)} ranks, but was saved by {world}")

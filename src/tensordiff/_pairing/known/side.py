"""One side, while a framework's table rewrites its members."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from tensordiff._model.dump import Dump, Item, Transform, UnreadableFile
from tensordiff._options.options import Options
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._pairing.members import Member, Members, Pieces, items_of
from tensordiff._tensor.tensor import Tensor


@dataclass
class Side:
    name: str  # `expected` or `actual`
    members: Members
    dump: Dump
    options: Options

    def tensors(self) -> dict[str, Tensor]:
        """Those that are in one piece."""
        return {
            key: member.leaf
            for key, member in self.members.items()
            if isinstance(member, Item) and isinstance(member.leaf, Tensor)
        }

    def item(self, key: str) -> Item:
        item = self.members[key]
        assert isinstance(item, Item)
        return item

    def prefixes(self, mark: re.Pattern[str]) -> list[str]:
        """The first group of each key that matches, once."""
        return list(dict.fromkeys(m[1] for key in self.members if (m := mark.fullmatch(key))))

    def rewrite(self, changes: Mapping[str, Members]) -> int:
        """Puts the given members in the place of each key, and says how many there are.

        A key stays as it is if one of its new names is taken, so that no member is ever lost.
        """
        changes = dict(changes)
        while clashing := self._clashing(changes):
            for key in clashing:
                del changes[key]
        self.members = {
            name: new
            for key, member in self.members.items()
            for name, new in changes.get(key, {key: member}).items()
        }
        return sum(map(len, changes.values()))

    def _clashing(self, changes: Mapping[str, Members]) -> list[str]:
        taken, clashing = self.members.keys() - changes.keys(), []
        for key, new in changes.items():
            if taken.isdisjoint(new):
                taken.update(new)
            else:
                clashing.append(key)
        return clashing

    def leave_out(self, keys: Iterable[str], why: str, other: Side) -> Iterator[Notice]:
        """Takes out what the other side's format has no place for. What is unreadable stays."""
        lone = [key for key in keys if key not in other.members and _is_readable(self.members[key])]
        if items := [item for key in lone for item in items_of(self.members.pop(key))]:
            notice = self.dump.left_out(Code.NOT_IN_THIS_FORMAT, why, items)
            yield replace(notice, count=len(lone))

    def matching(self, pattern: re.Pattern[str]) -> list[str]:
        return [key for key in self.members if pattern.fullmatch(key)]


def _is_readable(member: Member) -> bool:
    return not (isinstance(member, UnreadableFile) or any(item.error for item in items_of(member)))


def laid_out(item: Item, how: str, tensor: Tensor | None = None) -> Item:
    """With the mark that its layout is known, so that no other order of its axes is tried."""
    return item.after(Transform("known layout", how), item.leaf if tensor is None else tensor)


def marked(member: Member, how: str) -> Member:
    """The same for a member that needs no move."""
    if isinstance(member, Pieces):
        return replace(member, items=tuple(laid_out(item, how) for item in member.items))
    return laid_out(member, how) if isinstance(member, Item) else member


def told(text: str) -> Notice:
    return Notice(Code.KNOWN_LAYOUT, text)

"""What one side holds under a key, before its shards and parts are joined."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import field

from tensordiff._base.records import NamedTuple, record
from tensordiff._model.dump import Dump, Item, Leaf, UnreadableFile, origins_of
from tensordiff._model.results import Finding


@record
class Pieces:
    """One key's item on each of several ranks."""

    key: str
    ranks: tuple[str, ...]
    items: tuple[Item, ...]
    # The axis on which they join, and how many neighbouring ranks hold the same piece.
    repeats: tuple[int, int] | None = None


@record
class Fused:
    """Members to concatenate, once any shards of them are joined."""

    key: str
    parts: tuple[Member, ...]
    axis: int
    place: str  # of the rule that asked for it
    is_stacked: bool = False  # they are joined along a new axis


Member = Item | Pieces | Fused | UnreadableFile
Members = dict[str, Member]  # by current name; each keeps its original key


def items_of(member: Member) -> list[Item]:
    if isinstance(member, Item):
        return [member]
    if isinstance(member, Pieces):
        return list(member.items)
    if isinstance(member, Fused):
        return [item for part in member.parts for item in items_of(part)]
    return [member.item]


def first_item(member: Member) -> Item:
    """It stands for the others where only the file, the owner or the kind of leaf matters."""
    return member if isinstance(member, Item) else items_of(member)[0]


def with_leaf(member: Member, leaf: Leaf) -> Item:
    """One item that stands for all of the member's."""
    made_from = origins_of(items_of(member))
    return first_item(member)._replace(
        key=member.key, leaf=leaf, transforms=(), made_from=made_from
    )


def members_of(dump: Dump) -> Members:
    return {**dump.items, **dump.unreadable}


class Inferred(NamedTuple):
    """What --auto-pair found out, for --write-config to save."""

    names: Mapping[str, str]  # the new name of each key of actual that got one
    axes: Mapping[str, tuple[int, ...]]  # by the new name
    unpaired: Sequence[str] = ()  # the other keys of actual that expected lacks


@record
class Sides:
    """Both dumps' members under the names that they have so far."""

    expected: Members
    actual: Members
    notes: Mapping[str, Finding] = field(default_factory=dict)  # what a key's entry should say
    may_lack_rank_0: bool = False
    inferred: Inferred | None = None
    has_fixed_names: bool = False  # a format says what pairs with what, so nothing is inferred


class Match(NamedTuple):
    """A name, and what each side holds under it."""

    key: str
    expected: Member | None
    actual: Member | None

    @property
    def members(self) -> list[Member]:
        return [member for member in (self.expected, self.actual) if member is not None]

    @property
    def names(self) -> set[str]:
        return {self.key, *(member.key for member in self.members)}

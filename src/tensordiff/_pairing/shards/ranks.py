"""Finds the ranks in a dump's paths, and gathers each key's pieces."""

from __future__ import annotations

import itertools
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tensordiff._base import keys
from tensordiff._base.errors import TensorDiffError
from tensordiff._base.phrases import some
from tensordiff._conventions.files import MANIFEST
from tensordiff._model.calls import split_key
from tensordiff._model.dump import Dump, Item, Transform, UnreadableFile
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice, Staged
from tensordiff._pairing.members import Member, Members, Pieces, Sides, first_item
from tensordiff._pairing.request import Request


def gather_shards(sides: Sides, request: Request) -> Staged[Sides]:
    globs = request.options.shards
    expected = _gather(request.expected, sides.expected, globs)
    actual = _gather(request.actual, sides.actual, globs)
    for glob in globs:
        if glob not in expected.globs | actual.globs:
            raise TensorDiffError(f"--shards {glob} matches no folder or file name")
    sides = replace(
        sides,
        expected=expected.members,
        actual=actual.members,
        may_lack_rank_0=expected.from_one != actual.from_one,
    )
    doubts = [
        *_keys_on_some_ranks(request.expected.name, expected, actual),
        *_keys_on_some_ranks(request.actual.name, actual, expected),
    ]
    return Staged(sides, doubts)


def _keys_on_some_ranks(name: str, own: _Gathered, other: _Gathered) -> Iterator[Notice]:
    """It may be by design, as with a bias that one rank adds. Then the other side has it alike."""
    partial = [
        key for key, ranks in own.on_some_ranks.items() if other.on_some_ranks.get(key) != ranks
    ]
    if partial:
        text = f"some ranks lack keys that the other ranks have: {some(partial)}"
        text += "; if that is by design, give those keys a rule with allow_missing = true"
        yield Notice(Code.RANK_LACKS_KEYS, text, (name,), tuple(partial), label="a rank lacks keys")


def path_length(item: Item) -> int:
    """How many leading parts of the key come from the file's path, or are a recording's rank.

    In memory, any may.
    """
    inside = item.inner.count("/") + 1 if item.inner and item.file else 0
    is_recorded = inside and (item.file or "").endswith(MANIFEST) and split_key(item.inner).scope
    return item.key.count("/") + 1 - inside + bool(is_recorded)


def _rank_parts(item: Item, parts: list[str], globs: Sequence[str]) -> dict[int, str]:
    """The glob that each rank part matches, by the part's place. A file may keep its suffix."""
    filename, found = posixpath.basename(item.file or ""), {}
    for place, part in enumerate(parts[: path_length(item)]):
        names = (part, filename) if filename.startswith(f"{part}.") else (part,)
        for glob in globs:
            if any(keys.matches(glob, name) for name in names):
                found[place] = glob
    if len(found) > 1:
        found.pop(len(parts) - 1, None)  # something must be left to name the tensor
    return found


class _Gathered(NamedTuple):
    members: Members
    globs: set[str]  # those that matched
    from_one: bool  # the numbering starts at 1, so rank 0 may be lost
    on_some_ranks: dict[str, set[str]]  # the keys that a rank lacks, with the ranks that have them


def _ranks_without_keys(dump: Dump, globs: Sequence[str]) -> Iterator[str]:
    for name in dump.files.keys() - {item.file for item in dump.items.values()}:
        parts = [*posixpath.splitext(dump.files[name].relative)[0].split("/"), keys.BARE_KEY]
        found = _rank_parts(Item("/".join(parts), None, name, keys.BARE_KEY), parts, globs)
        yield "/".join(parts[place] for place in found)


def _gather(dump: Dump, members: Members, globs: Sequence[str]) -> _Gathered:
    groups: dict[str, list[tuple[str, Item]]] = {}
    unreadable: Members = {}
    shown: dict[str, str] = {}
    labels, used = set(_ranks_without_keys(dump, globs)), set[str]()
    for member in members.values():
        path = member.covers if isinstance(member, UnreadableFile) else member.key
        item, parts = first_item(member), path.split("/")
        found = _rank_parts(item, parts, globs)
        label = "/".join(parts[place] for place in found)
        key = "/".join(part for place, part in enumerate(parts) if place not in found)
        labels.add(label)
        used.update(found.values())
        if isinstance(member, UnreadableFile):
            unreadable[member.key] = replace(member, covers=key)
            continue
        key = key or keys.BARE_KEY
        groups.setdefault(key, []).append((label, item))
        shown[key] = "/".join(found.get(place, part) for place, part in enumerate(parts))
    ranks = sorted(labels - {""}, key=keys.natural)
    axes, from_one = check_numbering(dump.name, ranks)
    gathered = {key: _gathered(shown[key], group) for key, group in groups.items()}
    holders = {key: {label for label, _ in group} for key, group in groups.items() if group[0][0]}
    partial = {key: holders[key] for key in _lacked_by_a_peer(holders, ranks, axes)}
    return _Gathered(gathered | unreadable, used, from_one, partial)


def _lacked_by_a_peer(holders: dict[str, set[str]], ranks: list[str], axes: int) -> list[str]:
    """The keys that a rank lacks although ranks like it have them."""
    numbers = zip(*(keys.DIGITS.findall(rank) for rank in ranks), strict=False)
    counts_two_ways = sum(len(set(each)) > 1 for each in numbers) > 1  # as mp_rank_01_002 does
    if (
        axes == 1 and not counts_two_ways
    ):  # pipeline stages share no key; ranks that share some should share all
        is_shared = any(len(held) > 1 for held in holders.values())
        return [key for key, held in holders.items() if is_shared and len(held) < len(ranks)]
    by_rank: dict[str, set[str]] = {}
    for key, held in holders.items():
        for rank in held:
            by_rank.setdefault(rank, set()).add(key)
    lacked: set[str] = set()
    for first, second in itertools.combinations(set(map(frozenset, by_rank.values())), 2):
        # Peers share most of their keys. Two stages share at most a tied embedding.
        if 2 * len(first & second) > min(len(first), len(second)):
            lacked |= first ^ second
    return [key for key in holders if key in lacked]


def _gathered(shown: str, members: list[tuple[str, Item]]) -> Member:
    if len(members) == 1:
        label, item = members[0]
        return item.after(Transform("ranks", f"only on rank {label}"), item.leaf) if label else item
    members.sort(key=lambda member: keys.natural(member[0]))
    if not members[0][0] or len(dict(members)) < len(members):
        raise TensorDiffError(
            f"--shards: {members[0][1].key} and {members[1][1].key} become one key,"
            " but are not on different ranks"
        )
    ranks, items = zip(*members, strict=True)
    return Pieces(shown, ranks, items)


def check_numbering(name: str, ranks: list[str]) -> tuple[int, bool]:
    """Refuse a gap. Returns how many numbers in a rank's name vary, and if one starts at 1."""
    families: dict[str, list[tuple[int, ...]]] = {}
    for rank in ranks:
        numbers = tuple(map(int, keys.DIGITS.findall(rank)))
        families.setdefault(keys.DIGITS.sub("\0", rank), []).append(numbers)
    axes, from_one = 0, False
    for template, present in families.items():
        columns = [sorted(set(column)) for column in zip(*present, strict=True)]
        varying = [column for column in columns if len(column) > 1]
        wanted = [range(min(c[0], 1), c[-1] + 1) if len(c) > 1 else c for c in columns]
        counts_itself = "\0-of-\0" in template
        if counts_itself:
            place = template.partition("\0-of-\0")[0].count("\0")
            first = min(columns[place][0], 1)
            wanted[place] = range(first, first + columns[place + 1][-1])
        # Among more candidates than there are ranks, one is absent if any is.
        known = set(present)
        candidates = itertools.product(*(column[: len(known) + 1] for column in wanted))
        for numbers in candidates:
            if numbers not in known:
                absent = template.replace("{", "{{").replace("}", "}}").replace("\0", "{}")
                raise TensorDiffError(
                    f"{name}: a gap in the ranks: {absent.format(*numbers)} is missing"
                    f" among {some(ranks, 4)}"
                )
        axes = max(axes, len(varying))
        from_one |= not counts_itself and any(column[0] == 1 for column in varying)
    return axes, from_one

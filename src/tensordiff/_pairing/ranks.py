"""Finds the ranks in a dump's paths, and gathers each key's pieces."""

from __future__ import annotations

import itertools
import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from .._core import keys
from .._core.dump import Dump, Fault, Item
from .._core.errors import TensorDiffError
from .._core.phrases import some
from .._core.results import Suggestion
from .pair import Items
from .rename import is_unreadable_file


class Pieces(NamedTuple):
    """One key's item on each of several ranks."""

    ranks: tuple[str, ...]
    items: tuple[Item, ...]


def _path_length(item: Item) -> int:
    """How many leading parts of the key come from the file's path. In memory, any may."""
    inside = item.inner.count("/") + 1 if item.inner and item.file else 0
    return item.key.count("/") + 1 - inside


def _rank_parts(item: Item, parts: list[str], globs: Sequence[str]) -> dict[int, str]:
    """The glob that each rank part matches, by the part's place. A file may keep its suffix."""
    filename, found = posixpath.basename(item.file or ""), {}
    for place, part in enumerate(parts[: _path_length(item)]):
        names = (part, filename) if filename.startswith(f"{part}.") else (part,)
        for glob in globs:
            if any(keys.matches(glob, name) for name in names):
                found[place] = glob
    if len(found) > 1:
        found.pop(len(parts) - 1, None)  # something must be left to name the tensor
    return found


class Gathered(NamedTuple):
    items: Items
    globs: set[str]  # those that matched
    from_one: bool  # the numbering starts at 1, so rank 0 may be lost


def gather(dump: Dump, globs: Sequence[str], warnings: list[str]) -> Gathered:
    if not globs:
        return Gathered(dump.items, set(), False)
    groups: dict[str, list[tuple[str, Item]]] = {}
    shown: dict[str, str] = {}
    labels, used = set(), set[str]()
    for item in dump.items.values():
        parts = item.key.split("/")
        if is_unreadable_file(item):
            parts = item.leaf.covers.split("/")
        found = _rank_parts(item, parts, globs)
        label = "/".join(parts[place] for place in found)
        key = "/".join(part for place, part in enumerate(parts) if place not in found)
        if is_unreadable_file(item):
            item, key = item._replace(leaf=Fault(item.leaf.cause, key)), item.key
        key = key or keys.BARE_KEY
        groups.setdefault(key, []).append((label, item))
        shown[key] = "/".join(found.get(place, part) for place, part in enumerate(parts))
        labels.add(label)
        used.update(found.values())
    ranks = sorted(labels - {""}, key=keys.natural)
    axes, from_one = _check_numbering(dump.name, ranks)
    items = {key: _gathered(shown[key], members) for key, members in groups.items()}
    counts = {key: len(members) for key, members in groups.items() if members[0][0]}
    partial = [key for key, count in counts.items() if count < len(ranks)]
    # Pipeline stages share no key; ranks that share some should share all.
    if partial and axes == 1 and max(counts.values()) > 1:
        warnings.append(f"{dump.name}: on some ranks but not on all: {some(partial)}")
    if from_one:
        warnings.append(f"{dump.name}: the ranks start at {ranks[0]}; there is no rank 0")
    return Gathered(items, used, from_one)


def _gathered(shown: str, members: list[tuple[str, Item]]) -> Item:
    if len(members) == 1:
        label, item = members[0]
        return item._replace(transforms=(f"only on rank {label}",)) if label else item
    members.sort(key=lambda member: keys.natural(member[0]))
    if not members[0][0] or len(dict(members)) < len(members):
        raise TensorDiffError(
            f"--shards: {members[0][1].key} and {members[1][1].key} become one key,"
            " but are not on different ranks"
        )
    ranks, items = zip(*members, strict=True)
    return items[0]._replace(key=shown, leaf=Pieces(ranks, items))


def _check_numbering(name: str, ranks: list[str]) -> tuple[int, bool]:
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


_RANK_WORD = re.compile(r"rank|shard|(\b|_)(tp|mp|pp)(\b|_|\d)|consolidated")


def suggest_shards(own: Items, other: Items) -> Suggestion | None:
    """When one side's leftover keys differ from each other only in a numbered part of the path."""
    votes: Counter[str] = Counter()
    leftovers = (item for key, item in own.items() if key not in other and item.file)
    for item in itertools.islice(leftovers, 20_000):
        parts = item.key.split("/")
        for place, part in enumerate(parts[: _path_length(item)]):
            rest = "/".join(parts[:place] + parts[place + 1 :])
            if keys.DIGITS.search(part) and (rest in other or _RANK_WORD.search(part)):
                glob = "?" * len(part) if part.isdigit() else keys.DIGITS.sub("*", part)
                votes[glob] += 1
    for glob, _ in votes.most_common(1):
        names = {
            part for item in own.values() for part in item.key.split("/")[: _path_length(item)]
        }
        ranks = sorted((name for name in names if keys.matches(glob, name)), key=keys.natural)
        if len(ranks) > 1:
            text = f"{some(ranks)} look like ranks; to join their pieces"
            return Suggestion(text, ("--shards", glob))
    return None

"""Makes whole tensors of a pair's shards and parts, so that the two sides' shapes meet."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensordiff._base.records import NamedTuple
from tensordiff._model.dump import Fault, Item, Transform, origins_of
from tensordiff._model.pair import Pair, RankMap
from tensordiff._model.results import Finding
from tensordiff._options.options import SIDES
from tensordiff._pairing.members import (
    Fused,
    Match,
    Member,
    Pieces,
    first_item,
    items_of,
    with_leaf,
)
from tensordiff._pairing.rules.layout import Layout, transformed
from tensordiff._tensor import dtypes, views
from tensordiff._tensor.dtypes import Array, DType
from tensordiff._tensor.tensor import ArrayTensor, Tensor

SHARD_FIELDS = ("shard_axis", "shard_sum", "shard_blocks")


class Join(NamedTuple):
    """How pieces become one: by taking one rank's, joining on an axis, or summing."""

    rank: int | None = None
    axis: int | None = None
    blocks: tuple[int, ...] = (1,)


class Reading(NamedTuple):
    """One way to take a side: a single joined item, or each rank's item with the rank's name."""

    copies: list[tuple[str, Item]]
    join: Join | None = None
    kept: float = 1.0  # the share of the elements that the transforms left

    @property
    def shapes(self) -> list[Any]:
        return [getattr(item.leaf, "shape", None) for _, item in self.copies]


def _ranks(member: Member) -> tuple[str, ...]:
    if isinstance(member, Fused):
        return max(map(_ranks, member.parts), key=len)
    return member.ranks if isinstance(member, Pieces) else ()


def _assembled(member: Member, join: Join, as_rank_numbers: bool = False) -> Item:
    if isinstance(member, Fused):
        parts = [_assembled(part, join, as_rank_numbers) for part in member.parts]
        how = f"{len(parts)} stacked" if member.is_stacked else "concatenated"
        transform = Transform("concat", f"{how} on axis {member.axis}")
        combine = partial(views.stack if member.is_stacked else views.concatenate, axis=member.axis)
        return _combined(member, parts, combine, transform, member.place)
    if not isinstance(member, Pieces):
        return first_item(member)
    if join.rank is not None:
        if join.rank < len(member.items):
            return member.items[join.rank]
        return with_leaf(member, Fault("its parts are not on the same ranks"))
    how = "summed" if join.axis is None else f"joined on axis {join.axis}"
    blocks = f" in {len(join.blocks)} blocks" if len(join.blocks) > 1 else ""
    transform = Transform("ranks", f"{len(member.items)} ranks {how}{blocks}")

    def join_pieces(tensors: list[Tensor]) -> Tensor:
        if as_rank_numbers:
            tensors = [filled(tensor, number) for number, tensor in enumerate(tensors)]
        return joined(tensors, join)

    return _combined(member, member.items, join_pieces, transform, "its shards")


def _combined(
    member: Member,
    parts: Sequence[Item],
    combine: Callable[[list[Tensor]], Tensor],
    transform: Transform,
    place: str,
) -> Item:
    tensors = []
    for part in parts:
        if isinstance(part.leaf, Fault):
            return with_leaf(member, part.leaf)
        if not isinstance(part.leaf, Tensor):
            return with_leaf(member, Fault(f"{place}: not all are tensors"))
        tensors.append(part.leaf)
    try:
        whole = combine(tensors)
    except ValueError as error:
        return with_leaf(member, Fault(f"{place}: {error}"))
    return parts[0]._replace(key=member.key, made_from=origins_of(parts)).after(transform, whole)


def filled(like: Tensor, number: int) -> Tensor:
    constant = ArrayTensor(np.array([number], np.int32))
    return views.View(constant, like.shape, (0,) * len(like.shape), 0)


def joined(pieces: list[Tensor], join: Join) -> Tensor:
    if join.axis is None:
        if (
            len({(piece.shape, piece.dtype) for piece in pieces}) > 1
            or not pieces[0].element_type.numeric
        ):
            raise ValueError("only numbers of one shape and dtype can be summed")
        return views.Mapped(partial(_sum, pieces[0].element_type), *pieces)
    whole = views.concatenate(pieces, join.axis)
    if len(join.blocks) == 1:
        return whole
    axis, total, cuts = join.axis % len(whole.shape), sum(join.blocks), []
    for first, last in itertools.pairwise([0, *itertools.accumulate(join.blocks)]):
        for piece in pieces:
            unit, spare = divmod(piece.shape[axis], total)
            if spare:
                raise ValueError(f"{piece.shape[axis]} does not divide as {list(join.blocks)}")
            cuts.append(views.narrow(piece, axis, first * unit, last * unit))
    return views.concatenate(cuts, axis)


def _sum(element: DType, *stored: Array) -> Array:
    wide = {"float": np.float64, "complex": np.complex128}.get(element.kind, element.storage)
    with np.errstate(all="ignore"):
        total: Any = np.sum([element.decode(part) for part in stored], axis=0, dtype=wide)
    if element.kind == "float":
        return dtypes.encoded(total, element)
    return np.asarray(total, element.storage)


def _readings(member: Member, layout: Layout, sharding: Mapping[str, Any]) -> Iterator[Reading]:
    """The ways to take a side, the plainest first."""

    def whole(join: Join) -> Reading:
        before = _assembled(member, join)
        item = transformed(before, layout)
        return Reading([("", item)], join, _size(item) / _size(before) if _size(before) else 1.0)

    ranks, leaf = _ranks(member), first_item(member).leaf
    blocks = sharding.get("shard_blocks", 1)
    blocks = (1,) * blocks if isinstance(blocks, int) else tuple(blocks)
    if not ranks or (isinstance(leaf, Tensor) and sharding.get("shard_sum")):
        yield whole(Join())
    elif isinstance(leaf, Tensor) and "shard_axis" in sharding:
        yield whole(Join(axis=sharding["shard_axis"], blocks=blocks))
    elif isinstance(member, Pieces) and member.repeats:
        axis, count = member.repeats
        peers = [
            Pieces(member.key, ranks[first::count], member.items[first::count])
            for first in range(count)
        ]
        items = (transformed(_assembled(each, Join(axis=axis)), layout) for each in peers)
        yield Reading([("+".join(p.ranks), item) for p, item in zip(peers, items, strict=True)])
    else:
        each = [whole(Join(rank=number)) for number in range(len(ranks))]
        copies = [(rank, reading.copies[0][1]) for rank, reading in zip(ranks, each, strict=True)]
        yield Reading(copies, kept=min(reading.kept for reading in each))
        joins = (
            whole(Join(axis=axis, blocks=blocks)) for axis in range(len(getattr(leaf, "shape", ())))
        )
        yield from (reading for reading in joins if reading.shapes != [None])


def _size(item: Item) -> int:
    return item.leaf.size if isinstance(item.leaf, Tensor) else 0


def _fit(expected: Reading, actual: Reading) -> bool:
    return expected.shapes == actual.shapes or len({*expected.shapes, *actual.shapes}) == 1


def _near_fit(expected: Reading, actual: Reading) -> bool:
    """Whole tensors that differ only on the axis of the join, as when a rank is lost or padded."""
    (first,), (second,) = expected.shapes[:1], actual.shapes[:1]
    if not (expected.join and actual.join and first and second and len(first) == len(second)):
        return False
    differing = {axis for axis in range(len(first)) if first[axis] != second[axis]}
    return differing == {expected.join.axis, actual.join.axis} - {None}


class Assembled(NamedTuple):
    pair: Pair
    fits: bool = True  # its shards, if any, fit the other side
    copies: tuple[int, int] = (1, 1)  # how many replicas each side has
    axis: int | None = None  # on which one side's shards were joined, if the shapes chose it


def assemble(
    match: Match, pair: Pair, layouts: list[Layout], sharding: Mapping[str, Any]
) -> Assembled:
    """The pair with the match's members made whole."""
    sides = [
        list(_readings(member, layout, sharding)) if member else []
        for member, layout in zip((match.expected, match.actual), layouts, strict=True)
    ]
    if not all(sides):
        expected, actual = (_for_all_copies(side[0]) if side else None for side in sides)
        return Assembled(pair._replace(expected=expected, actual=actual))
    choices = list(itertools.product(*sides))
    fitting = [choice for choice in choices if _fit(*choice)]
    chosen = (fitting or [choice for choice in choices if _near_fit(*choice)] or choices)[0]
    by_rank = tuple(_by_rank(pair, *chosen))
    in_expected, in_actual = (
        sum(map(_size, items_of(member))) * reading.kept
        for member, reading in zip(match.members, chosen, strict=True)
    )
    whole = by_rank[0][1]._replace(stands_for=(in_expected, in_actual))
    if len(by_rank) > 1:
        whole = whole._replace(by_rank=by_rank)
    for side, member, layout, reading in zip(SIDES, match.members, layouts, chosen, strict=True):
        if reading.join and reading.join.axis is not None:
            numbers = transformed(_assembled(member, reading.join, as_rank_numbers=True), layout)
            if isinstance(numbers.leaf, Tensor):
                rank_map = RankMap(side, _ranks(member), numbers.leaf)
                whole = whole._replace(rank_maps=(*whole.rank_maps, rank_map))
    if fitting or not any(map(_ranks, match.members)):
        axes = [each.join.axis for each in chosen if each.join and each.join.axis is not None]
        axis = axes[0] if len(axes) == 1 and "shard_axis" not in sharding else None
        return Assembled(whole, True, (len(chosen[0].copies), len(chosen[1].copies)), axis)
    misfit = Finding(
        "shards",
        "its shards do not add up to the other side's shape on any axis",
    )
    return Assembled(whole._replace(notes=(*pair.notes, misfit)), fits=False)


def _for_all_copies(reading: Reading) -> Item:
    """A key that the other side lacks is reported once, however many ranks hold it."""
    items = [item for _, item in reading.copies]
    return items[0]._replace(made_from=origins_of(items)) if items[1:] else items[0]


def _by_rank(pair: Pair, expected: Reading, actual: Reading) -> Iterator[tuple[str, Pair]]:
    """Rank against rank when their numbers agree; else every copy against the other's first."""
    of_expected, of_actual = expected.copies, actual.copies
    if len(of_expected) == len(of_actual):
        meetings = [(a[0], e[1], a[1]) for e, a in zip(of_expected, of_actual, strict=True)]
    else:
        meetings = [
            (rank or of_expected[0][0], of_expected[0][1], item) for rank, item in of_actual
        ]
        side = " of expected" if len(of_actual) > 1 else ""
        meetings += [(rank + side, item, of_actual[0][1]) for rank, item in of_expected[1:]]
    for rank, e, a in meetings:
        yield (
            rank,
            pair._replace(expected=_noted(e, len(of_expected)), actual=_noted(a, len(of_actual))),
        )


def _noted(item: Item, copies: int) -> Item:
    note = Transform("ranks", f"one of {copies} ranks, each checked")
    return item.after(note, item.leaf) if copies > 1 else item

"""Makes whole tensors of a pair's shards and parts, so that the two sides' shapes meet."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._core import dtypes, views
from .._core.dtypes import Array, DType
from .._core.dump import Fault, Item
from .._core.results import Finding
from .._core.tensor import ArrayTensor, Tensor
from .layout import Layout, transformed
from .pair import SIDES, Owners, Pair
from .ranks import Pieces
from .rename import Fused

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

    @property
    def shapes(self) -> list[Any]:
        return [getattr(item.leaf, "shape", None) for _, item in self.copies]


def leaves_of(item: Item) -> list[Any]:
    """Its own leaf, or those of all its parts and pieces."""
    if not isinstance(item.leaf, Fused | Pieces):
        return [item.leaf]
    members = item.leaf.parts if isinstance(item.leaf, Fused) else item.leaf.items
    return [leaf for member in members for leaf in leaves_of(member)]


def _ranks(item: Item) -> tuple[str, ...]:
    if isinstance(item.leaf, Fused):
        return max(map(_ranks, item.leaf.parts), key=len)
    return item.leaf.ranks if isinstance(item.leaf, Pieces) else ()


def _assembled(item: Item, join: Join, as_owners: bool = False) -> Item:
    leaf = item.leaf
    if isinstance(leaf, Pieces) and join.rank is not None:
        piece = leaf.items[join.rank] if join.rank < len(leaf.items) else None
        return piece or item._replace(leaf=Fault("its parts are not on the same ranks"))
    if isinstance(leaf, Pieces):
        parts, place = list(leaf.items), "its shards"
        how = "summed" if join.axis is None else f"joined on axis {join.axis}"
        blocks = f" in {len(join.blocks)} blocks" if len(join.blocks) > 1 else ""
        note = f"{len(parts)} ranks {how}{blocks}"
    elif isinstance(leaf, Fused):
        parts, place = [_assembled(part, join, as_owners) for part in leaf.parts], leaf.place
        note = f"concatenated on axis {leaf.axis}"
    else:
        return item
    tensors = [part.leaf for part in parts]
    for other in tensors:
        if not isinstance(other, Tensor):
            cause = other.cause if isinstance(other, Fault) else f"{place}: not all are tensors"
            return item._replace(leaf=Fault(cause))
    if as_owners and isinstance(leaf, Pieces):
        tensors = [_filled(tensor, number) for number, tensor in enumerate(tensors)]
    try:
        if isinstance(leaf, Fused):
            whole = views.concatenate(tensors, leaf.axis)
        else:
            whole = _joined(tensors, join)
    except ValueError as error:
        return item._replace(leaf=Fault(f"{place}: {error}"))
    return item._replace(leaf=whole, transforms=(*parts[0].transforms, note))


def _filled(like: Tensor, number: int) -> Tensor:
    constant = ArrayTensor(np.array([number], np.int32))
    return views.View(constant, like.shape, (0,) * len(like.shape), 0)


def _joined(pieces: list[Tensor], join: Join) -> Tensor:
    if join.axis is None:
        if (
            len({(piece.shape, piece.dtype) for piece in pieces}) > 1
            or not pieces[0]._element.numeric
        ):
            raise ValueError("only numbers of one shape and dtype can be summed")
        return views.Mapped(partial(_sum, pieces[0]._element), *pieces)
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


def _readings(item: Item, layout: Layout, sharding: Mapping[str, Any]) -> Iterator[Reading]:
    """The ways to take a side, the plainest first."""

    def whole(join: Join) -> Reading:
        return Reading([("", transformed(_assembled(item, join), layout))], join)

    ranks, leaf = _ranks(item), leaves_of(item)[0]
    blocks = sharding.get("shard_blocks", 1)
    blocks = (1,) * blocks if isinstance(blocks, int) else tuple(blocks)
    if not ranks or (isinstance(leaf, Tensor) and sharding.get("shard_sum")):
        yield whole(Join())
    elif isinstance(leaf, Tensor) and "shard_axis" in sharding:
        yield whole(Join(axis=sharding["shard_axis"], blocks=blocks))
    else:
        copies = (whole(Join(rank=number)).copies[0][1] for number in range(len(ranks)))
        yield Reading(list(zip(ranks, copies, strict=True)))
        joins = (
            whole(Join(axis=axis, blocks=blocks)) for axis in range(len(getattr(leaf, "shape", ())))
        )
        yield from (reading for reading in joins if reading.shapes != [None])


def _fit(expected: Reading, actual: Reading) -> bool:
    return expected.shapes == actual.shapes or len({*expected.shapes, *actual.shapes}) == 1


def _near_fit(expected: Reading, actual: Reading) -> bool:
    """Whole tensors that differ only on the axis of the join, as when a rank is lost or padded."""
    (first,), (second,) = expected.shapes[:1], actual.shapes[:1]
    if not (expected.join and actual.join and first and second and len(first) == len(second)):
        return False
    differing = {axis for axis in range(len(first)) if first[axis] != second[axis]}
    return differing == {expected.join.axis, actual.join.axis} - {None}


def assemble(pair: Pair, layouts: list[Layout], sharding: Mapping[str, Any]) -> tuple[Pair, bool]:
    """The pair with plain leaves, and whether its shards, if any, fit the other side."""
    sides = [
        list(_readings(item, layout, sharding)) if item else []
        for item, layout in zip((pair.expected, pair.actual), layouts, strict=True)
    ]
    if not all(sides):
        expected, actual = (side[0].copies[0][1] if side else None for side in sides)
        return pair._replace(expected=expected, actual=actual), True
    choices = list(itertools.product(*sides))
    fitting = [choice for choice in choices if _fit(*choice)]
    chosen = (fitting or [choice for choice in choices if _near_fit(*choice)] or choices)[0]
    by_rank = tuple(_by_rank(pair, *chosen))
    whole = by_rank[0][1]
    if len(by_rank) > 1:
        whole = whole._replace(by_rank=by_rank)
    for side, item, layout, reading in zip(SIDES, pair.items, layouts, chosen, strict=True):
        if reading.join and reading.join.axis is not None:
            numbers = transformed(_assembled(item, reading.join, as_owners=True), layout).leaf
            if isinstance(numbers, Tensor):
                whole = whole._replace(owners=(*whole.owners, Owners(side, _ranks(item), numbers)))
    if fitting or not any(map(_ranks, pair.items)):
        return whole, True
    misfit = Finding("shards", "its shards join into the other side's shape on no axis")
    return whole._replace(notes=(*pair.notes, misfit)), False


def _by_rank(pair: Pair, expected: Reading, actual: Reading) -> Iterator[tuple[str, Pair]]:
    """Rank against rank when their numbers agree; else every copy against the other's first."""
    ours, theirs = expected.copies, actual.copies
    if len(ours) == len(theirs):
        meetings = [(a[0], e[1], a[1]) for e, a in zip(ours, theirs, strict=True)]
    else:
        meetings = [(rank or ours[0][0], ours[0][1], item) for rank, item in theirs]
        side = " of expected" if len(theirs) > 1 else ""
        meetings += [(rank + side, item, theirs[0][1]) for rank, item in ours[1:]]
    for rank, e, a in meetings:
        yield rank, pair._replace(expected=_noted(e, len(ours)), actual=_noted(a, len(theirs)))


def _noted(item: Item, copies: int) -> Item:
    note = f"one of {copies} ranks, each checked"
    return item._replace(transforms=(*item.transforms, note)) if copies > 1 else item

"""--auto-pair: cuts fused shards, of which each holds its rank's share of every part."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from tensordiff._model.dump import Item, Transform
from tensordiff._pairing.members import Member, Members, Pieces, items_of
from tensordiff._tensor import views
from tensordiff._tensor.boxes import Shape
from tensordiff._tensor.tensor import Tensor


def cut_shards(
    fused: Member, shards: Sequence[Tensor], parts: Mapping[str, Sequence[Tensor]]
) -> Members | None:
    """`parts` are the other side's, each whole or in pieces. None unless the shapes add up."""
    tensors = [*shards, *itertools.chain(*parts.values())]
    if len({len(tensor.shape) for tensor in tensors}) > 1:
        return None
    for axis in range(len(shards[0].shape)):
        if len({tensor.shape[:axis] + tensor.shape[axis + 1 :] for tensor in tensors}) > 1:
            continue
        wholes = [sum(piece.shape[axis] for piece in pieces) for pieces in parts.values()]
        if sizes := _shares([shard.shape[axis] for shard in shards], wholes):
            cuts = map(_cut, items_of(fused), shards, sizes, itertools.repeat(axis))
            by_part = zip(parts, wholes, zip(*cuts, strict=True), sizes[0], strict=True)
            return {
                key: _member(fused, items, axis, size * len(shards) // whole)
                for key, whole, items, size in by_part
            }
    return _cut_across_the_ranks(fused, shards, parts)


def _cut_across_the_ranks(
    fused: Member, shards: Sequence[Tensor], parts: Mapping[str, Sequence[Tensor]]
) -> Members | None:
    """For ranks that share another axis than the fused one, so that each has every part's rows."""
    sides = [shards, *parts.values()]
    for axis, shared in itertools.permutations(range(len(shards[0].shape)), 2):
        wholes = [_joined_shape(pieces, shared) for pieces in sides]
        shapes = [shape for shape in wholes if shape is not None]
        if len(shapes) < len(wholes) or len({s[:axis] + s[axis + 1 :] for s in shapes}) > 1:
            continue
        extent, *sizes = (shape[axis] for shape in shapes)
        if sum(sizes) == extent:
            cuts = (_cut(*each, sizes, axis) for each in zip(items_of(fused), shards, strict=True))
            by_part = zip(parts, zip(*cuts, strict=True), strict=True)
            return {key: _member(fused, items, axis, copies=1) for key, items in by_part}
    return None


def _joined_shape(pieces: Sequence[Tensor], axis: int) -> Shape | None:
    rests = {(piece.shape[:axis], piece.shape[axis + 1 :]) for piece in pieces}
    if len(rests) > 1:
        return None
    before, after = rests.pop()
    return (*before, sum(piece.shape[axis] for piece in pieces), *after)


def _shares(extents: Sequence[int], wholes: Sequence[int]) -> list[list[int]] | None:
    """For each rank, how much of each part it holds."""
    ranks, total = len(extents), sum(wholes)
    if 0 in wholes:
        return None
    if sum(extents) == total or set(extents) == {total}:
        if any(extent * whole % total for extent in extents for whole in wholes):
            return None
        return [[extent * whole // total for whole in wholes] for extent in extents]
    if len(wholes) != 3 or wholes[1] != wholes[2] or len(set(extents)) > 1 or wholes[0] % ranks:
        return None
    # With more ranks than key-value heads, neighbours hold the same head.
    queries = wholes[0] // ranks
    head, spare = divmod(extents[0] - queries, 2)
    if spare or head <= 0 or wholes[1] % head or ranks % (wholes[1] // head):
        return None
    return [[queries, head, head]] * ranks


def _cut(item: Item, shard: Tensor, sizes: Sequence[int], axis: int) -> list[Item]:
    return [
        item.after(
            Transform("part", f"{start}:{stop} of axis {axis}"),
            views.narrow(shard, axis, start, stop),
        )
        for start, stop in itertools.pairwise(itertools.accumulate(sizes, initial=0))
    ]


def _member(fused: Member, items: tuple[Item, ...], axis: int, copies: int) -> Member:
    if not isinstance(fused, Pieces):
        return items[0]
    is_even = len({getattr(item.leaf, "shape", None) for item in items}) == 1
    repeats = (axis, copies) if is_even and 1 < copies < len(items) else None
    return Pieces(fused.key, fused.ranks, items, repeats)

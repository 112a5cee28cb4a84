"""--auto-pair: cuts fused shards, of which each holds its rank's share of every part."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from tensordiff._model.dump import Item, Transform
from tensordiff._pairing.members import Member, Members, Pieces, items_of
from tensordiff._tensor import views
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
    return None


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

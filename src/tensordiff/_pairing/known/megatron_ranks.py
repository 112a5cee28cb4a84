"""Cuts and checks the pieces that Megatron's tensor-parallel ranks hold of one tensor."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensordiff._model.dump import Item, origins_of
from tensordiff._pairing.members import Member, Pieces, with_leaf
from tensordiff._tensor import views
from tensordiff._tensor.boxes import Shape, c_strides
from tensordiff._tensor.tensor import Tensor

from .side import laid_out


class Share(NamedTuple):
    rank: str
    item: Item
    tensor: Tensor

    def as_known(self, how: str, tensor: Tensor | None = None) -> Share:
        tensor = tensor or self.tensor
        return Share(self.rank, laid_out(self.item, how, tensor), tensor)


def shares_of(member: Member | None) -> list[Share]:
    """Empty unless each is a tensor with rows."""
    if isinstance(member, Pieces):
        held = list(zip(member.ranks, member.items, strict=True))
    else:
        held = [("", member)] if isinstance(member, Item) else []
    shares = [
        Share(rank, item, item.leaf)
        for rank, item in held
        if isinstance(item.leaf, Tensor) and item.leaf.shape and item.leaf.size
    ]
    return shares if len(shares) == len(held) else []


def member_of(key: str, shares: Sequence[Share]) -> Member:
    if len(shares) == 1:
        return shares[0].item
    return Pieces(key, tuple(each.rank for each in shares), tuple(each.item for each in shares))


def cut_by_group(shares: Sequence[Share], group: Sequence[int]) -> list[list[Share]] | None:
    """The queries, the keys and the values. None unless the rows make whole groups.

    The groups run on from rank to rank, so with more ranks than groups some hold no key.
    """
    period = sum(group)
    if sum(share.tensor.shape[0] for share in shares) % period:
        return None
    parts: list[list[Share]] = [[] for _ in group]
    part_of_row, first = np.repeat(range(len(group)), group), 0
    for share in shares:
        rows = share.tensor.shape[0]
        owners = part_of_row[np.arange(first, first + rows) % period]
        ordered = views.Reordered(share.tensor, 0, np.argsort(owners, kind="stable"))
        start, first = 0, first + rows
        for part, name, count in zip(
            parts,
            ("queries", "key", "value"),
            np.bincount(owners, minlength=3).tolist(),
            strict=True,
        ):
            if count:
                rows_of_part = views.narrow(ordered, 0, start, start + count)
                part.append(share.as_known(f"each query group's {name}", rows_of_part))
            start += count
    return parts


def cut_in_halves(shares: Sequence[Share]) -> list[list[Share]] | None:
    """Each rank holds its share of the gate, then of the up projection."""
    if any(share.tensor.shape[0] % 2 for share in shares):
        return None

    def half(share: Share, which: int, name: str) -> Share:
        rows = share.tensor.shape[0] // 2
        part = views.narrow(share.tensor, 0, which * rows, (which + 1) * rows)
        return share.as_known(f"each rank's {name} half", part)

    return [[half(share, *each) for share in shares] for each in enumerate(("first", "second"))]


class _MaybeMisfused(views.View):
    """A rank's share of a part, and what that would be had the parts been fused in other ways."""

    def __init__(self, share: Tensor, readings: dict[str, Tensor]) -> None:
        super().__init__(share, share.shape, c_strides(share.shape), 0)
        self._readings = readings

    def misreadings(self) -> Iterator[tuple[str, Tensor]]:
        return iter(self._readings.items())


def with_usual_mistakes(
    parts: list[list[Share]], fused: Sequence[Share], names: str
) -> list[list[Share]]:
    """Lets a diagnosis try the orders that converters most often write instead."""
    try:
        whole = views.concatenate([share.tensor for share in fused], 0)
    except ValueError:
        return parts
    start, start_on_rank = 0, {share.rank: 0 for share in fused}
    on_rank = {share.rank: share.tensor for share in fused}
    result: list[list[Share]] = []
    for part in parts:
        result.append([])
        for share in part:
            rows, first = share.tensor.shape[0], start_on_rank[share.rank]
            readings = {
                f"{names} end to end, not in Megatron's order": views.narrow(
                    whole, 0, start, start + rows
                ),
                f"{names} end to end on each rank, not in Megatron's order": views.narrow(
                    on_rank[share.rank], 0, first, first + rows
                ),
            }
            start, start_on_rank[share.rank] = start + rows, first + rows
            tensor = _MaybeMisfused(share.tensor, readings)
            result[-1].append(Share(share.rank, share.item._replace(leaf=tensor), tensor))
    return result


def without_padding(shares: Sequence[Share], rows: int) -> list[Share]:
    kept: list[Share] = []
    for share in shares:
        if rows >= share.tensor.shape[0]:
            kept.append(share)
        elif rows > 0:
            kept.append(share.as_known("less its padding", views.narrow(share.tensor, 0, 0, rows)))
        else:  # a rank that holds only padding shares the fate of the one before
            origins = origins_of([kept[-1].item, share.item])
            kept[-1] = kept[-1]._replace(item=kept[-1].item._replace(made_from=origins))
        rows -= share.tensor.shape[0]
    return kept


def joined_as_required(key: str, shares: Sequence[Share], axis: int | None, whole: Shape) -> Member:
    """Pieces that would add up on another axis are joined on Megatron's here, and so fail."""
    member = member_of(key, shares)
    tensors = [share.tensor for share in shares]
    if len(shares) == 1 or any(len(tensor.shape) != len(whole) for tensor in tensors):
        return member
    cut_axes = {at for tensor in tensors for at, n in enumerate(tensor.shape) if n != whole[at]}
    if cut_axes <= {axis}:
        return member
    if axis is None:
        return laid_out(
            with_leaf(member, tensors[0]), "from a single rank, which must hold all of it"
        )
    try:
        tensor = views.concatenate(tensors, axis)
    except ValueError:
        return member
    return laid_out(with_leaf(member, tensor), f"{len(shares)} ranks joined on axis {axis}")

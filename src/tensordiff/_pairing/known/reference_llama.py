"""Meta's and Mistral's own checkpoints against those of transformers."""

from __future__ import annotations

from collections.abc import Iterator

from tensordiff._base.phrases import counted
from tensordiff._conventions import reference_llama as table
from tensordiff._model.dump import Item
from tensordiff._outcome.notices import Notice
from tensordiff._pairing.members import Members
from tensordiff._pairing.model_config import json_beside
from tensordiff._tensor import views
from tensordiff._tensor.tensor import Tensor

from .side import Side, laid_out, marked, told


def _prefixes(side: Side) -> list[str]:
    mark = table.FIRST_QUERIES
    return [key.removesuffix(mark) for key in side.members if key.endswith(mark)]


def recognises(side: Side) -> bool:
    return len(_prefixes(side)) == 1 and table.HEADS in json_beside(side.dump, table.SETTINGS)


def convert(own: Side, other: Side) -> Iterator[Notice]:
    [prefix], heads = _prefixes(own), json_beside(own.dump, table.SETTINGS)[table.HEADS]
    queries = other.tensors().get(table.name_in_transformers(table.FIRST_QUERIES) or "")
    if not (queries and queries.shape and type(heads) is int and heads > 0):
        return
    changes: dict[str, Members] = {}
    for key, member in own.members.items():
        if (name := table.name_in_transformers(key.removeprefix(prefix))) in other.members:
            changes[key] = {str(name): marked(member, "named as in transformers")}
    count = own.rewrite(changes)
    # The side that is in one piece is the one to reorder.
    for key in other.matching(table.ROTATED):
        item = other.members[key]
        if isinstance(item, Item) and isinstance(item.leaf, Tensor):
            other.members[key] = _interleaved(item, item.leaf, queries.shape[0] // heads)
    yield from own.leave_out(own.matching(table.COMPUTED), "rotary frequencies", other)
    yield told(
        f"{own.name} has Meta's format: {counted(count, 'tensor')} paired by its names, with q and"
        " k interleaved"
    )


def _interleaved(item: Item, tensor: Tensor, head_size: int) -> Item:
    if not (tensor.shape and head_size) or head_size % 2 or tensor.shape[0] % head_size:
        return item
    order = views.regrouping(tensor.shape[0], [-1, 2, head_size // 2, 1])
    return laid_out(item, "rotary interleave", views.Reordered(tensor, 0, order))

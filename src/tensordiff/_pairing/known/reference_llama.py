"""Meta's and Mistral's own checkpoints against those of transformers."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator

from tensordiff._base.phrases import counted
from tensordiff._conventions import reference_llama as table
from tensordiff._model.dump import Item
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._pairing.members import Match, Members, items_of
from tensordiff._pairing.model_config import json_beside, language_config
from tensordiff._pairing.select import Selector
from tensordiff._tensor import views
from tensordiff._tensor.tensor import Tensor

from .side import Side, laid_out, marked, told


def _prefixes(side: Side) -> list[str]:
    mark = table.FIRST_QUERIES
    return [key.removesuffix(mark) for key in side.members if key.endswith(mark)]


def recognises(side: Side) -> bool:
    """Other ports borrow its names and keep transformers' rows, so the names are not enough."""
    if len(_prefixes(side)) != 1:
        return False
    names = (posixpath.basename(name) for name in side.dump.files)
    is_named_so = any(name.startswith(table.FILE_STEM) for name in names)
    return is_named_so or table.HEADS in json_beside(side.dump, table.SETTINGS)


def _heads(own: Side, other: Side) -> int | None:
    stated = json_beside(own.dump, table.SETTINGS).get(table.HEADS)
    heads = stated or language_config(other.dump).get("num_attention_heads")
    return heads if type(heads) is int and heads > 0 else None


def convert(own: Side, other: Side) -> Iterator[Notice]:
    [prefix], heads = _prefixes(own), _heads(own, other)
    queries = other.tensors().get(table.name_in_transformers(table.FIRST_QUERIES) or "")
    if not (queries and queries.shape):
        return
    changes: dict[str, Members] = {}
    for key, member in own.members.items():
        if (name := table.name_in_transformers(key.removeprefix(prefix))) in other.members:
            changes[key] = {str(name): marked(member, "named as in transformers")}
    count = own.rewrite(changes)
    if heads is None:
        yield from _without_queries_and_keys(own, other)
    # The side that is in one piece is the one to reorder.
    for key in other.matching(table.ROTATED):
        item = other.members[key]
        if heads and isinstance(item, Item) and isinstance(item.leaf, Tensor):
            other.members[key] = _interleaved(item, item.leaf, queries.shape[0] // heads)
    yield from own.leave_out(own.matching(table.COMPUTED), "rotary frequencies", other)
    yield told(
        f"{own.name} has Meta's format: {counted(count, 'tensor')} paired by its names, with q and"
        " k interleaved"
    )


def _without_queries_and_keys(own: Side, other: Side) -> Iterator[Notice]:
    """Their rows must be reordered within each head, and nothing says how large that is."""
    selector = Selector(own.options)
    matches = (
        Match(key, own.members.get(key), other.members[key])
        for key in other.matching(table.ROTATED)
    )
    rotated = [
        each.key for each in matches if len(each.members) == 2 and not selector.why_not(each)
    ]
    if not rotated:
        return
    taken = (
        side.dump.things_in(item for key in rotated for item in items_of(side.members.pop(key)))
        for side in (own, other)
    )
    yield Notice(
        Code.UNKNOWN_CONVERSION,
        "Meta's format interleaves the rows of q and k within each head, and the number of heads is"
        f" unknown; put {table.SETTINGS} or config.json beside the weights",
        keys=tuple(rotated),
        label=f"{counted(len(rotated), 'tensor')} of q and k not judged",
        settles=tuple(things for pair in taken for things in pair),
    )


def _interleaved(item: Item, tensor: Tensor, head_size: int) -> Item:
    if not (tensor.shape and head_size) or head_size % 2 or tensor.shape[0] % head_size:
        return item
    order = views.regrouping(tensor.shape[0], [-1, 2, head_size // 2, 1])
    return laid_out(item, "rotary interleave", views.Reordered(tensor, 0, order))

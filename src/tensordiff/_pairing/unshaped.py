"""What a headerless or printed tensor does not say about itself, it takes from its partner."""

from __future__ import annotations

import itertools
import math
import operator
from dataclasses import replace

import numpy as np

from tensordiff._base import keys
from tensordiff._formats.raw import RawTensor
from tensordiff._model.dump import Dump, Item, Transform
from tensordiff._model.nest import Plain
from tensordiff._model.pair import Pair
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice, Staged
from tensordiff._tensor import views
from tensordiff._tensor.boxes import Shape
from tensordiff._tensor.printed import ListedTensor, PrintedTensor
from tensordiff._tensor.tensor import Tensor

from .members import Members, Sides
from .request import Request

_OF_JSON = ("JSON", "JSON Lines")


def pair_lone_tensors(sides: Sides, request: Request) -> Staged[Sides]:
    """A table or a paste has no name, so it goes with the other side's only tensor."""
    expected, actual = _only_item(sides.expected), _only_item(sides.actual)
    if not (expected and actual) or expected[0] == actual[0]:
        return Staged(sides)
    is_printed = any(isinstance(item.leaf, PrintedTensor) for _, item in (expected, actual))
    if not is_printed or keys.BARE_KEY not in (expected[0], actual[0]):
        return Staged(sides)
    name = actual[0] if expected[0] == keys.BARE_KEY else expected[0]
    if any(name in side and keys.BARE_KEY in side for side in (sides.expected, sides.actual)):
        return Staged(sides)
    return Staged(
        replace(sides, expected=_named(sides.expected, name), actual=_named(sides.actual, name))
    )


def _named(members: Members, name: str) -> Members:
    if not isinstance(item := members.get(keys.BARE_KEY), Item):
        return members
    others = {key: member for key, member in members.items() if key != keys.BARE_KEY}
    return {name: item._replace(key=name, made_from=item.origins), **others}


def _only_item(members: Members) -> tuple[str, Item] | None:
    data = (each for each in members.items() if getattr(each[1], "owner", None) is None)
    match list(itertools.islice(data, 2)):
        case [(key, Item(leaf=Tensor()) as item)]:
            return key, item
    return None


def fit_to_partners(pairs: list[Pair], request: Request) -> Staged[list[Pair]]:
    notices: list[Notice] = []
    for at, pair in enumerate(pairs):
        expected, actual = pair.expected, pair.actual
        if expected is None or actual is None or _is_usual(expected, actual):
            continue
        expected, actual = _of_one_kind(expected, actual, request)
        if isinstance(expected.leaf, Tensor) and isinstance(actual.leaf, Tensor):
            pair = pair._replace(
                stands_for=pair.stands_for or (expected.leaf.size, actual.leaf.size)
            )
            actual = _in_the_order_of(_shaped(actual, expected.leaf), expected.leaf)
            assert isinstance(actual.leaf, Tensor)
            expected = _shaped(expected, actual.leaf)
            notices += _on_unknown_shape(pair) if request.options.structure_only else []
        pairs[at] = pair._replace(expected=expected, actual=actual)
    return Staged(pairs, notices)


def _is_usual(expected: Item, actual: Item) -> bool:
    """Nearly every pair."""
    if not (isinstance(expected.leaf, Tensor) and isinstance(actual.leaf, Tensor)):
        return False
    is_printed = expected.leaf.is_printed or actual.leaf.is_printed
    return not is_printed and expected.leaf.shape == actual.leaf.shape


def _of_one_kind(expected: Item, actual: Item, request: Request) -> tuple[Item, Item]:
    """JSON does not tell a tensor from a list or a number. Settings stay plain, and so exact."""
    leaves = expected.leaf, actual.leaf
    lists = [leaf for leaf in leaves if isinstance(leaf, ListedTensor)]
    are_settings = False
    if len(lists) == 2 and not request.options.gated:
        is_retyped = lists[0].dtype != lists[1].dtype and "bool" in (lists[0].dtype, lists[1].dtype)
        are_settings = lists[0].is_setting or is_retyped
    if are_settings or any(isinstance(leaf, list) for leaf in leaves):
        return _as_list(expected), _as_list(actual)
    return (
        _as_tensor(expected, actual, request.expected),
        _as_tensor(actual, expected, request.actual),
    )


def _as_list(item: Item) -> Item:
    if not isinstance(leaf := item.leaf, ListedTensor):
        return item
    return item._replace(leaf=Plain(leaf.as_written or leaf.printed.tolist()))


def _as_tensor(item: Item, partner: Item, dump: Dump) -> Item:
    is_scalar = isinstance(partner.leaf, Tensor) and not partner.leaf.shape
    if is_scalar and type(item.leaf) in (int, float) and item.file in dump.files:
        if dump.files[item.file].format in _OF_JSON and (array := np.array(item.leaf)).dtype != "O":
            return item._replace(leaf=PrintedTensor(array))
    return item


def _shaped(item: Item, partner: Tensor) -> Item:
    tensor, shape = item.leaf, partner.shape
    if isinstance(tensor, PrintedTensor) and tensor.open_axes:
        is_known = not (isinstance(partner, PrintedTensor) and partner.open_axes)
        if len(shape) == len(tensor.shape):
            tensor = tensor.with_extents(shape, is_known)
        if is_known and tensor.shape == shape:
            return item._replace(leaf=tensor)
        return item.after(Transform("part", "printed without its shape"), tensor)
    is_table = isinstance(tensor, PrintedTensor) and tensor.is_table
    if not (isinstance(tensor, Tensor) and (is_table or isinstance(tensor, RawTensor))):
        return item
    if tensor.shape == shape or not _could_have(tensor.shape, shape):
        return item
    return item._replace(leaf=views.reshape(tensor, shape))


def _could_have(own: Shape, shape: Shape) -> bool:
    """A flat dump could have any shape of its size. A table's rows must be whole rows of it."""
    if math.prod(own) != math.prod(shape):
        return False
    return len(own) == 1 or own[0] in itertools.accumulate(shape[:-1], operator.mul)


def _in_the_order_of(item: Item, partner: Tensor) -> Item:
    """Columns that both tables name go by their names."""
    table = item.leaf
    if not (isinstance(table, PrintedTensor) and isinstance(partner, PrintedTensor)):
        return item
    if table.header == partner.header or sorted(table.header) != sorted(partner.header):
        return item
    places = {name: at for at, name in enumerate(table.header)}
    if len(places) < len(table.header):
        return item  # of two columns with one name, nobody knows which is which
    order = np.array([places[name] for name in partner.header])
    moved = views.Reordered(table, len(table.shape) - 1, order)
    return item.after(Transform("required", "columns in the order of expected's header"), moved)


def _on_unknown_shape(pair: Pair) -> list[Notice]:
    if not any(isinstance(i.leaf, PrintedTensor) and i.leaf.open_axes for i in pair.items):
        return []
    text = f"{pair.key} was printed without its shape; print that too"
    return [Notice(Code.PARTLY_PRINTED, text, keys=(pair.key,), label="a shape was not printed")]

"""Finds the order of axes in which actual holds its tensors. Like tensors must agree on one."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tensordiff._conventions.modules import LOOKED_UP
from tensordiff._tensor.boxes import Shape
from tensordiff._tensor.tensor import Tensor

from . import names
from .content import MARGIN, NEAR, distance, orientations, sample

_MOST_AXES = 5  # whose every order is tried
# A kernel's height and width swapped, and nothing else.
_OF_NO_FRAMEWORK = ((0, 1, 3, 2), (1, 0, 2, 3))


class Oriented(NamedTuple):
    """A pair, with the name that actual gave it."""

    name_in_actual: str
    expected: Tensor
    actual: Tensor
    is_free: bool  # actual's axes may be reordered; otherwise it only shows how its like lie


class _Kind(NamedTuple):
    """A framework lays out all its weights of one kind in one way."""

    axes: int
    parameters: tuple[str, str]  # each side's last word
    is_looked_up: bool


@dataclass
class _Votes:
    """Of the tensors of one kind, for each order of the axes."""

    by_shapes: Counter[Shape] = field(default_factory=Counter)
    by_shapes_in_layers: Counter[Shape] = field(default_factory=Counter)
    by_values: Counter[Shape] = field(default_factory=Counter)
    by_role: dict[str, Counter[Shape]] = field(default_factory=dict)

    def add(self, key: str, pair: Oriented) -> None:
        fitting = _orders_by_values(pair)
        self.by_values.update(fitting)
        self.by_role.setdefault(names.role_of(key), Counter()).update(fitting)
        self.by_shapes.update(_orders_by_shape(pair))
        if names.place_of(key):
            self.by_shapes_in_layers.update(_orders_by_shape(pair))

    def order_for(self, key: str, pair: Oriented) -> Shape:
        """Shapes are surer than values, since a square may have been transposed by mistake."""
        shapes = self.by_shapes_in_layers or self.by_shapes  # a head says nothing of the layers
        usual = min(shapes, key=lambda order: (-shapes[order], -self.by_values[order], order))
        may_differ = len(usual) > 2 or not names.place_of(key)  # as a depthwise kernel or a head
        if usual in _orders_by_shape(pair) or not may_differ:
            return usual
        own = self.by_role[names.role_of(key)]
        return min(own, key=lambda order: (-own[order], order), default=usual)


def infer_axes(pairs: Mapping[str, Oriented]) -> dict[str, Shape]:
    """By expected's key, the order for each free pair that needs one."""
    pairs = {key: pair for key, pair in pairs.items() if _orders_by_shape(pair)}
    kinds = {key: _kind_of(key, pair) for key, pair in pairs.items()}
    votes = {kinds[key]: _Votes() for key, pair in pairs.items() if pair.is_free}
    for key, pair in pairs.items():
        if kinds[key] in votes:
            votes[kinds[key]].add(key, pair)
    found = {}
    for key, pair in pairs.items():
        is_a_table = kinds[key].is_looked_up and pair.expected.shape == pair.actual.shape
        if pair.is_free and not is_a_table:
            order = votes[kinds[key]].order_for(key, pair)
            if list(order) != sorted(order):
                found[key] = order
    return found


def _kind_of(key: str, pair: Oriented) -> _Kind:
    count, in_actual = len(pair.actual.shape), names.module_and_parameter(pair.name_in_actual)[1]
    is_looked_up = count == 2 and any(map(LOOKED_UP.search, (key, pair.name_in_actual)))
    return _Kind(count, (names.parameter_of(key), names.family_of(in_actual)), is_looked_up)


def _orders_by_shape(pair: Oriented) -> list[Shape]:
    shape, wanted = pair.actual.shape, pair.expected.shape
    if len(shape) < 2 or sorted(shape) != sorted(wanted):
        return []
    orders: Iterable[Shape] = (
        itertools.permutations(range(len(shape)))
        if len(shape) <= _MOST_AXES
        else orientations(shape)
    )
    return [
        axes
        for axes in orders
        if tuple(shape[axis] for axis in axes) == wanted and axes not in _OF_NO_FRAMEWORK
    ]


def _orders_by_values(pair: Oriented) -> list[Shape]:
    """Those that fit. Where the values tell nothing, all that the shapes allow."""
    shape, orders = pair.actual.shape, _orders_by_shape(pair)
    if not pair.is_free:
        return [axes for axes in orders if _moves(axes, shape) == _moves(range(len(shape)), shape)]
    distinct = {_moves(axes, shape): axes for axes in orders}
    if len(distinct) <= 1 or (wanted := sample(pair.expected)) is None:
        return orders
    distances = {
        moves: distance(wanted, sample(pair.actual, axes)) for moves, axes in distinct.items()
    }
    if (best := min(distances.values())) > NEAR:
        return orders
    return [axes for axes in orders if distances[_moves(axes, shape)] <= MARGIN * best + 1e-7]


def _moves(axes: Iterable[int], shape: Shape) -> Shape:
    """Where an axis of one element goes makes no difference."""
    return tuple(axis for axis in axes if shape[axis] > 1)

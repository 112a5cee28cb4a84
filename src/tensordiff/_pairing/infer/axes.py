"""Finds the order of axes in which actual holds its tensors. Like tensors must agree on one."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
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


def infer_axes(pairs: Mapping[str, Oriented]) -> dict[str, Shape]:
    """By expected's key, the order for each free pair that needs one."""
    pairs = {key: pair for key, pair in pairs.items() if _orders_by_shape(pair)}
    kinds = {key: _kind_of(key, pair) for key, pair in pairs.items()}
    free_kinds = {kinds[key] for key, pair in pairs.items() if pair.is_free}
    with_layers = {kinds[key] for key in pairs if names.place_of(key)}
    by_kind: dict[Hashable, Counter[Shape]] = {}
    by_shapes: dict[Hashable, Counter[Shape]] = {}
    by_role: dict[Hashable, Counter[Shape]] = {}
    for key, pair in pairs.items():
        if kinds[key] in free_kinds:
            fitting = _orders_by_values(pair)
            # Beside layers, an embedding or a head says nothing about them.
            votes = int(bool(names.place_of(key)) or kinds[key] not in with_layers)
            by_shapes.setdefault(kinds[key], Counter()).update(
                dict.fromkeys(_orders_by_shape(pair), votes)
            )
            by_kind.setdefault(kinds[key], Counter()).update(fitting)
            by_role.setdefault((kinds[key], names.role_of(key)), Counter()).update(fitting)
    found = {}
    for key, pair in pairs.items():
        if pair.is_free:
            # Shapes are surer than values, which a forgotten transpose of a square would explain.
            shapes, values = by_shapes[kinds[key]], by_kind[kinds[key]]
            axes = min(shapes, key=lambda order: (-shapes[order], -values[order], order))
            of_role = by_role[kinds[key], names.role_of(key)]
            # Such as depthwise kernels, or a head that is no layer's weight.
            may_differ = len(axes) > 2 or not names.place_of(key)
            if axes not in _orders_by_shape(pair) and may_differ:
                axes = min(of_role, key=lambda order: (-of_role[order], order), default=axes)
            if list(axes) != sorted(axes):
                found[key] = axes
    return found


def _kind_of(key: str, pair: Oriented) -> Hashable:
    """A framework lays out all its kernels of so many axes in one way."""
    parameters = names.parameter_of(key), names.module_and_parameter(pair.name_in_actual)[1]
    is_looked_up = len(pair.actual.shape) == 2 and bool(
        LOOKED_UP.search(f"{key} {pair.name_in_actual}")
    )
    return len(pair.actual.shape), parameters[0], names.family_of(parameters[1]), is_looked_up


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

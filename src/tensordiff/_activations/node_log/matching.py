"""Which node of the log stands for which value of the reference."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np

from tensordiff._conventions import llama_cpp
from tensordiff._conventions.tokens import CACHE
from tensordiff._model.calls import Call
from tensordiff._model.dump import Item
from tensordiff._tensor.boxes import Shape
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.logged import LoggedNode
from tensordiff._tensor.tensor import Tensor

from .layouts import Layout, layouts_of

# Relative distances of the corners. Unrelated ones are at 1.4, and a few may be near by chance.
_NEAR, _NEAR_FOR_ONE_ROW = 0.4, 0.25
_AS_NEAR = 1.5  # factor; the plainer layout wins a close race
_SAMPLED = 64  # elements, by which copies are told
_LAST_VALUES = 2  # for each node that holds one token: so many values at the end may be it


@dataclass(eq=False)
class Value:
    """A tensor of the reference, with every key under which it was recorded."""

    place: int
    tensor: Tensor
    items: list[Item] = field(default_factory=list)

    def calls(self, role: str) -> set[Call]:
        return {item.call for item in self.items if item.call and item.call.role == role}


@dataclass(eq=False)
class Node:
    place: int
    item: Item
    tensor: LoggedNode
    source: Node | None  # the first that the log has too

    @property
    def origin(self) -> Node:
        """The node that computed it, where it only lays that one out anew."""
        only_moves = self.tensor.operation.operator in llama_cpp.ONLY_MOVES
        if only_moves and self.source and self.source.tensor.size == self.tensor.size:
            return self.source.origin
        return self

    @property
    def has_weights(self) -> bool:
        return any(map(llama_cpp.PARAMETER.fullmatch, self.tensor.operation.sources))

    @property
    def is_a_product(self) -> bool:
        return self.has_weights and self.tensor.operation.operator == llama_cpp.MATRIX_PRODUCT


class Match(NamedTuple):
    value: Value
    node: Node
    layout: Layout
    by_place: bool = False


def values_of(items: Sequence[Item]) -> list[Value]:
    found: dict[object, Value] = {}
    for item in items:
        tensor = item.leaf
        if not (isinstance(tensor, Tensor) and tensor.element_type.kind == "float"):
            continue
        if tensor.size > 1 and not CACHE.search(item.key) and not item.key.endswith(".grad"):
            places = np.random.default_rng(0).integers(tensor.size, size=_SAMPLED)
            content = tensor.size, tensor.take(np.sort(places)).tobytes()
            found.setdefault(content, Value(len(found), tensor)).items.append(item)
    return list(found.values())


def nodes_of(items: Sequence[Item]) -> list[Node]:
    nodes, by_name = list[Node](), dict[str, Node]()
    for item in items:
        if isinstance(tensor := item.leaf, LoggedNode):
            name, _, sources = tensor.operation
            source = next((by_name[each] for each in sources if each in by_name), None)
            by_name[name] = node = Node(len(nodes), item, tensor, source)
            nodes += [] if llama_cpp.OF_THE_CONTEXT.fullmatch(name) else [node]
    return nodes


def matches_of(values: Sequence[Value], nodes: Sequence[Node]) -> list[Match]:
    """In the order of the reference."""
    shapes = _Shapes(nodes)
    last = len(values) - _LAST_VALUES * sum(len(node.tensor.shape) == 1 for node in nodes)
    offers = [each for value in values for each in shapes.offers(value, value.place >= last)]
    by_value, by_origin = dict[Value, Match](), dict[Node, Match]()
    for _, match in sorted(offers, key=lambda offer: (offer[0], offer[1].node.place)):
        if match.value not in by_value and match.node.origin not in by_origin:
            by_value[match.value] = by_origin[match.node.origin] = match
    for node in nodes:
        if node.origin not in by_origin and (node.has_weights or node is nodes[-1]):
            free = [value for value in values if value not in by_value]
            if placed := _by_place(node, free, by_origin, shapes, is_last=node is nodes[-1]):
                by_value[placed.value] = by_origin[node] = placed
    return sorted(by_value.values(), key=lambda match: match.value.place)


class _Shapes:
    """The nodes by their shapes, so that a value's corners are taken once for all of one shape."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes: dict[Shape, list[Node]] = {}
        for node in nodes:
            self._nodes.setdefault(node.tensor.shape, []).append(node)
        self._printed = {
            shape: np.stack([node.tensor.printed.ravel() for node in alike])
            for shape, alike in self._nodes.items()
        }
        turned = (n.tensor for n in nodes if n.tensor.operation.operator == llama_cpp.ROTATION)
        self._head_sizes = sorted({tensor.shape[-1] for tensor in turned})
        self._corners = cache(self._corners_in)

    def _corners_in(self, shape: Shape, layout: Layout) -> Array:
        return layout.corners_in(shape, self._nodes[layout.shape][0].tensor)

    def layouts(self, value: Value, shape: Shape) -> list[Layout]:
        return list(layouts_of(value.tensor.shape, shape, self._head_sizes))

    def offers(self, value: Value, is_at_the_end: bool) -> Iterator[tuple[float, Match]]:
        tensor = value.tensor
        layouts = [each for shape in self._nodes for each in self.layouts(value, shape)]
        layouts = [each for each in layouts if is_at_the_end or not each.last_token_only]
        if not layouts:
            return
        places = [self._corners(tensor.shape, layout) for layout in layouts]
        taken = tensor.element_type.decode(tensor.take(np.concatenate(places))).astype(np.float64)
        parts = np.split(taken, np.cumsum([len(each) for each in places])[:-1])
        for layout, corners in zip(layouts, parts, strict=True):
            distances = _distances(corners, self._printed[layout.shape], min(layout.shape[-1], 6))
            near = _NEAR if len(layout.shape) > 1 else _NEAR_FOR_ONE_ROW
            for at in np.flatnonzero(distances < near):
                cost = _AS_NEAR if layout.interleaved_heads or layout.heads_swapped else 1.0
                yield distances[at] * cost, Match(value, self._nodes[layout.shape][at], layout)


def _distances(corners: Array, printed: Array, width: int) -> Array:
    """Each row counts alike, since the first token's may be a thousand times the others'."""
    rows = corners.reshape(-1, width)
    errors = np.linalg.norm(printed.reshape(len(printed), -1, width) - rows, axis=2)
    sizes = np.linalg.norm(rows, axis=1)
    is_telling = sizes > 0
    if not is_telling.any():
        return np.full(len(printed), np.inf)
    shares = np.nan_to_num(errors[:, is_telling] / sizes[is_telling], nan=2.0)
    return np.minimum(shares, 2.0).mean(axis=1)


def _by_place(
    node: Node, free: Sequence[Value], by_origin: dict[Node, Match], shapes: _Shapes, is_last: bool
) -> Match | None:
    """A weight is applied to a value. The module that took that value in has made this node."""
    source = node.source
    while source and source.origin not in by_origin and not source.has_weights:
        source = source.source
    if source and source.origin in by_origin:
        takers = {call.name for call in by_origin[source.origin].value.calls("input")}
        made = [value for value in free if takers & {call.name for call in value.calls("output")}]
        # A module around it took that value too, and returns later.
        made = [value for value in made if not _is_an_outer_result(value, takers)]
    else:
        made = [value for value in free if value.place == 0 and node.place == 0]
    if is_last:
        made += [v for v in free if any(call.is_result for call in v.calls("output"))]
    for value in made:
        if layouts := shapes.layouts(value, node.tensor.shape):
            return Match(value, node, layouts[0], by_place=True)
    return None


def _is_an_outer_result(value: Value, takers: set[str]) -> bool:
    """Whether no innermost module among those that took the input in has returned it."""
    makers = takers & {call.name for call in value.calls("output")}
    return all(any(other.startswith(f"{name}.") or not name for other in takers) for name in makers)

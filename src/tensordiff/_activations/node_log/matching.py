"""Which node of the log stands for which value of the reference."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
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
_AS_NEAR = 3.0  # factor; the plainer layout wins a close race, and the node that computed a value
_NEXT_VALUES = 4  # after the last pair, among which a product's input is sought by its place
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
    following: Node | None = field(default=None, repr=False)  # in the log

    def successors(self) -> Iterator[Node]:
        node = self.following
        while node:
            yield node
            node = node.following

    @cached_property
    def origin(self) -> Node:
        """The node that computed it, where it only lays that one out anew."""
        only_moves = self.tensor.operation.operator in llama_cpp.ONLY_MOVES
        if only_moves and self.source and self.source.tensor.size == self.tensor.size:
            return self.source.origin
        return self

    @property
    def has_weights(self) -> bool:
        return any(map(llama_cpp.PARAMETER.fullmatch, self.origin.tensor.operation.sources))

    @property
    def before_its_bias(self) -> Node:
        """A layer with a bias takes two nodes, and the second is its result."""
        node = self.origin
        is_a_sum = node.has_weights and node.tensor.operation.operator == llama_cpp.ADDITION
        return node.source if is_a_sum and node.source and node.source.has_weights else node

    @property
    def is_a_product(self) -> bool:
        node = self.before_its_bias
        return (
            node.has_weights and node.origin.tensor.operation.operator == llama_cpp.MATRIX_PRODUCT
        )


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
    for node, following in itertools.pairwise(nodes):
        node.following = following
    return nodes


def matches_of(values: Sequence[Value], nodes: Sequence[Node]) -> list[Match]:
    """In the order of the reference."""
    unfinished = {n.before_its_bias for n in nodes if n.before_its_bias is not n.origin}
    nodes = [node for node in nodes if node not in unfinished]
    shapes = _Shapes(nodes)
    last = len(values) - _LAST_VALUES * sum(len(node.tensor.shape) == 1 for node in nodes)
    offers = [each for value in values for each in shapes.offers(value, value.place >= last)]
    pairing = _Pairing(values, shapes)
    for _, match in sorted(offers, key=lambda offer: (offer[0], offer[1].node.place)):
        if match.value not in pairing.by_value and not pairing.of(match.node):
            pairing.add(match)
    pairing.add_by_place(nodes)
    return sorted(pairing.by_value.values(), key=lambda match: match.value.place)


class _Pairing:
    def __init__(self, values: Sequence[Value], shapes: _Shapes) -> None:
        self._values, self._shapes = values, shapes
        self.by_value: dict[Value, Match] = {}
        self._by_origin: dict[Node, Match] = {}

    def add(self, match: Match) -> None:
        self.by_value[match.value] = self._by_origin[match.node.origin] = match

    def of(self, node: Node) -> Match | None:
        return self._by_origin.get(node.origin)

    def add_by_place(self, nodes: Sequence[Node]) -> None:
        """A node that resembles nothing still has its module, if it applies a weight."""
        reached = -1  # the place in the reference
        for node in nodes:
            if node.has_weights and node.origin is node and not self.of(node):
                source = self._input_of(node, reached)
                self._first_fit(node, self._made_of(source.value) if source else ())
            if node is nodes[0] and not self.of(node):
                self._first_fit(node, self._values[:1])
            if match := self.of(node):
                reached = max(reached, match.value.place)
        is_whole = nodes[-1].tensor.operation.name.startswith(llama_cpp.RESULT_PREFIX)
        if is_whole and not self.of(nodes[-1]):
            results = (v for v in self._values if any(c.is_result for c in v.calls("output")))
            self._first_fit(nodes[-1], results)

    def _input_of(self, node: Node, reached: int) -> Match | None:
        source = node.before_its_bias.source
        if source and node.is_a_product:  # its input is that of a module
            return self.of(source) or self._first_fit(source, self._inputs_after(reached, node))
        # A norm takes two nodes, and only the second has the weight.
        while source and not self.of(source) and not source.has_weights:
            source = source.source
        return self.of(source) if source else None

    def _first_fit(self, node: Node, values: Iterable[Value]) -> Match | None:
        for value in values:
            layouts = self._shapes.layouts(value, node.tensor.shape)
            if layouts and value not in self.by_value:
                self.add(match := Match(value, node, layouts[0], by_place=True))
                return match
        return None

    def _made_of(self, value: Value) -> Iterator[Value]:
        """What the innermost modules that took it in have returned."""
        takers = {call.name for call in value.calls("input")} - {""}
        innermost = {name for name in takers if not any(t.startswith(f"{name}.") for t in takers)}
        later = self._values[value.place + 1 :]
        return (v for v in later if any(call.name in innermost for call in v.calls("output")))

    def _inputs_after(self, place: int, product: Node) -> Iterator[Value]:
        """The next values that went into a module whose result could be that product."""
        for value in self._values[place + 1 : place + 1 + _NEXT_VALUES]:
            free = (each for each in self._made_of(value) if each not in self.by_value)
            if any(self._shapes.layouts(each, product.tensor.shape) for each in free):
                yield value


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
                node = self._nodes[layout.shape][at]
                is_plain = not (layout.interleaved_heads or layout.heads_swapped)
                cost = (1.0 if is_plain else _AS_NEAR) * (1.0 if node.origin is node else _AS_NEAR)
                yield distances[at] * cost, Match(value, node, layout)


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

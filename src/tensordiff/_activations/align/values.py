"""One side's tensors, in the order in which they were made."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from tensordiff._base import keys
from tensordiff._conventions.modules import projections_in
from tensordiff._model.calls import (
    Call,
    is_gradient_key,
    is_gradient_of_a_parameter,
    pattern_of,
    split_key,
)
from tensordiff._model.dump import Item
from tensordiff._model.pair import Pair
from tensordiff._tensor.tensor import Tensor


class Value(NamedTuple):
    key: str
    item: Item
    tensor: Tensor
    call: Call | None
    by_name: Pair  # what the rules made of its key
    is_stray: bool = False  # its step's other values were lined up, and have left it

    @property
    def is_float(self) -> bool:
        return self.tensor.element_type.inexact

    @property
    def model_call(self) -> str:
        """Which call of the model it belongs to: the rank and step that its key begins with."""
        return self.key.removesuffix(split_key(self.key).rest)

    @property
    def pattern(self) -> str:
        """Its key without the layer's number, and so the same in every layer."""
        return pattern_of(self.key)

    @property
    def layer(self) -> str | None:
        """The first number in its key."""
        found = keys.DIGITS.search(split_key(self.key).rest)
        return found[0] if found else None

    @property
    def is_a_layers_result(self) -> bool:
        call = self.call
        return call is not None and call.is_module_output and call.own_name == self.layer

    @property
    def is_gradient(self) -> bool:
        return is_gradient_key(self.key)

    @property
    def is_of_a_parameter(self) -> bool:
        return is_gradient_of_a_parameter(self.key, self.call)

    @property
    def is_further_argument(self) -> bool:
        return self.call is not None and self.call.is_further_argument(self.key)

    @property
    def is_a_recorded_argument(self) -> bool:
        """Of the model itself."""
        call = self.item.call
        return call is not None and not call.module and call.role == "input"

    @property
    def is_result(self) -> bool:
        return self.call is not None and self.call.is_result

    @property
    def is_a_result_or_weight_gradient(self) -> bool:
        """Nothing is computed from either, so nothing else vouches for it."""
        return self.is_result or self.is_of_a_parameter


def are_named_alike(expected: Value, actual: Value) -> bool:
    """As `layers.3.mlp.up_proj.output` and `ffn_up-3` are. That may only ever place the blame."""
    call = expected.call
    if not (call and call.is_module_output and expected.layer and expected.layer == actual.layer):
        return False
    return not projections_in(call.own_name).isdisjoint(projections_in(actual.key))


def is_a_value(item: Item) -> bool:
    """Only numbers can be paired by their content."""
    leaf = item.leaf
    return isinstance(leaf, Tensor) and leaf.element_type.numeric and leaf.size > 0


def values_of(items: Iterable[tuple[Pair, Item | None]], order: Iterable[str]) -> list[Value]:
    """From one side's item of each pair. Those that `order` does not list come last."""
    places = {key: at for at, key in enumerate(order)}
    values = [
        Value(pair.key, item, item.leaf, pair.call_of(item), pair)
        for pair, item in items
        if item and isinstance(item.leaf, Tensor) and is_a_value(item)
    ]
    return sorted(values, key=lambda value: places.get(value.item.key, len(places)))

"""One side's tensors, in the order in which they were made."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from tensordiff._model.calls import Call
from tensordiff._model.dump import Item
from tensordiff._model.pair import Pair
from tensordiff._tensor.tensor import Tensor

_GROUP = re.compile(r"(rank[_-]?\d+/)?(\d+/)?")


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
    def group(self) -> str:
        """The rank and step that its key begins with."""
        found = _GROUP.match(self.key)
        return found[0] if found else ""

    @property
    def is_gradient(self) -> bool:
        return self.key.endswith(".grad")

    @property
    def is_of_a_parameter(self) -> bool:
        return self.is_gradient and (self.call is None or self.call.role == "parameter")

    @property
    def is_further_argument(self) -> bool:
        return "input/" in self.key

    @property
    def is_result(self) -> bool:
        return self.call is not None and self.call.is_result


def values_of(pairs: Sequence[Pair], side: str, order: Sequence[str]) -> list[Value]:
    """Its numeric tensors. Those that `order` does not list come last."""
    places = {key: at for at, key in enumerate(order)}
    values = []
    for pair in pairs:
        item: Item | None = getattr(pair, side)
        if item and isinstance(item.leaf, Tensor) and item.leaf.element_type.numeric:
            if item.leaf.size:
                values.append(Value(pair.key, item, item.leaf, pair.call_of(item), pair))
    return sorted(values, key=lambda value: places.get(value.item.key, len(places)))

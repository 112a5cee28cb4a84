"""What a scheme is given, and what it returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tensordiff._base.errors import FormatError
from tensordiff._model.dump import Item
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import Tensor

_LARGEST_READ_AT_ONCE = 1 << 20


class Parts:
    """The tensors whose keys start alike. Those that a scheme takes leave the dump."""

    def __init__(self, items: Mapping[str, Item], stem: str, config: Mapping[str, Any]) -> None:
        self._items, self.stem, self.config = items, stem, config
        self.taken: list[str] = []
        self.guesses: list[str] = []  # what had to be assumed, for the report to say

    def get(self, ending: str) -> Tensor | None:
        key = self.stem + ending
        item = self._items.get(key)
        if item is None or not isinstance(item.leaf, Tensor):
            return None
        self.taken.append(key)
        return item.leaf

    def __getitem__(self, ending: str) -> Tensor:
        if (tensor := self.get(ending)) is None:
            raise FormatError(f"it lacks the tensor {self.stem}{ending}")
        return tensor

    def has(self, ending: str) -> bool:
        return self.stem + ending in self._items

    def take_all(self, start: str) -> None:
        self.taken += [key for key in self._items if key.startswith(self.stem + start)]

    def expect(self, name: str, stated: Any, found: Any) -> None:
        """`stated` is None where the config does not say."""
        if stated is not None and stated != found:
            raise FormatError(f"its config says {name} = {stated}, but its tensors have {found}")


def small_values(tensor: Tensor) -> Array:
    """All of a tensor that only describes another."""
    if tensor.size > _LARGEST_READ_AT_ONCE:
        raise FormatError(
            f"a tensor that describes it has {tensor.size:,} elements, past the limit"
        )
    return tensor.values(0, tensor.size)


class Scheme(NamedTuple):
    name: str
    methods: tuple[str, ...]  # the values of `quant_method` that stand for it
    # A key with one of these endings marks a quantized weight. The rest of the key is its stem.
    markers: tuple[str, ...]
    # The weight; or None if these parts are not of this scheme after all.
    decode: Callable[[Parts], Tensor | None]
    ending: str = "weight"  # of the key that the weight gets, after its stem

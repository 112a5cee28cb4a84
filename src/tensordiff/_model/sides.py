"""An item as a report shows it."""

from __future__ import annotations

from tensordiff._tensor.tensor import Tensor

from .dump import Fault, Item
from .results import Side


def side_of(item: Item, mean: float | None = None) -> Side:
    leaf = item.leaf
    transforms = tuple(transform.text for transform in item.transforms) if item.transforms else ()
    if not isinstance(leaf, Tensor):
        value = None if isinstance(leaf, Fault) else leaf
        return Side(item.key, item.file, value=value, transforms=transforms)
    return Side(item.key, item.file, leaf.dtype, leaf.shape, None, leaf.encoding, transforms, mean)

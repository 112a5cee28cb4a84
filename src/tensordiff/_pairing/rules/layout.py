"""The transforms that a rule can ask for, each lazy."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from tensordiff._model.dump import Fault, Item, Transform
from tensordiff._options.config import Rule
from tensordiff._tensor import views
from tensordiff._tensor.tensor import Tensor

# They apply in this order, whatever the order in the file.
TRANSFORMS = (
    "slice",
    "transpose",
    "permute",
    "flip",
    "reshape",
    "regroup",
    "blocks",
    "scale",
    "offset",
)
Layout = Mapping[str, Rule]  # for each transform, the last rule that gives it


def layout_of(rules: list[Rule], side: str) -> Layout:
    its_rules = (rule for rule in rules if side in rule.sides)
    return {name: rule for rule in its_rules for name in TRANSFORMS if name in rule.fields}


def transformed(item: Item, layout: Layout) -> Item:
    for name in TRANSFORMS if layout else ():
        if name in layout and isinstance(item.leaf, Tensor):
            rule, before = layout[name], item.leaf
            value = rule.fields[name]
            try:
                tensor = _apply(before, name, value, rule.fields.get("axis", 0))
            except (ValueError, IndexError):
                kind = f"{before.dtype} {list(before.shape)}"
                cause = f"{rule.place}: {name} = {value} does not fit {kind}"
                return item._replace(leaf=Fault(cause))
            if tensor is not before:
                note = name if value is True else f"{name} {value}"
                item = item.after(Transform("rule", note), tensor)
    return item


def _apply(tensor: Tensor, name: str, value: Any, axis: int) -> Tensor:
    shape = tensor.shape
    match name:
        case "slice":
            return _sliced(tensor, value)
        case "transpose":
            return views.transpose(tensor) if value and len(shape) > 1 else tensor
        case "permute" if len(value) == len(shape):
            return views.permute(tensor, value)
        case "flip":
            return views.flip(tensor, [range(len(shape))[axis] for axis in value])
        case "reshape":
            known = math.prod(extent for extent in value if extent != -1)
            extents = [tensor.size // (known or 1) if n == -1 else n for n in value]
            if value.count(-1) <= 1 and math.prod(extents) == tensor.size:
                return views.reshape(tensor, extents)
        case "regroup" | "blocks":
            order = views.regrouping if name == "regroup" else views.block_order
            return views.Reordered(tensor, range(len(shape))[axis], order(shape[axis], value))
        case "scale" | "offset" if tensor.element_type.kind == "float":
            return views.recast(tensor, tensor.element_type, **{name: value})
    raise ValueError


def _sliced(tensor: Tensor, ranges: str) -> Tensor:
    for axis, text in enumerate(ranges.split(",")):
        ends = (int(end) if end.strip() else None for end in text.split(":"))
        start, stop, _ = slice(*ends).indices(tensor.shape[axis])
        if start >= stop and tensor.size:
            raise ValueError  # two empty slices would be equal
        if stop - start < tensor.shape[axis]:
            tensor = views.narrow(tensor, axis, start, stop)
    return tensor

"""Nested contents: made plain and free of cycles, then flattened into keyed items."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tensordiff._base import keys, limits
from tensordiff._base.errors import FormatError, LimitError
from tensordiff._tensor.tensor import ArrayTensor, Tensor

from .dump import Annotated, Fault, Item, Symbol

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, Symbol})
_LARGEST_INT = 1 << 4096
_LONG_LIST = 64
Path = tuple[Any, ...]


class Plain(list[Any]):
    """A list of plain values only, which is one entry."""


def is_plain(value: Any) -> bool:
    return type(value) in _SCALARS or type(value) is Plain


class Simplifier:
    """Turns any nest into dicts, lists, Annotated objects, Tensors and plain values.

    A container met twice is converted once, and one met inside itself becomes a marker.
    Subclasses say what other objects mean.
    """

    def __init__(self) -> None:
        self._done: dict[int, tuple[Any, Any, int]] = {}
        self._open: dict[int, int] = {}
        self._distinct = self._expanded = 0

    def simplify(self, value: Any) -> Any:
        if type(value) is int and abs(value) >= _LARGEST_INT:
            value = Symbol(hex(value))  # Python refuses to print such a number in decimal
        if (type(value) in _SCALARS and not _is_long_text(value)) or isinstance(value, Tensor):
            self._count(1, 1)
            return value
        if id(value) in self._done:
            _, result, weight = self._done[id(value)]
            self._count(1, weight)
            return result
        if id(value) in self._open:
            return Symbol(f"<cycle to depth {self._open[id(value)]}>")
        if len(self._open) >= limits.NESTING:
            raise LimitError(f"it is nested past the limit of {limits.NESTING} levels")
        self._open[id(value)], before = len(self._open), self._expanded
        try:
            result = self._convert(value)
        finally:
            del self._open[id(value)]
        weight = len(value) // 64 if _is_long_text(value) else 1
        self._count(weight, weight)
        # The value is kept too, so that its id is not given to another object.
        self._done[id(value)] = value, result, self._expanded - before
        return result

    def _count(self, distinct: int, expanded: int) -> None:
        self._distinct += distinct
        self._expanded += expanded
        if self._expanded > limits.SHARING_FREE_NODES + limits.SHARING_FACTOR * self._distinct:
            raise LimitError(
                f"its containers are shared over {limits.SHARING_FACTOR} times, past the limit"
            )

    def _convert(self, value: Any) -> Any:
        if type(value) in _SCALARS or isinstance(value, Fault):
            return value
        if isinstance(value, Annotated):
            return Annotated(self.simplify(value.data), self.mapping(value.attributes), value.label)
        if type(value) is dict:
            return self.mapping(value)
        if type(value) in (list, tuple, Plain):
            return self.sequence(value)
        if isinstance(value, np.ndarray) and not np.ma.isMaskedArray(value):
            if value.dtype.kind == "O":
                return self.simplify(value.tolist()) if value.size else empty_objects(value.shape)
            return ArrayTensor(np.asarray(value))
        if isinstance(value, np.generic):
            return plain_scalar(value)
        return self.foreign(value)

    def mapping(self, value: Mapping[Any, Any]) -> dict[Any, Any]:
        result: dict[Any, Any] = {}
        for key, child in value.items():
            name = self.simplify(key)
            if not is_plain(name):  # no text could stand for it, so it is compared as data
                name, child = Symbol(f"<item {len(result)}>"), {"key": key, "value": child}
            elif isinstance(name, list):
                name = Symbol(repr(tuple(name)))
            while name in result:
                name = Symbol(f"{name}#")
            result[name] = self.simplify(child)
        return result

    def sequence(self, value: Any) -> list[Any]:
        if len(value) > _LONG_LIST and _are_ordinary_numbers(value):
            self._count(len(value), len(value))
            return Plain(value)
        children = [self.simplify(child) for child in value]
        return Plain(children) if all(map(is_plain, children)) else children

    def unordered(self, members: Any) -> list[Any]:
        return self.sequence(sorted(self.sequence(members), key=repr))

    def foreign(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return self.mapping(value)
        if isinstance(value, list | tuple):
            return self.sequence(value)
        return Fault(f"cannot compare a value of type {type(value).__name__}")


def _are_ordinary_numbers(values: Any) -> bool:
    kinds = set(map(type, values))
    if int in kinds:
        whole = [value for value in values if type(value) is int]
        if max(map(abs, whole)) >= _LARGEST_INT:
            return False
    return kinds <= {bool, int, float}


def _is_long_text(value: Any) -> bool:
    return isinstance(value, str | bytes) and len(value) > 256


def empty_objects(shape: tuple[int, ...]) -> Symbol:
    return Symbol(f"<empty object array {list(shape)}>")


def plain_scalar(scalar: np.generic) -> Any:
    if isinstance(scalar, np.void):
        return ArrayTensor(np.asarray(scalar))
    value = scalar.item()
    exact = type(value) in _SCALARS and scalar.dtype.kind not in "mM"
    return value if exact else Symbol(repr(scalar))


def flatten(
    root: Any, prefix: str, file: str | None, branches: dict[str, str]
) -> Iterator[tuple[Item, Path]]:
    """The leaves of a simplified nest in order, each with the path that led to it."""
    pending: list[tuple[Any, str, Path, str | None]] = [(root, "", (), None)]
    while pending:
        node, inner, path, owner = pending.pop()
        if len(path) > 2 * limits.NESTING:
            raise FormatError(f"it is nested past the limit of {limits.NESTING} levels")
        key = keys.join(prefix, inner)
        if isinstance(node, Annotated):
            if owner is None and isinstance(node.data, dict | list):
                branches[key] = node.label
            pending.extend(_children(node.attributes, inner, path, key if owner is None else owner))
            pending.append((node.data, inner, path, owner))
        elif type(node) in (dict, list) and (node or not path):
            if owner is None:
                branches.setdefault(key, f"{type(node).__name__} of {len(node):,}")
            pending.extend(_children(node, inner, path, owner))
        else:
            yield Item(key or keys.BARE_KEY, node, file, inner, owner), path


def _children(
    node: Any, inner: str, path: Path, owner: str | None
) -> list[tuple[Any, str, Path, str | None]]:
    pairs = node.items() if isinstance(node, dict) else enumerate(node)
    start = f"{inner}/" if path else ""
    return [(child, f"{start}{name}", (*path, name), owner) for name, child in pairs][::-1]

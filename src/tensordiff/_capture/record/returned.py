"""What the objects that a module returns hold: caches, distributions and ordinary objects."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterator, Mapping
from functools import cached_property
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

from tensordiff._conventions import torch_objects as names

from .leaves import is_array, is_cache, is_plain
from .nests import children_of

Leaves = list[tuple[str, Any]]
_MOST_DEPTH = 12


def leaves_of(key: str, value: Any, is_result: bool) -> Leaves:
    """By their keys. What cannot be opened is a leaf itself.

    Only the model's own result has its caches opened, since some models return the same one from
    every layer, and its objects' plain attributes kept.
    """
    return _Opening(is_result).leaves(key, value)


def attached_to(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Arrays that were set on a nest's tensors, as a float8 scale is, or on its dataclasses."""
    children = children_of(value) or {}
    is_a_tensor = type(value) is getattr(sys.modules.get("torch"), "Tensor", None)
    if is_a_tensor or dataclasses.is_dataclass(value):
        attributes = _attributes_of(value).items()
        yield from ((f"{key}/{n}", x) for n, x in attributes if n not in children and is_array(x))
    for name, child in children.items():
        yield from attached_to(f"{key}/{name}", child)


class _Opening:
    def __init__(self, is_result: bool) -> None:
        self._is_result = is_result
        self._above: list[int] = []

    def leaves(self, key: str, value: Any) -> Leaves:
        if value is None or id(value) in self._above:
            return []
        if is_array(value) or is_plain(value) or len(self._above) >= _MOST_DEPTH:
            return [(key, value)]
        self._above.append(id(value))
        try:
            return self._opened(key, value)
        finally:
            self._above.pop()

    def _opened(self, key: str, value: Any) -> Leaves:
        if (children := children_of(value)) is not None:
            return self._below(key, children)
        if is_cache(value):
            state = _state_of_cache(value) if self._is_result else {}
            found = self._below(_key_of_cache(key, value), state)
            has_layers = any(type(name) is int for name in state)
            return [(name, leaf) for name, leaf in found if _is_state(leaf, has_layers)]
        if _is_a(value, "torch.distributions", "Distribution", "Transform") and not _is_code(value):
            return self._below(key, {"class": type(value).__name__, **_parameters_of(value)})
        found = [] if _is_code(value) else self._below(key, _data_of(value))
        arrays = [(name, leaf) for name, leaf in found if is_array(leaf)]
        if not arrays:  # whatever it stands for is out of sight
            return [(key, value)]
        return found if self._is_result else arrays

    def _below(self, key: str, children: Mapping[Any, Any]) -> Leaves:
        return [
            leaf
            for at, (name, child) in enumerate(children.items())
            for leaf in self.leaves(f"{key}/{name if is_plain(name) else at}", child)
        ]


def _is_a(value: Any, library: str, *classes: str) -> bool:
    found = sys.modules.get(library)
    return bool(found) and isinstance(value, tuple(getattr(found, name) for name in classes))


def _is_code(value: Any) -> bool:
    """A closure is not: it may hold anything."""
    if isinstance(value, FunctionType):
        return not value.__closure__
    is_module = any(_is_a(value, library, "Module") for library in ("torch.nn", "flax.nnx"))
    is_model = is_module and not is_cache(value)
    return is_model or isinstance(value, type | ModuleType | BuiltinFunctionType)


def _attributes_of(value: Any) -> dict[str, Any]:
    slots = (
        name
        for kind in reversed(type(value).__mro__)
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if isinstance(member, MemberDescriptorType)
    )
    return {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})


def _data_of(value: Any) -> dict[str, Any]:
    return {
        name: held
        for name, held in _attributes_of(value).items()
        if not (_is_code(held) or isinstance(getattr(type(value), name, None), cached_property))
    }


def _parameters_of(distribution: Any) -> dict[str, Any]:
    """Those that it was made with, whatever has been asked of it since."""
    lazy = sys.modules["torch.distributions"].utils.lazy_property
    attributes, found = _data_of(distribution), dict[str, Any]()
    if type(distribution).__name__ != names.INVERSE_TRANSFORM:
        attributes.pop(names.INVERSE, None)
    # Alternatives such as `probs` and `logits` are all lazy, and the given one is set first.
    awaits_choice = (
        names.SET_LAST_BY_A_DISTRIBUTION in attributes and names.CHOLESKY_FACTOR not in attributes
    )
    for name, held in attributes.items():
        awaits_choice &= name != names.SET_LAST_BY_A_DISTRIBUTION
        if isinstance(getattr(type(distribution), name, None), lazy):
            if not awaits_choice:
                continue
            awaits_choice = False
        if name not in names.DISTRIBUTION_BOOKKEEPING:
            found.setdefault(name.removeprefix(names.UNBROADCAST).lstrip("_"), held)
    return found


def _key_of_cache(key: str, cache: Any) -> str:
    above, _, field = key.rpartition("/")
    is_theirs = any(kind.__module__.startswith(names.CACHE_LIBRARY) for kind in type(cache).__mro__)
    return f"{above}/{names.CACHE_FIELD}" if is_theirs and field == names.NEW_CACHE_FIELD else key


def _state_of_cache(cache: Any) -> dict[Any, Any]:
    """A layer's keys and values come under 0 and 1, and its cross-attention's under 2 and 3."""
    attributes, state = _own_state(cache), dict[Any, Any]()
    if all(is_cache(attributes.get(name)) for name in names.CACHE_HALVES):
        for half, name in enumerate(names.CACHE_HALVES):
            for layer, held in _state_of_cache(attributes.pop(name)).items():
                if isinstance(layer, int):
                    state.setdefault(layer, {}).update(_renumbered(held, name, 2 * half))
                else:
                    state.setdefault(name, {})[layer] = held
        return state | attributes
    return dict(enumerate(_layers_taken_from(attributes))) | attributes


def _renumbered(layer: Mapping[Any, Any], half: str, first: int) -> dict[Any, Any]:
    if not first:
        return dict(layer)
    return {
        first + name if isinstance(name, int) else f"{half}/{name}": held
        for name, held in layer.items()
    }


def _layers_taken_from(attributes: dict[str, Any]) -> Iterator[dict[Any, Any]]:
    if all(isinstance(attributes.get(name), list) for name in names.CACHE_LISTS):
        keys, values = map(attributes.pop, names.CACHE_LISTS)
        yield from (dict(enumerate(pair)) for pair in zip(keys, values, strict=False))
    elif isinstance(attributes.get(names.CACHE_LAYERS), list):
        for layer in attributes.pop(names.CACHE_LAYERS):
            state: dict[Any, Any] = {0: layer} if is_array(layer) else _own_state(layer)
            places = enumerate(names.CACHE_LAYER_FIELDS)
            yield {at: state.pop(name) for at, name in places if name in state} | state


def _own_state(value: Any) -> dict[Any, Any]:
    state = children_of(value) or _data_of(value)
    if _is_a(value, "torch.nn", "Module"):  # its buffers repeat what its lists hold
        return {name: held for name, held in state.items() if name != "_buffers"}
    return state


def _is_state(leaf: Any, has_layers: bool) -> bool:
    """As against placeholders; and in transformers' layout, flags that vary with its release."""
    shape = tuple(getattr(leaf, "shape", ())) if is_array(leaf) else ()
    is_float = "float" in str(getattr(leaf, "dtype", ""))
    return len(shape) >= (2 if has_layers and not is_float else 1) and 0 not in shape

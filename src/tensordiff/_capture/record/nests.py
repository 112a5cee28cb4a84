"""The arguments and results of a call, leaf by leaf."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

Visit = Callable[[str, Any], Any]  # from a leaf's key and value to the value that takes its place


def visited(key: str, value: Any, visit: Visit) -> Any:
    """The nest with its leaves replaced. Where none is, it is the very same object."""
    children = children_of(value)
    if children is None:
        return visit(key, value)
    new = {name: visited(f"{key}/{name}", child, visit) for name, child in children.items()}
    changed = {name: child for name, child in new.items() if child is not children[name]}
    if not changed:
        return value
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(new.values())
    rebuilt = copy.copy(value)
    for name, child in changed.items():
        if isinstance(value, Mapping | list):
            rebuilt[name] = child
        else:
            object.__setattr__(rebuilt, name, child)
    return rebuilt


def children_of(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def visited_arguments(
    key: str, args: tuple[Any, ...], kwargs: dict[str, Any], visit: Visit
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The first argument has the key itself, and the others their place or name below it."""
    new_args = [visited(f"{key}/{at}" if at else key, arg, visit) for at, arg in enumerate(args)]
    new_kwargs = {name: visited(f"{key}/{name}", kwargs[name], visit) for name in sorted(kwargs)}
    return tuple(new_args), {name: new_kwargs[name] for name in kwargs}

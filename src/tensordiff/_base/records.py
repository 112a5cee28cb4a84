"""Frozen dataclasses that are quick to define and to make.

`@dataclass(frozen=True, slots=True)` compiles six methods for each class, which adds up to much of
the start-up time, and its constructor looks up each field by name. Here only the constructor is
compiled, and the classes share the rest.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar, dataclass_transform

Class = TypeVar("Class", bound=type)


@dataclass_transform(frozen_default=True)
def record(cls: Class) -> Class:
    """For a class with no base, whose defaults are plain values."""
    own_doc, cls.__doc__ = cls.__doc__, cls.__doc__ or cls.__name__  # or one would be derived
    made: Any = dataclasses.dataclass(init=False, repr=False, eq=False, slots=True)(cls)
    made.__doc__ = own_doc
    made.__dataclass_params__.frozen = made.__dataclass_params__.eq = True
    made.__init__ = _constructor(made)
    for name, method in _SHARED.items():
        if name not in vars(made):
            setattr(made, name, method)
    return made  # type: ignore[no-any-return]


def _constructor(cls: Any) -> Callable[..., None]:
    fields = dataclasses.fields(cls)
    scope = {f"set_{field.name}": getattr(cls, field.name).__set__ for field in fields}
    names = ", ".join(field.name for field in fields)
    body = "; ".join(f"set_{field.name}(self, {field.name})" for field in fields)
    exec(f"def __init__(self, {names}): {body}", scope)
    function: Any = scope["__init__"]
    function.__qualname__ = f"{cls.__qualname__}.__init__"
    function.__annotations__ = {field.name: field.type for field in fields}
    defaults = (field.default for field in fields)
    function.__defaults__ = tuple(each for each in defaults if each is not dataclasses.MISSING)
    return function  # type: ignore[no-any-return]


def _values(self: Any) -> tuple[Any, ...]:
    return tuple([getattr(self, name) for name in self.__dataclass_fields__])


def _equals(self: Any, other: Any) -> Any:
    return _values(self) == _values(other) if type(self) is type(other) else NotImplemented


def _shown(self: Any) -> str:
    fields = (f"{name}={getattr(self, name)!r}" for name in self.__dataclass_fields__)
    return f"{type(self).__qualname__}({', '.join(fields)})"


def _refuse(self: Any, name: str, *value: Any) -> None:
    raise dataclasses.FrozenInstanceError(f"cannot change the field {name!r}")


_SHARED: dict[str, Callable[..., Any]] = {
    "__eq__": _equals,
    "__hash__": lambda self: hash(_values(self)),
    "__repr__": _shown,
    "__setattr__": _refuse,
    "__delattr__": _refuse,
    "__reduce__": lambda self: (type(self), _values(self)),
}

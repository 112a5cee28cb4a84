"""Frozen dataclasses and named tuples that are quick to define.

The standard library compiles several methods for each such class, and each annotation of a named
tuple. Over a hundred classes, that was a third of the start-up time. Here the classes share their
methods, and each compiles only its constructor, when that is first needed.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from operator import itemgetter
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, dataclass_transform

__all__ = ["NamedTuple", "record"]

Class = TypeVar("Class", bound=type)
# What CPython's own named tuples read their fields with; a property takes twice as long.
_tuplegetter: Any = getattr(collections, "_tuplegetter", None)


class _OnFirstUse:
    """Stands for a method until it is looked up, and then puts that in its own place."""

    def __init__(self, cls: type, name: str, make: Callable[[Any], Any]) -> None:
        self._cls, self._name, self._make = cls, name, make

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        setattr(self._cls, self._name, method := self._make(self._cls))
        return method.__get__(instance, owner)


def _compiled(cls: type, name: str, fields: Sequence[str], body: str, **scope: Any) -> Any:
    exec(f"def {name}(_self, {', '.join(fields)}): {body}", scope)
    function = scope[name]
    function.__qualname__ = f"{cls.__qualname__}.{name}"
    function.__annotations__ = {field: cls.__annotations__[field] for field in fields}
    return function


def _shown(self: Any) -> str:
    names = self._fields if isinstance(self, _Fields) else _names(self.__class__, "repr")
    fields = (f"{name}={getattr(self, name)!r}" for name in names)
    return f"{type(self).__qualname__}({', '.join(fields)})"


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def record(cls: Class) -> Class:
    """As `dataclass(frozen=True, slots=True)`, for a class that inherits no fields.

    Every field is an argument, and `__post_init__` is not called.
    """
    own_doc, cls.__doc__ = cls.__doc__, cls.__doc__ or cls.__name__  # or one would be derived
    made: Any = dataclasses.dataclass(init=False, repr=False, eq=False, slots=True)(cls)
    made.__doc__ = own_doc
    made.__dataclass_params__.frozen = made.__dataclass_params__.eq = True
    made.__init__ = _OnFirstUse(made, "__init__", _init_of)
    for name, method in _OF_RECORDS.items():
        if name not in vars(made):
            setattr(made, name, method)
    return made


def _init_of(cls: Any) -> Any:
    """It sets the slots directly, which is twice as quick as `object.__setattr__`."""
    missing = dataclasses.MISSING
    scope: dict[str, Any] = {"_missing": missing}
    statements, defaults = [], []
    for field in dataclasses.fields(cls):
        name = value = field.name
        scope[f"_set_{name}"] = getattr(cls, name).__set__
        if field.default_factory is not missing:
            scope[f"_make_{name}"] = field.default_factory
            value = f"_make_{name}() if {name} is _missing else {name}"
        if field.default is not missing or field.default_factory is not missing:
            defaults.append(field.default)
        statements.append(f"_set_{name}(_self, {value})")
    function = _compiled(cls, "__init__", cls.__match_args__, "; ".join(statements), **scope)
    function.__defaults__ = tuple(defaults)
    return function


@cache
def _names(cls: Any, use: str) -> tuple[str, ...]:
    """Of the fields that take part in `init`, `compare` or `repr`."""
    return tuple(field.name for field in dataclasses.fields(cls) if getattr(field, use))


def _values(self: Any, use: str = "compare") -> tuple[Any, ...]:
    return tuple([getattr(self, name) for name in _names(self.__class__, use)])


def _equals(self: Any, other: Any) -> Any:
    return _values(self) == _values(other) if type(self) is type(other) else NotImplemented


def _refuse(self: Any, name: str, *value: Any) -> None:
    raise dataclasses.FrozenInstanceError(f"cannot change the field {name!r}")


_OF_RECORDS: dict[str, Callable[..., Any]] = {
    "__eq__": _equals,
    "__hash__": lambda self: hash(_values(self)),
    "__repr__": _shown,
    "__setattr__": _refuse,
    "__delattr__": _refuse,
    "__reduce__": lambda self: (type(self), _values(self, "init")),
}


class _Fields(tuple[Any, ...]):
    """What all named tuples share."""

    __slots__ = ()
    _fields: ClassVar[tuple[str, ...]]
    __repr__ = _shown

    @classmethod
    def _make(cls, values: Iterable[Any]) -> Any:
        return cls(*values)

    def _replace(self, /, **changes: Any) -> Any:
        changed = tuple.__new__(type(self), map(changes.pop, self._fields, self))
        if changes:
            raise ValueError(f"{type(self).__name__} has no field {next(iter(changes))!r}")
        return changed

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))

    def __getnewargs__(self) -> tuple[Any, ...]:
        return tuple(self)


def _new_of(cls: Any) -> Any:
    body = f"return _new(_self, ({', '.join(cls._fields)},))"
    function = _compiled(cls, "__new__", cls._fields, body, _new=tuple.__new__)
    function.__defaults__ = tuple(cls._field_defaults.values())
    return staticmethod(function)


def _getter(place: int) -> Any:
    return property(itemgetter(place)) if _tuplegetter is None else _tuplegetter(place, None)


class _NamedTupleType(type):
    def __new__(cls, name: str, bases: tuple[type, ...], body: dict[str, Any]) -> Any:
        if not bases:
            return super().__new__(cls, name, bases, body)
        made: Any = type(name, (_Fields,), {**body, "__slots__": ()})
        for listing in ("_fields", "__match_args__"):
            setattr(made, listing, tuple(made.__annotations__))
        made._field_defaults = {field: body[field] for field in made._fields if field in body}
        for place, field in enumerate(made._fields):
            setattr(made, field, _getter(place))
        made.__new__ = _OnFirstUse(made, "__new__", _new_of)
        return made


if TYPE_CHECKING:
    from typing import NamedTuple
else:

    class NamedTuple(metaclass=_NamedTupleType):
        """As `typing.NamedTuple`, whose rules mypy holds these classes to."""

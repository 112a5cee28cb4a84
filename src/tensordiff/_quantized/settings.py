"""A quantizer's settings, each read as the type that it must have."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from tensordiff._base.errors import FormatError

_LONGEST_QUOTE = 60  # characters of a wrong value, in a message


class Settings(Mapping[str, Any]):
    """A setting that is absent or null is None, or empty. One of a wrong type is a FormatError."""

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        self._values = values or {}

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def whole(self, name: str) -> int | None:
        value = self.get(name)
        if value is not None and not _is_whole(value):
            raise self._wrong(name, "a whole number")
        return None if value is None else int(value)

    def block(self, name: str) -> tuple[int, int] | None:
        match value := self.get(name):
            case None:
                return None
            case [height, width] if all(map(_is_whole, value)):
                return int(height), int(width)
        raise self._wrong(name, "two whole numbers")

    def flag(self, name: str) -> bool | None:
        value = self.get(name)
        if value not in (None, True, False):
            raise self._wrong(name, "true or false")
        return None if value is None else bool(value)

    def text(self, name: str) -> str | None:
        value = self.get(name)
        if not isinstance(value, str | None):
            raise self._wrong(name, "a string")
        return value

    def names(self, name: str) -> list[str]:
        """One name may stand for a list of it."""
        value = self.get(name)
        names = [] if value is None else [value] if isinstance(value, str) else value
        if not isinstance(names, list) or not all(isinstance(each, str) for each in names):
            raise self._wrong(name, "a list of names")
        return names

    def table(self, name: str) -> Settings:
        value = self.get(name)
        if not isinstance(value, Mapping | None):
            raise self._wrong(name, "a table of settings")
        return Settings(value)

    def tables(self, name: str) -> dict[str, Settings]:
        outer = self.table(name)
        return {key: outer.table(key) for key in outer}

    def _wrong(self, name: str, wanted: str) -> FormatError:
        quoted = json.dumps(self[name])[:_LONGEST_QUOTE]
        return FormatError(f"its config says {name} = {quoted}, which is not {wanted}")


def _is_whole(value: Any) -> bool:
    return type(value) is int or (type(value) is float and value.is_integer())

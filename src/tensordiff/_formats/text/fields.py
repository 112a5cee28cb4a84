"""Nested records as flat ones."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tensordiff._base import keys, limits
from tensordiff._base.errors import LimitError


def fields_of(value: Any, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Each leaf under its path. A list of plain values is one, and a null or empty one is none."""
    if depth > limits.NESTING:
        raise LimitError(f"it is nested past the limit of {limits.NESTING} levels")
    if isinstance(value, list) and any(isinstance(child, dict) for child in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for name, child in value.items():
            yield from fields_of(child, keys.join(prefix, str(name)), depth + 1)
    elif value is not None and value != []:
        yield prefix, value

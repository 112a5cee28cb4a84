"""The names by which a recording says that a value's own operation is coarser than float32."""

from __future__ import annotations

from collections.abc import Iterable

_FINEST_FIRST = ("float16", "bfloat16", "int8", "int6", "float8", "int5", "int4", "int3", "int2")


def of_bits(bits: int) -> str:
    """For integer codes. A width with no name of its own gets the nearest."""
    return "int8" if bits >= 7 else f"int{max(bits, 2)}"


def coarsest(names: Iterable[str | None]) -> str | None:
    return max(filter(None, names), key=_FINEST_FIRST.index, default=None)


def field(name: str | None) -> dict[str, str]:
    return {"precision": name} if name else {}

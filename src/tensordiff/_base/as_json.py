"""Results as strict JSON values."""

from __future__ import annotations

import math
from typing import Any

_AS_IS = frozenset({type(None), bool, int, str})


def as_json(value: Any) -> Any:
    kind = type(value)
    if kind in _AS_IS:
        return value
    if kind is float:
        return value if math.isfinite(value) else str(value)
    if isinstance(value, list | tuple):
        return [as_json(child) for child in value]
    if isinstance(value, dict):
        return {str(key): as_json(child) for key, child in value.items()}
    if hasattr(kind, "__dataclass_fields__"):
        names = (name for name in kind.__dataclass_fields__ if not name.startswith("_"))
        return {name: as_json(getattr(value, name)) for name in names}
    return repr(value) if isinstance(value, bytes) else str(value)

"""Long plain values as a fingerprint keeps them: by their digest."""

from __future__ import annotations

import json
from typing import Any

from .dump import Symbol

_LONGEST_LIST = 128
_LONGEST_TABLE = 256  # keys; a config has fewer, and a vocabulary more
_LONGEST_TEXT = 1 << 14  # characters or bytes


def abridged(value: Any) -> Any:
    """The value with each long part replaced by a text that only an equal part gives."""
    if isinstance(value, list):
        return _digest(value) if len(value) > _LONGEST_LIST else [abridged(v) for v in value]
    if isinstance(value, dict):
        if len(value) > _LONGEST_TABLE:
            return _digest(sorted(value.items()))
        return {key: abridged(child) for key, child in value.items()}
    return (
        _digest(value) if isinstance(value, str | bytes) and len(value) > _LONGEST_TEXT else value
    )


def _digest(value: Any) -> Symbol:
    import hashlib

    text = json.dumps(value, sort_keys=True, default=repr)
    return Symbol(f"<{len(value):,} long, SHA-256 {hashlib.sha256(text.encode()).hexdigest()}>")


def holds_a_digest(value: Any) -> bool:
    if isinstance(value, list):
        return len(value) <= _LONGEST_LIST and any(map(holds_a_digest, value))
    return isinstance(value, Symbol) and " long, SHA-256 " in value

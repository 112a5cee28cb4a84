"""The optional C extensions."""

from __future__ import annotations

import importlib
from typing import Any


def extension(name: str) -> Any:
    """The module; or None, where the install had no compiler."""
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


MOVES = extension("tensordiff._tensor._moves")

"""The diff for tensor dumps."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._api import compare, compare_models, dump, fingerprint, hist, load, record, replay
    from ._base.errors import TensorDiffError, TensorDiffWarning
    from ._model.results import Entry, Report
    from ._tensor.tensor import Tensor

__version__ = "0.2.0"
__all__ = [
    "Entry",
    "Report",
    "Tensor",
    "TensorDiffError",
    "TensorDiffWarning",
    "compare",
    "compare_models",
    "dump",
    "fingerprint",
    "hist",
    "load",
    "record",
    "replay",
]

_HOMES = {
    "Entry": "._model.results",
    "Report": "._model.results",
    "Tensor": "._tensor.tensor",
    "TensorDiffError": "._base.errors",
    "TensorDiffWarning": "._base.errors",
}


def __getattr__(name: str) -> Any:
    # Imported on first use: pytest loads this package at every start, and NumPy takes a while.
    if name in ("testing", "plugins"):
        return importlib.import_module(f".{name}", __name__)
    if name not in __all__:
        raise AttributeError(f"module 'tensordiff' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES.get(name, "._api"), __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

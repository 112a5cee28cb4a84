"""The diff for tensor dumps."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._api import (
        Entry,
        Report,
        Tensor,
        TensorDiffError,
        TensorDiffWarning,
        compare,
        compare_models,
        dump,
        fingerprint,
        hist,
        load,
        record,
        replay,
    )

__version__ = "0.3.0"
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


def __getattr__(name: str) -> Any:
    # Imported on first use: pytest loads this package at every start, and NumPy takes a while.
    if name == "testing":
        import tensordiff.testing

        return tensordiff.testing
    if name == "plugins":
        import tensordiff.plugins

        return tensordiff.plugins
    if name not in __all__:
        raise AttributeError(f"module 'tensordiff' has no attribute {name!r}")
    from . import _api

    return getattr(_api, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

"""The result of `peek`."""

from __future__ import annotations

from collections.abc import Mapping, Set
from typing import Any

from tensordiff._base.as_json import as_json
from tensordiff._base.records import record
from tensordiff._outcome.notices import Skipped

from .comparison import SCHEMA_VERSION
from .results import Side


@record
class Profile:
    """One tensor's values. Range, mean and std cover the finite ones."""

    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    nan: int
    inf: int
    zeros: int
    histogram: tuple[int, ...] = ()
    crc32: str | None = None


@record
class Listed:
    side: Side
    nbytes: int | None = None
    stats: Profile | None = None
    error: str | None = None

    def to_dict(self) -> dict[str, Any]:
        fields = self.side.to_dict(unreadable=self.error is not None)
        extras = {"nbytes": self.nbytes, "stats": as_json(self.stats), "error": self.error}
        return fields | {name: value for name, value in extras.items() if value is not None}


@record
class Peak:
    """The largest finite magnitude in a tensor, and the largest that its dtype holds."""

    key: str
    largest: float
    dtype: str
    limit: float


@record
class FirstNonfinite:
    """The first value of a recording with NaN or infinity that is no mask."""

    key: str
    module: str | None  # whose own code made it; None if it came from outside the model
    nan: int
    inf: int
    nearest_overflow: tuple[Peak, ...]  # of the values before it, the nearest first
    _is_an_input: bool = False
    _has_read_all: bool = True  # that came before it


@record
class Listing:
    name: str
    entries: tuple[Listed, ...]
    branches: Mapping[str, str]  # what kind of container a key's prefix is
    unordered_files: Set[str]  # the order of their keys means nothing
    metadata: Mapping[str, str]
    skipped: tuple[Skipped, ...]
    warnings: tuple[str, ...]
    left_out: Mapping[str, int]
    has_stats: bool = False
    first_nonfinite: FirstNonfinite | None = None

    def to_dict(self) -> dict[str, Any]:
        names = ["skipped", "warnings", "left_out", "metadata"]
        names += ["first_nonfinite"] if self.has_stats else []
        return {
            "schema_version": SCHEMA_VERSION,
            "entries": [entry.to_dict() for entry in self.entries],
            **{name: as_json(getattr(self, name)) for name in names},
        }

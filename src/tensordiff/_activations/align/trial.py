"""What the matching is told of a pair that it proposed."""

from __future__ import annotations

from typing import NamedTuple


class Trial(NamedTuple):
    """How a proposed pair was judged. The errors are those of its rows."""

    passed: bool
    median: float
    worst: float
    is_nonfinite: bool  # where the other side is not

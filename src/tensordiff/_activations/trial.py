"""How a pair came out when it was judged on trial, before it was known which pairs stand."""

from __future__ import annotations

from typing import NamedTuple


class Trial(NamedTuple):
    """The errors are those of its rows, and infinite where it has none."""

    passed: bool
    median: float
    worst: float
    is_nonfinite: bool = False  # where the other side is not
    is_gross: bool = False  # it is so unlike that it may be another quantity
    unit: float = 0.0  # of its rounding

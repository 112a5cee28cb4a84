"""A key with what each side holds under it."""

from __future__ import annotations

from typing import NamedTuple

from .._core.dump import Item
from .._core.options import Policy
from .._core.results import Finding
from .._core.tensor import Tensor

SIDES = ("expected", "actual")
Items = dict[str, Item]  # by current name; each Item keeps its original key


class Owners(NamedTuple):
    """For a tensor joined from shards: which of `ranks` each element came from."""

    side: str
    ranks: tuple[str, ...]
    numbers: Tensor


class Pair(NamedTuple):
    key: str
    expected: Item | None
    actual: Item | None
    policy: Policy = Policy()
    notes: tuple[Finding, ...] = ()
    has_own_tolerance: bool = False  # from a rule, which outranks --trace and the logits gates
    # When present, each of these is judged in place of the pair, and the worst stands for all.
    by_rank: tuple[tuple[str, Pair], ...] = ()
    owners: tuple[Owners, ...] = ()

    @property
    def items(self) -> list[Item]:
        return [item for item in (self.expected, self.actual) if item]

    @property
    def names(self) -> set[str]:
        return {self.key, *(item.key for item in self.items)}

    @property
    def tensors(self) -> tuple[Tensor, Tensor] | None:
        if self.expected is None or self.actual is None:
            return None
        expected, actual = self.expected.leaf, self.actual.leaf
        both = isinstance(expected, Tensor) and isinstance(actual, Tensor)
        return (expected, actual) if both else None

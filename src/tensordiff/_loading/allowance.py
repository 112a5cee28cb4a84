"""Keeps a small input from standing for more data than could ever be read."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from tensordiff._base import limits
from tensordiff._base.errors import LimitError, TensorDiffError
from tensordiff._formats.interface import Contents
from tensordiff._model.dump import Annotated
from tensordiff._storage.folders import Found
from tensordiff._storage.spool import Spool
from tensordiff._tensor.source import Source
from tensordiff._tensor.tensor import HollowTensor, Tensor
from tensordiff._tensor.views import View


class Allowance:
    """What all the files of one input may ask for together, archives within it included."""

    def __init__(self, found: Source | list[Found]) -> None:
        self._only_file = found if isinstance(found, Source) else None
        sources = [found] if isinstance(found, Source) else [file.source for file in found]
        self._stored_bytes = sum(source.size for source in sources if source)
        self._spent = 0
        self.spool = Spool(self._stored_bytes)

    def spend(self, contents: Contents) -> None:
        """Raises if its tensors do not fit; they then cost nothing."""
        total = self._spent + _cost(contents.root, {})
        if total > self._limit and self._only_file:
            self._stored_bytes += _size_of_claims(self._only_file, contents)
        if total > self._limit:
            raise LimitError(
                f"an input of {self._stored_bytes:,} bytes describes {total:,} bytes of tensors,"
                " past the limit"
            )
        self._spent = total

    @property
    def _limit(self) -> int:
        return limits.FREE_BYTES + limits.INFLATION * self._stored_bytes


def _size_of_claims(file: Source, contents: Contents) -> int:
    """An index is small, and the shards that it names are part of the input."""
    sizes = {}
    for name in set(contents.claims):
        with suppress(TensorDiffError, OSError):  # the reader has reported it
            shard = file.sibling(name)
            sizes[shard.name] = shard.size
    return sum(sizes.values())


def _cost(value: Any, known: dict[int, int], depth: int = 0) -> int:
    """The bytes of all tensors in a nest. Cycles and deep nests are refused later."""
    if isinstance(value, Tensor):
        if value.is_fingerprint or isinstance(value, HollowTensor):
            return 0  # no values are read
        # A view may repeat its storage. That needs no decoding, so an element counts as one byte.
        return value.size if isinstance(value, View) else value.nbytes
    if not isinstance(value, dict | list | Annotated) or depth > 2 * limits.NESTING:
        return 0
    if id(value) not in known:
        known[id(value)] = total = 0
        for child in value.values() if isinstance(value, dict) else value:
            if type(child) not in (int, float, str):  # lists of these can be very long
                total += _cost(child, known, depth + 1)
        known[id(value)] = total
    return known[id(value)]

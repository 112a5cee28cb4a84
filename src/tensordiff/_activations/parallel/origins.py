"""Where a joined value came from, and which of its parts are off."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tensordiff._activations.limits import unit_of
from tensordiff._base.errors import FormatError
from tensordiff._kernel.rows import ANY_FILL
from tensordiff._model.pair import Pair
from tensordiff._pairing.shards.assemble import filled
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import Tensor, value_chunks

from .ways import Way, gap

_UNITS_BETWEEN_REPLICAS = 4.0  # of rounding


class Origin(NamedTuple):
    noun: str  # the plural for its parts
    names: Sequence[str]
    pieces: Sequence[Tensor]
    way: Way
    joined: Tensor
    partner: Tensor | None  # in the other run, where it was known before the pairing

    @property
    def numbers(self) -> Tensor:
        """For each element of a value that was joined on an axis, the number of its part."""
        found = self.way.applied([filled(piece, at) for at, piece in enumerate(self.pieces)])
        assert found
        return found

    def parts_off(self, partner: Tensor, limit: float) -> list[str]:
        """Those whose relative error is past the limit. A sum does not tell."""
        if self.way.kind == "sum" or partner.size != self.joined.size:
            return []
        try:
            errors = self._errors(partner)
        except (FormatError, OSError):
            return []
        least = min(limit, errors.max() / 2)  # a few bad rows may stay under it
        return [name for name, error in zip(self.names, errors, strict=True) if error > least]

    def _errors(self, partner: Tensor) -> Array:
        count = len(self.pieces)
        sums = np.zeros((2, count))
        if self.way.kind == "replicas":
            for at, piece in enumerate(self.pieces):
                for squares in _squares(piece, partner):
                    sums[:, at] += squares.sum(axis=1)
        else:
            chunks = zip(_squares(self.joined, partner), value_chunks(self.numbers), strict=True)
            for squares, numbers in chunks:
                sums += [np.bincount(numbers, each, count) for each in squares]
        with np.errstate(all="ignore"):
            errors: Array = np.sqrt(sums[0] / np.maximum(sums[1], 1e-300))
        return errors


def _squares(tensor: Tensor, partner: Tensor) -> Iterator[Array]:
    """A chunk at a time: those of the differences, and those of the partner."""
    for ours, theirs in zip(value_chunks(tensor), value_chunks(partner), strict=True):
        with np.errstate(all="ignore"):
            sizes = np.abs(theirs.astype(np.result_type(theirs, np.float64)))
            yield np.square([gap(ours, theirs), np.where(sizes < -ANY_FILL, sizes, 0.0)])


def with_reduced_values(pairs: Sequence[Pair], origins: Mapping[str, Origin]) -> list[Pair]:
    """Pairs the values before and after an all-reduce by name, where --align left one alone.

    In one process they are copies, which share a partner.
    """
    lone = {pair.actual.key: pair for pair in pairs if pair.actual and not pair.expected}
    sums = {key for key, origin in origins.items() if origin.way.kind == "sum"}
    found, taken = [], set()
    for pair in pairs:
        namesake = lone.get(pair.key) if pair.expected else None
        if namesake and pair.actual and not sums.isdisjoint((pair.key, pair.actual.key)):
            other = pair._replace(actual=namesake.actual, stands_for=None)
            if other.tensors and other.tensors[0].shape == other.tensors[1].shape:
                taken.add(namesake.key)
                pair = other
        found.append(pair)
    return [pair for pair in found if pair.expected or pair.key not in taken]


def agree_with_each_other(replicas: Sequence[Tensor]) -> bool:
    """To within rounding. For those that have no partner by which each could be judged."""
    element = replicas[0].element_type
    limit = (_UNITS_BETWEEN_REPLICAS * unit_of(element.eps)) ** 2 if element.inexact else 0.0
    try:
        return all(
            gaps.sum() <= limit * sizes.sum() and gaps.max() <= limit * sizes.max()
            for replica in replicas[1:]
            for gaps, sizes in _squares(replica, replicas[0])
        )
    except (FormatError, OSError):
        return False

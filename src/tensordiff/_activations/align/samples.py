"""Finds the values of two runs that resemble each other, from a few hundred elements of each."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tensordiff._kernel.rows import ANY_FILL
from tensordiff._tensor.boxes import Shape, c_strides
from tensordiff._tensor.digests import digest_of_tensors
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import Tensor

FARTHEST = 0.7  # unrelated values are at about 1.4
_SAMPLED, _READ_WHOLE, _NEAREST = 256, 1 << 20, 4
_FEW_DISTINCT = 8
_DISTANCES_AT_ONCE = 1 << 21


class Likeness(NamedTuple):
    """With the axes of one of the two in that order, their elements follow each other alike."""

    distance: float
    expected: int
    actual: int
    expected_axes: Shape = ()
    actual_axes: Shape = ()

    @property
    def is_turned(self) -> bool:
        return bool(self.expected_axes or self.actual_axes)


@lru_cache(maxsize=256)
def _orders(shape: Shape) -> list[Shape]:
    """Of its axes: the stored one, as `()`, and then the others."""
    long = [axis for axis, extent in enumerate(shape) if extent > 1]
    short = tuple(axis for axis in range(len(shape)) if axis not in long)
    moved = itertools.islice(itertools.permutations(long[-4:]), 1, None)
    return [(), *((*short, *long[:-4], *order) for order in moved)]


@lru_cache(maxsize=256)
def _places(shape: Shape) -> Array:
    """For each order of the axes, where the sampled elements are stored."""
    size = math.prod(shape)
    wanted = np.arange(size)
    if size > _SAMPLED:  # one from each stretch, at a place that follows no pattern
        within = np.random.default_rng(0).random(_SAMPLED)
        wanted = (
            ((np.arange(_SAMPLED) + within) * (size / _SAMPLED)).astype(np.int64).clip(0, size - 1)
        )
    strides, places = c_strides(shape), [wanted]
    for order in _orders(shape)[1:]:
        index = np.unravel_index(wanted, [shape[axis] for axis in order])
        places.append(np.array([strides[axis] for axis in order]) @ np.stack(index))
    return np.stack(places)


def _samples(tensor: Tensor, orders: slice) -> Array:
    places = _places(tensor.shape)[orders]
    if tensor.size <= _READ_WHOLE:
        stored = tensor.read(0, tensor.size)[places]
    else:
        stored = tensor.read_runs(places.ravel(), 1).reshape(places.shape)
    with np.errstate(all="ignore"):
        values = tensor.element_type.decode(stored).real.astype(np.float64)
        values = np.where((values > ANY_FILL) & (values < 1e100), values, 0.0)
    # The root keeps a few huge activations from deciding alone.
    return np.copysign(np.sqrt(np.abs(values)), values)


class Run:
    """A side's tensors. Of exact copies, only the first takes part in the search."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors
        self.originals: list[int] = []  # for each, the first of its copies
        self.samples: dict[int, Array] = {}  # of the originals

        firsts: dict[int, int] = {}
        alike: dict[object, dict[str, int] | int] = {}
        for at, tensor in enumerate(tensors):
            if id(tensor) not in firsts:
                firsts[id(tensor)] = self._original(at, alike)
            self.originals.append(firsts[id(tensor)])
        # A mask or a tensor of zeros resembles others by chance.
        self.telling = {at for at, s in self.samples.items() if len(np.unique(s)) >= _FEW_DISTINCT}

    def _original(self, at: int, alike: dict[object, dict[str, int] | int]) -> int:
        tensor = self.tensors[at]
        sample = _samples(tensor, slice(1))[0]
        looks = tensor.shape, tensor.dtype, hash(sample.tobytes())
        known = alike.setdefault(looks, at)
        if known != at:  # only now is it worth reading them whole
            if isinstance(known, int):
                known = alike[looks] = {digest_of_tensors([self.tensors[known]]): known}
            if (original := known.setdefault(digest_of_tensors([tensor]), at)) != at:
                return original
        self.samples[at] = sample
        return at

    def groups(self) -> dict[tuple[int, bool], list[int]]:
        found: dict[tuple[int, bool], list[int]] = {}
        for at in self.samples:
            tensor = self.tensors[at]
            found.setdefault((tensor.size, tensor.element_type.inexact), []).append(at)
        return found

    def in_every_order(self, places: list[int]) -> Iterator[tuple[int, Shape, Array]]:
        for at in places:
            tensor = self.tensors[at]
            yield at, (), self.samples[at]
            if others := _orders(tensor.shape)[1:]:
                yield from zip(itertools.repeat(at), others, _samples(tensor, slice(1, None)))


def _nearest(
    table: Array, asked: Iterator[tuple[int, Shape, Array]]
) -> Iterator[tuple[float, int, int, Shape]]:
    """For each that is asked, the few nearest rows: distance, row, and the asker with its axes."""
    energies = (table**2).sum(axis=1)
    # Around its mean, since positive values all resemble each other.
    spreads = np.maximum(table.var(axis=1) * table.shape[1], 0.01 * energies) + 1e-200
    # |a - b|² / spread is then one product of [a, |a|², 1] with these.
    factors = np.column_stack([-2 * table, np.ones(len(table)), energies]) / spreads[:, None]
    while batch := list(itertools.islice(asked, max(_DISTANCES_AT_ONCE // max(table.shape), 1))):
        samples = np.stack([sample for _, _, sample in batch])
        terms = np.column_stack([samples, (samples**2).sum(axis=1), np.ones(len(batch))])
        with np.errstate(over="ignore"):
            rough = terms @ factors.T
        left = np.arange(len(batch))
        for _ in range(min(_NEAREST, len(table))):
            rows = rough.argmin(axis=1)
            is_near = rough[np.arange(len(left)), rows] <= FARTHEST**2
            if not is_near.all():
                rough, left, rows = rough[is_near], left[is_near], rows[is_near]
            distances = np.sqrt(((samples[left] - table[rows]) ** 2).sum(axis=1) / spreads[rows])
            for distance, row, at in zip(
                distances.tolist(), rows.tolist(), left.tolist(), strict=True
            ):
                yield distance, row, *batch[at][:2]
            rough[np.arange(len(left)), rows] = np.inf


def likenesses(expected: Run, actual: Run) -> Iterator[Likeness]:
    on_offer = actual.groups()
    for kind, ours in expected.groups().items():
        if theirs := on_offer.get(kind):
            table = np.stack([expected.samples[at] for at in ours])
            for distance, row, at, axes in _nearest(table, actual.in_every_order(theirs)):
                yield Likeness(distance, ours[row], at, actual_axes=axes)
            table = np.stack([actual.samples[at] for at in theirs])
            for distance, row, at, axes in _nearest(table, expected.in_every_order(ours)):
                yield Likeness(distance, at, theirs[row], expected_axes=axes)

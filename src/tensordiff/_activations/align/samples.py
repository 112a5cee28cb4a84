"""Finds the values of two runs that resemble each other, from a few hundred elements of each."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tensordiff._kernel.rows import ANY_FILL
from tensordiff._pairing.infer.search import nearest_rows
from tensordiff._tensor.boxes import Shape, c_strides
from tensordiff._tensor.digests import digest_of_tensors
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import Tensor

from .values import Value

_SAMPLED = 256  # elements of each value, in each order of its axes
_FARTHEST = 0.7  # relative distance of two samples; unrelated ones are at about 1.4
_FEW_DISTINCT = 8  # in a sample; a mask or a tensor of zeros has fewer


class Likeness(NamedTuple):
    """Two values, by their places in their runs, and how far apart their samples are.

    If one has axes here, its elements follow the other's once its axes are in that order.
    """

    distance: float
    expected: int
    actual: int
    expected_axes: Shape = ()
    actual_axes: Shape = ()

    @property
    def is_turned(self) -> bool:
        return bool(self.expected_axes or self.actual_axes)


@lru_cache(maxsize=256)
def _other_orders(shape: Shape) -> list[Shape]:
    """Every order of its last four long axes, but the stored one."""
    long = [axis for axis, extent in enumerate(shape) if extent > 1]
    short = [axis for axis in range(len(shape)) if axis not in long]
    moved = itertools.islice(itertools.permutations(long[-4:]), 1, None)
    return [(*short, *long[:-4], *order) for order in moved]


@lru_cache(maxsize=256)
def _sampled_places(shape: Shape) -> Array:
    """Where the sampled elements are stored: a row for the stored order, and one for each other."""
    size = math.prod(shape)
    wanted = np.arange(min(size, _SAMPLED))
    if size > _SAMPLED:  # one from each stretch, at a place that follows no pattern
        within = np.random.default_rng(0).random(_SAMPLED)
        stretches = (np.arange(_SAMPLED) + within) * (size / _SAMPLED)
        wanted = stretches.astype(np.int64).clip(0, size - 1)
    strides, places = c_strides(shape), [wanted]
    for order in _other_orders(shape):
        index = np.unravel_index(wanted, [shape[axis] for axis in order])
        places.append(np.array([strides[axis] for axis in order]) @ np.stack(index))
    return np.stack(places)


def _samples(tensor: Tensor, places: Array) -> Array:
    stored = tensor.take(places.ravel()).reshape(places.shape)
    with np.errstate(all="ignore"):
        values = tensor.element_type.decode(stored).real.astype(np.float64)
        values = np.where((values > ANY_FILL) & (values < 1e100), values, 0.0)
    # The root keeps a few huge activations from deciding alone.
    return np.copysign(np.sqrt(np.abs(values)), values)


def _spreads(table: Array) -> Array:
    """Distances are relative to the spread about the mean, as positive values all look alike."""
    spreads: Array = np.maximum(table.var(axis=1) * table.shape[1], 0.01 * (table**2).sum(axis=1))
    return spreads + 1e-200


class Run:
    """One side's values, each known by its place. The first of exact copies stands for all."""

    def __init__(self, values: Sequence[Value], results_apart: bool) -> None:
        """With `results_apart` a result stands for itself, even if it is a copy."""
        self.values = values
        self.samples: dict[int, Array] = {}  # of the originals
        self._first_with_looks: dict[object, int] = {}
        self._first_with_digest: dict[object, dict[str, int]] = {}
        by_tensor: dict[Tensor, int] = {}  # a recording has one object for all keys of a file
        for at, value in enumerate(values):
            if value.tensor not in by_tensor:
                by_tensor[value.tensor] = self._original(at)
        self.first_copies = [by_tensor[value.tensor] for value in values]
        self.originals = list(self.first_copies)
        for at, value in enumerate(values):
            if results_apart and value.is_a_result_or_weight_gradient:
                self.originals[at], self.samples[at] = at, self.samples[self.first_copies[at]]
        # Only these can be told from others by their content.
        self.distinctive = {
            at for at, sample in self.samples.items() if len(np.unique(sample)) >= _FEW_DISTINCT
        }
        returned = (self.originals[at] for at, value in enumerate(values) if value.is_result)
        self.results = list(dict.fromkeys(returned))

    def __getitem__(self, at: int) -> Value:
        return self.values[at]

    def __len__(self) -> int:
        return len(self.values)

    def _original(self, at: int) -> int:
        tensor = self[at].tensor
        sample = _samples(tensor, _sampled_places(tensor.shape)[0])
        looks = tensor.shape, tensor.dtype, hash(sample.tobytes())
        first = self._first_with_looks.setdefault(looks, at)
        if first != at:  # only now is it worth reading them whole
            if looks not in self._first_with_digest:
                self._first_with_digest[looks] = {digest_of_tensors([self[first].tensor]): first}
            original = self._first_with_digest[looks].setdefault(digest_of_tensors([tensor]), at)
            if original != at:
                return original
        self.samples[at] = sample
        return at

    def by_size(self) -> dict[tuple[int, bool], list[int]]:
        """The originals, in groups that could pair: by their size and whether they are floats."""
        groups: dict[tuple[int, bool], list[int]] = {}
        for at in self.samples:
            groups.setdefault((self[at].tensor.size, self[at].is_float), []).append(at)
        return groups

    def in_every_order(self, places: Iterable[int]) -> Iterator[tuple[tuple[int, Shape], Array]]:
        """Samples, each labelled with its value and the order of axes; `()` is the stored one."""
        for at in places:
            tensor = self[at].tensor
            yield (at, ()), self.samples[at]
            if orders := _other_orders(tensor.shape):
                samples = _samples(tensor, _sampled_places(tensor.shape)[1:])
                yield from (
                    ((at, order), sample) for order, sample in zip(orders, samples, strict=True)
                )

    def nearest_to(
        self, own: Sequence[int], other: Run, others: Sequence[int]
    ) -> Iterator[tuple[int, int, Shape, float]]:
        """Near pairs: one of its `own`, one of the `others`, that one's axes, and the distance."""
        table = np.stack([self.samples[at] for at in own])
        found = nearest_rows(table, _spreads(table), other.in_every_order(others), _FARTHEST)
        return ((own[row], at, axes, distance) for (at, axes), row, distance in found)


def likenesses(expected: Run, actual: Run) -> Iterator[Likeness]:
    """Every pair of values that are near each other, in any order of either one's axes."""
    on_offer = actual.by_size()
    for size, in_expected in expected.by_size().items():
        if in_actual := on_offer.get(size):
            yield from likenesses_among(expected, in_expected, actual, in_actual)


def likenesses_among(
    expected: Run, in_expected: Sequence[int], actual: Run, in_actual: Sequence[int]
) -> Iterator[Likeness]:
    """The same for some values of one size."""
    for own, other, axes, distance in expected.nearest_to(in_expected, actual, in_actual):
        yield Likeness(distance, expected=own, actual=other, actual_axes=axes)
    for own, other, axes, distance in actual.nearest_to(in_actual, expected, in_expected):
        yield Likeness(distance, expected=other, actual=own, expected_axes=axes)


def near_in_stored_order(tried: Sequence[Value], others: Sequence[Value], most: float) -> set[int]:
    """Which of the `tried` values resemble one of the `others`, with no other order of axes."""
    by_size: dict[int, list[Array]] = {}
    for value in others:
        sample = _samples(value.tensor, _sampled_places(value.tensor.shape)[0])
        by_size.setdefault(value.tensor.size, []).append(sample)
    found = set()
    for size, samples in by_size.items():
        asked = (
            (at, _samples(value.tensor, _sampled_places(value.tensor.shape)[0]))
            for at, value in enumerate(tried)
            if value.tensor.size == size
        )
        table = np.stack(samples)
        found |= {at for at, _, _ in nearest_rows(table, _spreads(table), asked, most)}
    return found

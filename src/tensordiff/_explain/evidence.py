"""What the diagnoses screen on, gathered during the scan.

Most pairs need none of it, so these give up at the first chunk that does not look the part. A
diagnosis that wants one all the same has it gathered again, `always`.
"""

from __future__ import annotations

import copy
import math
from functools import cache, partial, reduce
from typing import Self

import numpy as np

from tensordiff._kernel.error_shape import evenness
from tensordiff._kernel.projections import failing_lines, project
from tensordiff._kernel.reference import mismatches
from tensordiff._kernel.tally import Tally
from tensordiff._model.pair import RankMap
from tensordiff._scan.chunk import Accumulator, Chunk, Maker
from tensordiff._tensor.boxes import Box, Shape
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import CHUNK, Tensor

LONGEST_PRINTED_AXIS = 1 << 21
LONGEST_MARKED_AXIS = 1 << 24
FEW_POINTS = 8
# To read a smaller tensor again costs less than to be ready for its diagnosis.
_WORTH_GATHERING = 1 << 16
_MANY_EDGES = 128  # between failing and sound columns; damaged heads or shards have far fewer


def is_far(tally: Tally) -> bool:
    """The failing elements are as far off as other values of the tensor would be."""
    if not (tally.mismatched and (moments := tally.moments)):
        return False
    rms, mean = moments.expected_rms, abs(moments.expected_mean)
    spread = math.sqrt(max(rms - mean, 0.0)) * math.sqrt(rms + mean)
    among_failing = moments.error_rms * math.sqrt(moments.pairs / tally.mismatched)
    return among_failing >= 0.3 * spread


def may_be_localized(tally: Tally) -> bool:
    """If only a share p of the elements is off, mean(error)² / mean(error²) is at most p."""
    if not 0 < tally.mismatched <= tally.pairs / 2:
        return False
    if not (tally.moments and tally.moments.error_rms):
        return bool(tally.nonfinite.mismatched)
    return evenness(tally.moments) <= 1.5 * tally.mismatched / tally.pairs


class Evidence(Accumulator):
    complete = True


class _AlongAxes:
    """A sum for each slice along each axis. It holds only the stretches that were added to."""

    def __init__(self) -> None:
        self._stretches: dict[tuple[int, int, int], Array] = {}  # by axis, start and length

    def add(self, axis: int, start: int, values: Array) -> None:
        key = axis, start, len(values)
        self._stretches[key] = self._stretches[key] + values if key in self._stretches else values

    def merge(self, later: _AlongAxes) -> None:
        for (axis, start, _), values in later._stretches.items():
            self.add(axis, start, values)

    def along(self, axis: int, extent: int, dtype: type) -> Array:
        total: Array = np.zeros(extent, dtype)
        for (its_axis, start, length), values in self._stretches.items():
            if its_axis == axis:
                total[start : start + length] += values
        return total


@cache
def _weight_table() -> Array:
    return np.random.default_rng(0).standard_normal(65521)


def _weights(box: Box) -> list[Array]:
    """A fixed random weight for each index. Axes share them, so a transpose swaps the prints."""
    return [_weights_along(start, extent) for start, extent in zip(*box, strict=True)]


def _weights_along(start: int, extent: int) -> Array:
    table = _weight_table()
    start %= len(table)
    if start + extent <= len(table):
        return table[start : start + extent]
    return table.take(np.arange(start, start + extent) % len(table))


class SlicePrints(Evidence):
    """For each side and axis, a random projection of each slice. Slices that move keep theirs."""

    def __init__(self, always: bool = False) -> None:
        self._always = always
        self._sides = _AlongAxes(), _AlongAxes()
        self._is_actual_transposed = False

    def feed(self, chunk: Chunk) -> None:
        self.complete &= self._always or is_far(chunk.tally)
        if not self.complete or max(chunk.shape) > LONGEST_PRINTED_AXIS:
            return
        *leading, across = _weights(chunk.box)
        row_weights = reduce(np.multiply.outer, leading, np.ones(())).reshape(-1)
        for sums, side in zip(self._sides, chunk.sides, strict=True):
            by_row, by_column = project(side, row_weights, across)
            sums.add(len(leading), chunk.box.first[-1], by_column)
            for axis in range(len(leading)):
                projected = by_row.reshape(chunk.box.extents[:-1])
                for weights in leading[:axis:-1]:
                    projected = np.einsum("...i,i", projected, weights)
                for weights in leading[:axis]:
                    projected = np.einsum("i...,i", projected, weights)
                sums.add(axis, chunk.box.first[axis], projected)

    def merge(self, later: Self) -> None:
        self.complete &= later.complete
        for mine, theirs in zip(self._sides, later._sides, strict=True):
            mine.merge(theirs)

    def along(self, axis: int, extent: int) -> tuple[Array, Array]:
        in_actual = 1 - axis if self._is_actual_transposed else axis
        expected, actual = self._sides
        return expected.along(axis, extent, float), actual.along(in_actual, extent, float)

    def with_actual_transposed(self) -> Self:
        """Of a square matrix."""
        turned = copy.copy(self)
        turned._is_actual_transposed = True
        return turned


def _are_scattered(rows: Array, columns: Array) -> bool:
    """Failures in every row, and in columns all over, are seldom damage that stands out."""
    return bool(len(rows) > 1 and rows.all() and np.count_nonzero(np.diff(columns)) > _MANY_EDGES)


class FailingPlaces(Evidence):
    """The slices of each axis that hold a failing element; and while they are few, the elements."""

    def __init__(self, always: bool = False) -> None:
        self._always = always
        self._marks = _AlongAxes()
        self.points: list[Shape] = []
        self.is_noise = False

    def feed(self, chunk: Chunk) -> None:
        if self.is_noise or not chunk.tally.mismatched or max(chunk.shape) > LONGEST_MARKED_AXIS:
            return
        self.complete &= self._always or may_be_localized(chunk.tally)
        if not self.complete:
            return
        (*leading, width), (expected, actual) = chunk.box.extents, chunk.sides
        rows, columns = failing_lines(expected, actual, chunk.bounds, width)
        if chunk.box.size > CHUNK and leading and chunk.tally.mismatched < 0.6 * chunk.box.size:
            # Failures in nearly every line of a large chunk, without filling it.
            self.is_noise = min(rows.mean(), columns.mean()) > 0.95 and len(rows) > 1
        if not (self._always or self.is_noise) and _are_scattered(rows, columns):
            self.complete = False
            return
        self._marks.add(len(leading), chunk.box.first[-1], columns)
        for axis in range(len(leading)):
            others = tuple(other for other in range(len(leading)) if other != axis)
            self._marks.add(axis, chunk.box.first[axis], np.any(rows.reshape(leading), others))
        if chunk.tally.mismatched + len(self.points) <= FEW_POINTS:
            self._add_points(chunk, np.flatnonzero(rows), np.flatnonzero(columns))

    def _add_points(self, chunk: Chunk, rows: Array, columns: Array) -> None:
        places = np.add.outer(rows * chunk.box.extents[-1], columns).reshape(-1)
        e, a = (side.element_type.decode(side.stored[places]) for side in chunk.sides)
        indices = np.unravel_index(places[mismatches(e, a, chunk.bounds)], chunk.box.extents)
        self.points += map(tuple, (np.transpose(indices) + chunk.box.first).tolist())

    def merge(self, later: Self) -> None:
        self.complete &= later.complete
        self.is_noise |= later.is_noise
        self._marks.merge(later._marks)
        self.points = (self.points + later.points)[:FEW_POINTS]

    def along(self, axis: int, extent: int) -> Array:
        return np.flatnonzero(self._marks.along(axis, extent, bool))


class FailingRanks(Evidence):
    """For each side that was joined from shards, the numbers of the ranks that hold a failure."""

    def __init__(self, rank_maps: tuple[RankMap, ...]) -> None:
        self._rank_maps = rank_maps
        self.numbers: list[set[int]] = [set() for _ in rank_maps]

    def feed(self, chunk: Chunk) -> None:
        if not chunk.tally.mismatched:
            return
        for numbers, rank_map in zip(self.numbers, self._rank_maps, strict=True):
            if len(numbers) < len(rank_map.ranks):
                failing = mismatches(
                    chunk.sides[0].decoded(), chunk.sides[1].decoded(), chunk.bounds
                )
                ranks = rank_map.numbers.read_box(*chunk.box).reshape(-1)
                numbers.update(np.flatnonzero(np.bincount(ranks[failing])).tolist())

    def merge(self, later: Self) -> None:
        for mine, theirs in zip(self.numbers, later.numbers, strict=True):
            mine |= theirs


def evidence_for(tensor: Tensor, rank_maps: tuple[RankMap, ...]) -> tuple[Maker, ...]:
    """What the scan of a pair should gather, in case it fails."""
    if tensor.size < _WORTH_GATHERING or not tensor.element_type.numeric:
        return ()
    ranks = (partial(FailingRanks, rank_maps),) if rank_maps else ()
    return (SlicePrints, FailingPlaces, *ranks)

"""The shapes of block that quantizers use, and how to sum a matrix's corner over all of them."""

from __future__ import annotations

import itertools
import math
from functools import lru_cache

import numpy as np

from tensordiff._base.records import NamedTuple
from tensordiff._tensor.boxes import Shape
from tensordiff._tensor.dtypes import Array

CORNER = 256  # rows and columns; it holds two of the largest blocks each way
_SIZES = (128, 64, 32, 16)
_FEWEST_IN_A_BLOCK, _MOST_BLOCKS = 16, 1 << 21


def cells(shape: Shape, block: Shape) -> tuple[int, int]:
    return -(-shape[0] // block[0]), -(-shape[1] // block[1])


class Tilings(NamedTuple):
    """The ways to cut a corner into blocks, laid out so that all are summed at once."""

    blocks: list[Shape]
    # Matrices of 0 and 1, which add up the rows or the columns in groups of each size.
    row_groups: Array
    column_groups: Array
    # For each cell of each tiling, its place in what `sums` joins, and the number of its tiling.
    places: Array
    owners: Array
    corrections: Array  # a factor fits one value of each block exactly, whatever it is

    def sums(self, products: Array) -> Array:
        wide = products @ self.column_groups.T
        parts = wide, self.row_groups @ products, self.row_groups @ wide
        return np.concatenate([part.reshape(3, -1) for part in parts], 1).take(self.places, 1)


def _groups(extent: int, sizes: set[int]) -> tuple[Array, dict[int, Array]]:
    """A matrix with a row for each group of each size above 1; and for each size, its rows."""
    rows: list[Array] = []
    numbers = {}
    for size in sorted(sizes - {1}):
        count = -(-extent // size)
        numbers[size] = len(rows) + np.arange(count)
        rows += [np.arange(extent) // size == group for group in range(count)]
    return np.array(rows, float).reshape(-1, extent), numbers


@lru_cache(maxsize=32)
def tilings_of(shape: Shape) -> Tilings | None:
    rows, columns = shape
    tried = [(1, columns), (rows, 1), *((size, size) for size in _SIZES)]
    tried += [block for size in _SIZES for block in ((1, size), (size, 1))]
    blocks: list[Shape] = [
        block
        for block in dict.fromkeys((min(rows, tall), min(columns, wide)) for tall, wide in tried)
        if math.prod(block) >= _FEWEST_IN_A_BLOCK
        and 1 < math.prod(cells(shape, block)) <= _MOST_BLOCKS
    ]
    if not blocks:
        return None
    height, width = min(rows, CORNER), min(columns, CORNER)
    row_groups, down = _groups(height, {block[0] for block in blocks})
    column_groups, across = _groups(width, {block[1] for block in blocks})
    tall_count, wide_count = len(row_groups), len(column_groups)
    extents = (height, wide_count), (tall_count, width), (tall_count, wide_count)
    edges = itertools.accumulate(map(math.prod, extents), initial=0)
    of_wide, of_tall, of_both = (
        start + np.arange(math.prod(extent)).reshape(extent)
        for start, extent in zip(edges, extents, strict=False)
    )

    def places_of(tall: int, wide: int) -> Array:
        if tall == 1:
            return of_wide[:, across[wide]].ravel()
        return (of_tall[down[tall]] if wide == 1 else of_both[down[tall]][:, across[wide]]).ravel()

    places = [places_of(*block) for block in blocks]
    owners = np.repeat(np.arange(len(blocks)), [len(each) for each in places])
    seen = np.array([min(tall, height) * min(wide, width) for tall, wide in blocks])
    return Tilings(
        blocks, row_groups, column_groups, np.concatenate(places), owners, seen / (seen - 1)
    )

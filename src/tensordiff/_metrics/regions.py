"""Cuts a pair of tensors into regions of work, and tallies one region.

The cuts depend on the tensors alone, so the number of workers never changes a digit.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._core.dtypes import Array, DType
from .._core.tensor import SLOW_SEEK, Shape, Tensor, chunk_length, unravel
from .._core.views import View, c_strides, read_box
from . import exact, native, twin
from .tally import Bounds, Tally

_CHUNKS_IN_A_REGION = 16
_CHUNKS_IN_A_READ = 4


class Span(NamedTuple):
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


class Tile(NamedTuple):
    first: Shape
    extents: Shape

    @property
    def size(self) -> int:
        return math.prod(self.extents)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(i, i + n) for i, n in zip(self.first, self.extents, strict=True))

    def values(self, tensor: Tensor) -> Array:
        return tensor._element.decode(read_box(tensor, self.first, self.extents))


def tiles(shape: Shape, most: int, order: Sequence[int] | None = None) -> Iterator[Tile]:
    """Boxes of at most `most` elements that cover `shape`.

    They are near cubes; or with an `order`, whole along the axes that come last in it.
    """
    steps = list(shape)
    while math.prod(steps) > most:
        longest = steps.index(max(steps))
        axis = next((axis for axis in order or () if steps[axis] > 1), longest)
        steps[axis] = (steps[axis] + 1) // 2
    starts = [range(0, extent, step or 1) for extent, step in zip(shape, steps, strict=True)]
    for first in itertools.product(*starts):
        yield Tile(first, tuple(min(s, n - i) for s, n, i in zip(steps, shape, first, strict=True)))


def cut_order(*tensors: Tensor) -> Sequence[int] | None:
    """How to tile tensors of one shape so that their reads are long."""
    slow = [tensor for tensor in tensors if tensor.seek_cost >= SLOW_SEEK]
    axes = range(len(tensors[0].shape))
    if slow and isinstance(view := slow[0], View):
        return sorted(axes, key=lambda axis: -view.strides[axis])
    # A few rows of a transposed matrix are ever shorter reads as it grows; a square is not.
    return None if not slow and any(tensor.scattered for tensor in tensors) else axes


def regions(expected: Tensor, actual: Tensor) -> Iterator[Span | Tile]:
    size, most = expected.size, _CHUNKS_IN_A_REGION * chunk_length(expected, actual)
    if size > most and (expected.scattered or actual.scattered):
        return tiles(expected.shape, most, cut_order(expected, actual))
    return (Span(start, min(start + most, size)) for start in range(0, size, most))


def tally_region(expected: Tensor, actual: Tensor, region: Span | Tile, bounds: Bounds) -> Tally:
    types = expected._element, actual._element
    step = _CHUNKS_IN_A_READ * chunk_length(expected, actual)
    total = Tally()
    if isinstance(region, Span):
        if region.size <= step:
            return _tally(types, expected.read(*region), actual.read(*region), bounds, region.start)
        chunks = expected._chunks(*region, step), actual._chunks(*region, step)
        for e, a in zip(*chunks, strict=True):
            total = total.merge(_tally(types, e, a, bounds, region.start + total.pairs))
        return total
    e, a = (read_box(tensor, *region).reshape(-1) for tensor in (expected, actual))
    strides = c_strides(expected.shape)

    def place(position: int) -> int:
        index = zip(region.first, unravel(position, region.extents), strides, strict=True)
        return sum((first + offset) * stride for first, offset, stride in index)

    for start in range(0, len(e), step):
        part = slice(start, start + step)
        total = total.merge(_tally(types, e[part], a[part], bounds, start))
    return total.moved(place)


def _tally(types: tuple[DType, DType], e: Array, a: Array, bounds: Bounds, start: int) -> Tally:
    if not (types[0].numeric and types[1].numeric):
        return exact.tally(types, e, a, bounds, start)
    return native.tally(types, e, a, bounds, start) or twin.tally(
        types[0].decode(e), types[1].decode(a), bounds, start
    )


def agree(expected: Tensor, actual: Tensor, bounds: Bounds) -> bool:
    """Whether every element passes. A small probe comes first, so a wrong guess costs little."""
    if expected.shape != actual.shape:
        return False
    middle = expected.size // 2
    probe = [Span(middle, min(middle + 256, expected.size))] if expected.size > 4096 else []
    work = itertools.chain(probe, regions(expected, actual))
    return not any(tally_region(expected, actual, region, bounds).mismatched for region in work)

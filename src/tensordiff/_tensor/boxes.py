"""Shapes, and the boxes into which a tensor is cut."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from tensordiff._base.records import NamedTuple

Shape = tuple[int, ...]


class Box(NamedTuple):
    first: Shape
    extents: Shape

    @property
    def size(self) -> int:
        return math.prod(self.extents)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(i, i + n) for i, n in zip(self.first, self.extents, strict=True))

    def within(self, outer: Box) -> Box:
        """This box, whose first index counts from the corner of `outer`, in the whole tensor."""
        corner = tuple(i + j for i, j in zip(outer.first, self.first, strict=True))
        return Box(corner, self.extents)

    def is_one_run(self, shape: Shape) -> bool:
        """Whether its elements are neighbours in the C order of `shape`."""
        outermost = next((axis for axis, n in enumerate(self.extents) if n > 1), len(shape))
        return self.extents[outermost + 1 :] == shape[outermost + 1 :]


def whole(shape: Shape) -> Box:
    return Box((0,) * len(shape), shape)


def c_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def ravel(index: Sequence[int], shape: Shape) -> int:
    position = 0
    for place, extent in zip(index, shape, strict=True):
        position = position * extent + place
    return position


def unravel(position: int, shape: Shape) -> Shape:
    index = []
    for extent in reversed(shape):
        position, remainder = divmod(position, extent)
        index.append(remainder)
    return tuple(reversed(index))


def boxes_of_range(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Boxes whose elements, one after another, are that range in C order."""
    strides = c_strides(shape)
    while start < stop:
        index = unravel(start, shape)
        axis = next(
            axis
            for axis, stride in enumerate(strides)
            if start % stride == 0 and stride <= stop - start
        )
        count = min(shape[axis] - index[axis], (stop - start) // strides[axis])
        yield Box(index, (1,) * axis + (count, *shape[axis + 1 :]))
        start += count * strides[axis]


def tiles(shape: Shape, most: int, order: Sequence[int] | None = None) -> Iterator[Box]:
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
        yield Box(first, tuple(min(s, n - i) for s, n, i in zip(steps, shape, first, strict=True)))


def row_length(shape: Shape) -> int:
    """Of the last axis, not counting trailing axes of 1."""
    return next((extent for extent in reversed(shape) if extent != 1), 1)

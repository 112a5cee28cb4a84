"""Reads a strided selection of a tensor's elements in few, long runs."""

from __future__ import annotations

import math
from typing import Protocol

import numpy as np

from tensordiff._base.compiled import MOVES
from tensordiff._base.records import NamedTuple

from .boxes import Shape, c_strides, ravel
from .dtypes import Array, DType

# The most elements read in one piece to pick a strided part from.
_MOST_READ = 1 << 20
_SQUARE = 32  # the side of the squares that the C code turns


class Readable(Protocol):
    element_type: DType
    seek_cost: int

    def read_runs(self, starts: Array, length: int) -> Array: ...


class Strided(NamedTuple):
    """Element `i` is element `offset + i · strides` of a tensor in C order."""

    offset: int
    extents: Shape
    strides: Shape

    @classmethod
    def of_box(cls, shape: Shape, first: Shape, extents: Shape) -> Strided:
        return cls(ravel(first, shape), extents, c_strides(shape))

    def narrowed(self, axis: int, start: int, stop: int) -> Strided:
        extents = (*self.extents[:axis], stop - start, *self.extents[axis + 1 :])
        return Strided(self.offset + start * self.strides[axis], extents, self.strides)


def read_strided(tensor: Readable, selection: Strided) -> Array:
    offset, extents, strides = selection
    # Take axes into one run, finest first, while the gaps are cheap to read.
    cheap_gap = tensor.seek_cost * 8 // max(tensor.element_type.bits, 8)
    axes = [axis for axis, extent in enumerate(extents) if extent > 1]
    axes.sort(key=lambda axis: strides[axis])
    run, wanted, outer = 1, 1, list[int]()
    for axis in axes:
        if outer or strides[axis] - run > cheap_gap:
            outer.insert(0, axis)
        else:
            run += (extents[axis] - 1) * strides[axis]
            wanted *= extents[axis]
    if run > wanted and run * math.prod(extents[axis] for axis in outer) > _MOST_READ:
        return _read_in_halves(tensor, selection, axes[-1])
    starts = np.array([offset])
    for axis in outer:
        starts = np.add.outer(starts, np.arange(extents[axis]) * strides[axis]).ravel()
    rows = np.ascontiguousarray(tensor.read_runs(starts, run))
    steps, step = list(strides), run
    for axis in reversed(outer):
        steps[axis], step = step, step * extents[axis]
    byte_steps = [step * rows.itemsize for step in steps]
    return np.lib.stride_tricks.as_strided(rows, extents, byte_steps, writeable=False)


def _read_in_halves(tensor: Readable, selection: Strided, axis: int) -> Array:
    extent = selection.extents[axis]
    halves = selection.narrowed(axis, 0, extent // 2), selection.narrowed(axis, extent // 2, extent)
    # Each copy lets go of the larger piece that it was picked from.
    return np.concatenate([read_strided(tensor, half).copy("K") for half in halves], axis)


def in_c_order(array: Array) -> Array:
    """The same values as one flat run of memory."""
    if not array.flags.c_contiguous and MOVES and array.dtype.kind in "biufc":
        matrix = array.squeeze()
        if matrix.ndim == 2 and min(matrix.shape) >= _SQUARE:
            result = np.empty(matrix.shape, matrix.dtype)
            rows, columns = (extent - extent % _SQUARE for extent in matrix.shape)
            if MOVES.turn(matrix[:rows, :columns], result[:rows, :columns]):
                result[rows:], result[:rows, columns:] = matrix[rows:], matrix[:rows, columns:]
                return result.reshape(-1)
    return np.ascontiguousarray(array).reshape(-1)

"""Lazy rearrangements of tensors: strides, slices, permutations and joins."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from . import limits
from .dtypes import Array, DType, encoded
from .errors import FormatError
from .tensor import CHUNK, Shape, Tensor, unravel

# The most elements read in one piece to pick a strided part from.
_SPAN = 8 * CHUNK


def c_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _boxes(shape: Shape, start: int, stop: int) -> Iterator[tuple[Shape, Shape]]:
    """Cut a range in C order into boxes, each as (first index, extents)."""
    strides = c_strides(shape)
    while start < stop:
        index = unravel(start, shape)
        axis = next(
            axis
            for axis, stride in enumerate(strides)
            if start % stride == 0 and stride <= stop - start
        )
        count = min(shape[axis] - index[axis], (stop - start) // strides[axis])
        yield index, (1,) * axis + (count, *shape[axis + 1 :])
        start += count * strides[axis]


class _Derived(Tensor):
    def __init__(self, base: Tensor, shape: Sequence[int], element: DType | None = None) -> None:
        super().__init__(shape, element or base._element)
        self.base = base
        self.encoding, self.seek_cost = base.encoding, base.seek_cost
        self.scattered = base.scattered


class _Boxed(_Derived):
    """A tensor that is easier to read by boxes than by ranges."""

    def box(self, first: Shape, extents: Shape) -> Array:
        raise NotImplementedError

    def read(self, start: int, stop: int) -> Array:
        boxes = _boxes(self.shape or (1,), start, stop)
        parts = [self.box(*box).reshape(-1) for box in boxes]
        if len(parts) == 1:
            return np.ascontiguousarray(parts[0])
        return np.concatenate(parts) if parts else np.empty(0, self._element.storage)


class View(_Boxed):
    """Element `i` is element `offset + i · strides` of the base in C order."""

    def __init__(self, base: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int):
        super().__init__(base, shape)
        if len(strides) != len(shape) or any(
            type(step) is not int or step < 0 for step in (*strides, offset)
        ):
            raise FormatError("a tensor's strides are not valid")
        if self.size and offset + _span(self.shape, strides) > base.size:
            raise FormatError("a tensor reaches past the end of its storage")
        if self.size > max(base.size, limits.REPEATED_ELEMENTS):
            raise FormatError(
                f"a view repeats {base.size:,} stored elements into {self.size:,},"
                f" past the limit of {limits.REPEATED_ELEMENTS:,}"
            )
        # The stride of an axis of one element says nothing, and may be any number.
        self.strides = tuple(step * (n > 1) for n, step in zip(shape, strides, strict=True))
        self.offset = offset
        self.straight = all(
            extent == 1 or step == straight
            for extent, step, straight in zip(shape, strides, c_strides(self.shape), strict=True)
        )
        self.scattered = base.scattered or not self.straight

    def read(self, start: int, stop: int) -> Array:
        if self.straight and stop > start:
            return self.base.read(self.offset + start, self.offset + stop)
        return super().read(start, stop)

    def _chunks(self, start: int, stop: int, step: int) -> Iterator[Array]:
        if self.straight:
            return self.base._chunks(self.offset + start, self.offset + stop, step)
        return super()._chunks(start, stop, step)

    def _runs(self, starts: Sequence[int], length: int) -> Array:
        if self.straight:
            return self.base._runs([self.offset + start for start in starts], length)
        return super()._runs(starts, length)

    def box(self, first: Shape, extents: Shape) -> Array:
        offset = self.offset + sum(i * step for i, step in zip(first, self.strides, strict=True))
        # Take axes into one run of the base, finest first, while the gaps are cheap to read.
        cheap_gap = self.seek_cost * 8 // max(self._element.bits, 8)
        axes = sorted(range(len(extents)), key=lambda axis: self.strides[axis])
        run, wanted, outer = 1, 1, list[int]()
        for axis in axes:
            if extents[axis] > 1 and (outer or self.strides[axis] - run > cheap_gap):
                outer.insert(0, axis)
            else:
                run += (extents[axis] - 1) * self.strides[axis]
                wanted *= extents[axis]
        if run > wanted and run * math.prod(extents[axis] for axis in outer) > _SPAN:
            return self._box_in_halves(first, extents, [a for a in axes if extents[a] > 1][-1])
        starts = np.array([offset])
        for axis in outer:
            starts = np.add.outer(starts, np.arange(extents[axis]) * self.strides[axis]).ravel()
        rows = np.ascontiguousarray(self.base._runs(starts.tolist(), run))
        strides, step = list(self.strides), run
        for axis in reversed(outer):
            strides[axis], step = step, step * extents[axis]
        return np.lib.stride_tricks.as_strided(
            rows, extents, [step * rows.itemsize for step in strides], writeable=False
        )

    def _box_in_halves(self, first: Shape, extents: Shape, axis: int) -> Array:
        half = extents[axis] // 2
        # Each copy lets go of the larger piece that it was picked from.
        low = self.box(first, _put(extents, axis, half)).copy()
        rest = _put(extents, axis, extents[axis] - half)
        high = self.box(_put(first, axis, first[axis] + half), rest).copy()
        return np.concatenate([low, high], axis)


def _span(shape: Shape, strides: Sequence[int]) -> int:
    return 1 + sum((extent - 1) * step for extent, step in zip(shape, strides, strict=True))


def _put(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])


def _as_view(tensor: Tensor) -> View:
    if isinstance(tensor, View):
        return tensor
    return View(tensor, tensor.shape, c_strides(tensor.shape), 0)


def permute(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    view = _as_view(tensor)
    shape, strides = [view.shape[a] for a in axes], [view.strides[a] for a in axes]
    return View(view.base, shape, strides, view.offset)


def reverse_axes(tensor: Tensor) -> Tensor:
    return permute(tensor, range(len(tensor.shape))[::-1])


def transpose(tensor: Tensor) -> Tensor:
    """Swap the last two axes."""
    *batch, rows, columns = range(len(tensor.shape))
    return permute(tensor, (*batch, columns, rows))


def narrow(tensor: Tensor, axis: int, start: int, stop: int) -> Tensor:
    view = _as_view(tensor)
    offset = view.offset + start * view.strides[axis]
    return View(view.base, _put(view.shape, axis, stop - start), view.strides, offset)


def reshape(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return View(tensor, shape, c_strides(tuple(shape)), 0)


def read_box(tensor: Tensor, first: Shape, extents: Shape) -> Array:
    return (tensor if isinstance(tensor, _Boxed) else _as_view(tensor)).box(first, extents)


class Mosaic(_Boxed):
    """Pieces, each at its own first index, that tile a larger tensor. The caller checks that."""

    def __init__(self, shape: Sequence[int], pieces: Sequence[tuple[Shape, Tensor]]) -> None:
        super().__init__(pieces[0][1], shape)
        self._pieces = pieces
        self.scattered = any(piece.scattered for _, piece in pieces)

    def box(self, first: Shape, extents: Shape) -> Array:
        whole = np.empty(extents, self._element.storage)
        last = np.add(first, extents)
        for corner, piece in self._pieces:
            low, high = np.maximum(first, corner), np.minimum(last, np.add(corner, piece.shape))
            if (low < high).all():
                part = tuple((low - corner).tolist()), tuple((high - low).tolist())
                whole[tuple(map(slice, low - first, high - first))] = read_box(piece, *part)
        return whole


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    """Join tensors along `axis`; ValueError when they do not fit."""
    shape = parts[0].shape
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"shape {list(shape)} has no axis {axis}")
    axis %= len(shape)
    for part in parts:
        if len(part.shape) != len(shape) or _put(part.shape, axis, shape[axis]) != shape:
            raise ValueError(f"{list(shape)} and {list(part.shape)} do not join on axis {axis}")
        if part.dtype != parts[0].dtype:
            raise ValueError(f"the pieces mix {parts[0].dtype} and {part.dtype}")
    edges = [0, *itertools.accumulate(part.shape[axis] for part in parts)]
    corners = [_put((0,) * len(shape), axis, edge) for edge in edges[:-1]]
    return Mosaic(_put(shape, axis, edges[-1]), list(zip(corners, parts, strict=True)))


class Reordered(_Boxed):
    """Index `i` along `axis` is index `order[i]` of the base."""

    def __init__(self, base: Tensor, axis: int, order: Array) -> None:
        super().__init__(base, base.shape)
        self._axis, self._order = axis, order

    def box(self, first: Shape, extents: Shape) -> Array:
        axis = self._axis
        wanted = self._order[first[axis] : first[axis] + extents[axis]]
        # Read the wanted indices in rising order, neighbours together, then put them in place.
        rising = np.sort(wanted)
        runs = np.split(rising, np.flatnonzero(np.diff(rising) != 1) + 1)
        parts = [
            read_box(self.base, _put(first, axis, int(run[0])), _put(extents, axis, len(run)))
            for run in runs
        ]
        return np.concatenate(parts, axis).take(np.searchsorted(rising, wanted), axis)


class Mapped(_Derived):
    """A picklable function of the stored elements of tensors of one shape."""

    def __init__(
        self, function: Callable[..., Array], *inputs: Tensor, element: DType | None = None
    ) -> None:
        super().__init__(inputs[0], inputs[0].shape, element)
        self._function, self._inputs = function, inputs

    def read(self, start: int, stop: int) -> Array:
        return self._function(*(tensor.read(start, stop) for tensor in self._inputs))


def recast(tensor: Tensor, element: DType, scale: float = 1.0, offset: float = 0.0) -> Tensor:
    """`tensor * scale + offset`, rounded to a float type."""
    function = partial(_recast, tensor._element, element, scale, offset)
    return Mapped(function, tensor, element=element)


def _recast(source: DType, target: DType, scale: float, offset: float, stored: Array) -> Array:
    with np.errstate(all="ignore"):
        return encoded(source.decode(stored).astype(np.float64) * scale + offset, target)


def regrouping(extent: int, groups: Sequence[int]) -> Array:
    """The order of an axis that is seen as four `groups`, with the middle two swapped."""
    return np.arange(extent).reshape(groups).swapaxes(1, 2).reshape(-1)


def block_order(extent: int, blocks: Sequence[int]) -> Array:
    """The order of an axis that is cut into equal blocks, taken as `blocks` lists them."""
    return np.arange(extent).reshape(len(blocks), -1)[list(blocks)].reshape(-1)

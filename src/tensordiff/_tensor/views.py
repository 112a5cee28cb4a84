"""Lazy rearrangements of tensors: strides, slices, permutations and joins."""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tensordiff._base import limits
from tensordiff._base.errors import FormatError

from .boxes import Shape, boxes_of_range, c_strides
from .dtypes import Array, DType, encoded
from .grid import WHOLE_LINE, Grid
from .source import Extent
from .strides import Strided, in_c_order, read_strided
from .tensor import CHUNK, Tensor


class BoxedTensor(Tensor):
    """A tensor that is easier to read by boxes than by ranges. Subclasses implement `read_box`."""

    @abstractmethod
    def read_box(self, first: Shape, extents: Shape) -> Array: ...

    def read(self, start: int, stop: int) -> Array:
        if stop <= start:
            return np.empty(0, self.element_type.storage)
        boxes = boxes_of_range(self.shape, start, stop) if self.shape else [((), ())]
        parts = [in_c_order(self.read_box(*box)) for box in boxes]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


class _Derived(Tensor):
    def __init__(self, base: Tensor, shape: Sequence[int], element: DType | None = None) -> None:
        super().__init__(shape, element or base.element_type)
        self.base = base
        self.encoding, self.seek_cost = base.encoding, base.seek_cost
        self.scattered, self.grid = base.scattered, base.grid
        self.is_fingerprint, self.is_printed = base.is_fingerprint, base.is_printed


class View(BoxedTensor, _Derived):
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
        if base.grid:
            self.grid = self._moved(base.grid)

    def _moved(self, grid: Grid) -> Grid:
        """The grid along the axis of this view that its lines have become."""
        line, stride = self.base.shape[grid.axis], c_strides(self.base.shape)[grid.axis]
        axes = [axis for axis in range(-len(self.shape), 0) if self.strides[axis] == stride]
        if axes and self.shape[axes[-1]] == line:
            return replace(grid, axis=axes[-1])
        axis, group = axes[-1] if axes else -1, grid.group
        if axes and group and grid.order is None and self.offset // stride % line % group == 0:
            return replace(grid, axis=axis, is_flat=True)  # whole groups, in other lines
        return replace(grid, axis=axis, group=None, order=None)

    def read(self, start: int, stop: int) -> Array:
        if self.straight and stop > start:
            return self.base.read(self.offset + start, self.offset + stop)
        return super().read(start, stop)

    def read_pieces(self, start: int, lengths: Sequence[int]) -> Iterator[Array]:
        if self.straight:
            return self.base.read_pieces(self.offset + start, lengths)
        return super().read_pieces(start, lengths)

    def read_runs(self, starts: Array, length: int) -> Array:
        if self.straight:
            return self.base.read_runs(self.offset + starts, length)
        return super().read_runs(starts, length)

    def read_box(self, first: Shape, extents: Shape) -> Array:
        offset = self.offset + sum(i * step for i, step in zip(first, self.strides, strict=True))
        return read_strided(self.base, Strided(offset, extents, self.strides))

    def take(self, positions: Array) -> Array:
        if not self.straight:
            index = np.unravel_index(positions, self.shape)
            positions = np.array(self.strides) @ np.stack(index)
        return self.base.take(self.offset + positions)

    def misreadings(self) -> Iterator[tuple[str, Tensor]]:
        for text, base in self.base.misreadings():
            yield text, View(base, self.shape, self.strides, self.offset)

    def cells(self) -> Tensor | None:
        cells = self.base.cells()
        return cells and View(cells, self.shape, self.strides, self.offset)

    def extent(self) -> Extent | None:
        return self.base.extent() if self.size == self.base.size else None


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


class Mosaic(BoxedTensor, _Derived):
    """Pieces, each at its own first index, that tile a larger tensor. The caller checks that."""

    def __init__(self, shape: Sequence[int], pieces: Sequence[tuple[Shape, Tensor]]) -> None:
        super().__init__(pieces[0][1], shape)
        self.pieces = pieces
        self.scattered = any(piece.scattered for _, piece in pieces)
        self.is_fingerprint = any(piece.is_fingerprint for _, piece in pieces)
        self.is_printed = any(piece.is_printed for _, piece in pieces)
        self.grid = _common_grid([piece for _, piece in pieces], self.shape)

    def read_box(self, first: Shape, extents: Shape) -> Array:
        whole = np.empty(extents, self.element_type.storage)
        last = np.add(first, extents)
        for corner, piece in self.pieces:
            low, high = np.maximum(first, corner), np.minimum(last, np.add(corner, piece.shape))
            if (low < high).all():
                part = tuple((low - corner).tolist()), tuple((high - low).tolist())
                whole[tuple(map(slice, low - first, high - first))] = piece.read_box(*part)
        return whole

    def take(self, positions: Array) -> Array:
        if not self.shape:
            return super().take(positions)
        index = np.stack(np.unravel_index(positions, self.shape), axis=1)
        taken = np.empty(len(positions), self.element_type.storage)
        for corner, piece in self.pieces:
            within = index - corner
            if (inside := ((within >= 0) & (within < piece.shape)).all(axis=1)).any():
                taken[inside] = piece.take(within[inside] @ np.array(c_strides(piece.shape)))
        return taken

    def cells(self) -> Tensor | None:
        pieces = [(corner, cells) for corner, piece in self.pieces if (cells := piece.cells())]
        return Mosaic(self.shape, pieces) if len(pieces) == len(self.pieces) else None

    def misreadings(self) -> Iterator[tuple[str, Tensor]]:
        """The mistakes that all of its pieces may have."""
        known = [(corner, dict(piece.misreadings())) for corner, piece in self.pieces]
        for text in known[0][1]:
            if all(text in readings for _, readings in known):
                yield text, Mosaic(self.shape, [(at, readings[text]) for at, readings in known])


def _common_grid(pieces: Sequence[Tensor], shape: Shape) -> Grid | None:
    """The coarsest. Where the pieces' groups do not line up, whole lines stand for them."""
    grids = [piece.grid for piece in pieces if piece.grid]
    if not grids:
        return None
    grid = max(grids, key=lambda grid: grid.coarseness)
    if any(other.group is None or other.axis != grid.axis for other in grids):
        return replace(grid, group=None, order=None)
    lines = {piece.shape[grid.axis] for piece in pieces}
    same_groups = all(other.group == grid.group for other in grids)
    if grid.order is None and all(other.order is None for other in grids):
        if same_groups and all(line % (grid.group or 1) == 0 for line in lines):
            return grid
    elif same_groups and lines == {shape[grid.axis]}:
        if all(np.array_equal(other.order, grid.order) for other in grids):  # type: ignore[arg-type]
            return grid
    return replace(grid, group=None if grid.is_flat else WHOLE_LINE, order=None)


def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    """Join tensors of one shape along a new axis; ValueError when they do not fit."""
    shape = parts[0].shape
    if not -len(shape) - 1 <= axis <= len(shape):
        raise ValueError(f"shape {list(shape)} cannot be stacked on axis {axis}")
    if other := next((part for part in parts if part.shape != shape), None):
        raise ValueError(f"{list(shape)} and {list(other.shape)} cannot be stacked")
    axis %= len(shape) + 1
    return concatenate([reshape(part, (*shape[:axis], 1, *shape[axis:])) for part in parts], axis)


def select(tensor: Tensor, axis: int, index: int) -> Tensor:
    """One index of an axis, without that axis."""
    view = _as_view(tensor)
    shape, strides = (part[:axis] + part[axis + 1 :] for part in (view.shape, view.strides))
    return View(view.base, shape, strides, view.offset + index * view.strides[axis])


def flip(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    for axis in axes:
        tensor = Reordered(tensor, axis, np.arange(tensor.shape[axis])[::-1])
    return tensor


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


class Reordered(BoxedTensor, _Derived):
    """Index `i` along `axis` is index `order[i]` of the base."""

    def __init__(self, base: Tensor, axis: int, order: Array) -> None:
        super().__init__(base, base.shape)
        self._axis, self._order = axis, order
        if (grid := base.grid) and grid.group and grid.axis == axis - len(base.shape):
            back = np.argsort(order)
            self.grid = replace(grid, order=back if grid.order is None else back[grid.order])

    def read_box(self, first: Shape, extents: Shape) -> Array:
        axis = self._axis
        wanted = self._order[first[axis] : first[axis] + extents[axis]]
        low, span = int(wanted.min()), int(np.ptp(wanted)) + 1
        if span <= 2 * len(wanted):  # they lie close together, so read all that is between them
            around = self.base.read_box(_put(first, axis, low), _put(extents, axis, span))
            return around.take(wanted - low, axis)
        if not self.scattered and extents[axis + 1 :] == self.shape[axis + 1 :]:
            return self._read_whole_slices(first, extents, wanted)
        # Read the wanted indices in rising order, neighbours together, then put them in place.
        rising = np.sort(wanted)
        runs = np.split(rising, np.flatnonzero(np.diff(rising) != 1) + 1)
        parts = [
            self.base.read_box(_put(first, axis, int(run[0])), _put(extents, axis, len(run)))
            for run in runs
        ]
        return np.concatenate(parts, axis).take(np.searchsorted(rising, wanted), axis)

    def cells(self) -> Tensor | None:
        cells = self.base.cells()
        return cells and Reordered(cells, self._axis, self._order)

    def _read_whole_slices(self, first: Shape, extents: Shape, wanted: Array) -> Array:
        strides, starts = c_strides(self.shape), np.zeros(1, np.int64)
        for axis in range(self._axis):
            indices = np.arange(first[axis], first[axis] + extents[axis])
            starts = np.add.outer(starts, indices * strides[axis]).ravel()
        length = strides[self._axis]
        starts = np.add.outer(starts, wanted * length).ravel()
        return _gathered(self.base, starts, length).reshape(extents)


def _gathered(tensor: Tensor, starts: Array, length: int) -> Array:
    """`read_runs`; but where the gaps are cheaper to read than to skip, by longer reads."""
    cheap_gap = tensor.seek_cost * 8 // max(tensor.element_type.bits, 8)
    if np.ptp(starts) > len(starts) * cheap_gap:
        return tensor.read_runs(starts, length)
    rows = np.empty((len(starts), length), tensor.element_type.storage)
    order = np.argsort(starts)
    pieces = starts[order] // (8 * CHUNK)
    for places in np.split(order, np.flatnonzero(np.diff(pieces)) + 1):
        low, high = int(starts[places[0]]), int(starts[places[-1]]) + length
        piece = tensor.read(low, high).reshape(-1, length)
        rows[places] = piece[(starts[places] - low) // length]
    return rows


class Mapped(_Derived):
    """A picklable function of the stored elements of tensors of one shape."""

    def __init__(
        self, function: Callable[..., Array], *inputs: Tensor, element: DType | None = None
    ) -> None:
        super().__init__(inputs[0], inputs[0].shape, element)
        self._function, self._inputs = function, inputs

    def read(self, start: int, stop: int) -> Array:
        return self._function(*(tensor.read(start, stop) for tensor in self._inputs))

    def read_pieces(self, start: int, lengths: Sequence[int]) -> Iterator[Array]:
        pieces = (tensor.read_pieces(start, lengths) for tensor in self._inputs)
        return itertools.starmap(self._function, zip(*pieces, strict=True))

    def read_box(self, first: Shape, extents: Shape) -> Array:
        boxes = (in_c_order(tensor.read_box(first, extents)) for tensor in self._inputs)
        return self._function(*boxes).reshape(extents)

    def take(self, positions: Array) -> Array:
        return self._function(*(tensor.take(positions) for tensor in self._inputs))


def recast(tensor: Tensor, element: DType, scale: float = 1.0, offset: float = 0.0) -> Tensor:
    """`tensor * scale + offset`, rounded to a float type."""
    function = partial(_recast, tensor.element_type, element, scale, offset)
    return Mapped(function, tensor, element=element)


def _recast(source: DType, target: DType, scale: float, offset: float, stored: Array) -> Array:
    with np.errstate(all="ignore"):
        wide = np.complex128 if source.kind == "complex" else np.float64
        values = source.decode(stored).astype(wide) * scale
        return encoded(values + offset if offset else values, target)  # adding 0 would lose a -0


def regrouping(extent: int, groups: Sequence[int]) -> Array:
    """The order of an axis that is seen as four `groups`, with the middle two swapped."""
    return np.arange(extent).reshape(groups).swapaxes(1, 2).reshape(-1)


def block_order(extent: int, blocks: Sequence[int]) -> Array:
    """The order of an axis that is cut into equal blocks, taken as `blocks` lists them."""
    return np.arange(extent).reshape(len(blocks), -1)[list(blocks)].reshape(-1)

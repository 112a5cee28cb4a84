"""Cuts a tensor or a pair into regions of work, and reads one region into its accumulators."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial, reduce

import numpy as np

from tensordiff._base.records import NamedTuple
from tensordiff._kernel.native import Values
from tensordiff._kernel.pairs import tally_of
from tensordiff._kernel.scale import ScaledBounds, recounted
from tensordiff._kernel.tally import Bounds, Tally
from tensordiff._tensor.boxes import Box, Shape, ravel, row_length, tiles, unravel, whole
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.source import SLOW_SEEK
from tensordiff._tensor.strides import in_c_order
from tensordiff._tensor.tensor import Tensor, chunk_length
from tensordiff._tensor.views import View

from .chunk import Accumulator, Chunk, Maker, Measured

# In units of `chunk_length`. A region is one job; a chunk is what is in memory at once.
_REGION, _CHUNK = 32, 4
# Where reads are slow, many threads each hold a whole region, so it is smaller.
_SLOW_REGION = 16
# Runs of a local file cost so little that Python's part, and the threads' waits for each other,
# would be a third of the time. Their regions are larger, and so are chunks of narrow elements.
_PLAIN_REGION, _NARROW_CHUNK = 128, 8
_NO_BOUNDS, _NO_TALLY = Bounds(0.0, 0.0), Tally()


class Task(NamedTuple):
    """One tensor, or two of one shape. A pair with `bounds` is tallied."""

    tensors: tuple[Tensor, ...]
    bounds: Bounds | None = None
    makers: tuple[Maker, ...] = ()
    scaled: ScaledBounds | None = None  # they take the place of `bounds`

    @property
    def size(self) -> int:
        return self.tensors[0].size

    @property
    def is_one_chunk(self) -> bool:
        return self.size <= _CHUNK * chunk_length(*self.tensors)

    def regions(self) -> Iterator[Box]:
        """The cuts depend on the task alone, never on the workers."""
        shape, unit = self.tensors[0].shape, chunk_length(*self.tensors)
        if not self.size:
            return iter([whole(shape)])
        accumulators = [make() for make in self.makers]
        order: Sequence[int] | None = range(len(shape))
        is_slow = any(tensor.seek_cost >= SLOW_SEEK for tensor in self.tensors)
        if is_slow or any(tensor.scattered for tensor in self.tensors):
            if not any(accumulator.in_order for accumulator in accumulators):
                order = _cheapest_order(self.tensors)
        most = (_SLOW_REGION if is_slow else _PLAIN_REGION if self._is_plain else _REGION) * unit
        return tiles(shape, _at_least_a_row(most, shape, accumulators), order)

    @property
    def _is_plain(self) -> bool:
        return all(
            tensor.seek_cost < SLOW_SEEK and not tensor.scattered and tensor.extent()
            for tensor in self.tensors
        )

    def measure(self) -> Measured:
        """All of it, on this thread."""
        if self.is_one_chunk:
            return self.measure_one_chunk()
        found = self.settled(reduce(Measured.merge, map(self.measure_region, self.regions())))
        return found.measure() if isinstance(found, Task) else found

    def settled(self, measured: Measured) -> Measured | Task:
        """The merged regions with their true bounds; or the task that must be done for that."""
        if self.scaled is None:
            return measured
        bounds = self.scaled.fitted(measured.tally)
        if (tally := recounted(measured.tally, measured.bounds, bounds)) is None:
            return Task(self.tensors, bounds, self.makers)
        return Measured(tally, measured.accumulators, bounds=bounds)

    def measure_one_chunk(self) -> Measured:
        """Most tensors are small, and for those the cutting would take longer than the work."""
        accumulators = tuple([make() for make in self.makers]) if self.makers else ()
        bounds = self.bounds
        if not (size := self.size):
            return Measured(_NO_TALLY, accumulators, bounds=bounds)
        sides = [Values(tensor.element_type, tensor.read(0, size)) for tensor in self.tensors]
        tally = _NO_TALLY if bounds is None else tally_of(sides[0], sides[1], bounds)
        if self.scaled:
            bounds = self.scaled.fitted(tally)
            tally = recounted(tally, self.bounds, bounds) or tally_of(sides[0], sides[1], bounds)
        if accumulators:
            self._feed(whole(self.tensors[0].shape), sides, bounds, tally, accumulators)
        return Measured(tally, accumulators, bounds=bounds)

    def measure_region(self, region: Box) -> Measured:
        accumulators, tally = tuple(make() for make in self.makers), _NO_TALLY
        bounds = self.bounds
        for box, sides in self._chunks(region, accumulators):
            if self.scaled and not tally.pairs:
                bounds = self.scaled.guessed(sides[0])
            its_tally = _NO_TALLY if bounds is None else self._tally(box, sides, bounds)
            self._feed(box, sides, bounds, its_tally, accumulators)
            tally = tally.merge(its_tally)
        return Measured(tally, accumulators, bounds=bounds)

    def _chunks(
        self, region: Box, accumulators: Sequence[Accumulator] = ()
    ) -> Iterator[tuple[Box, Sequence[Values]]]:
        shape = self.tensors[0].shape
        is_narrow = self._is_plain and all(each.element_type.bits <= 16 for each in self.tensors)
        most = (_NARROW_CHUNK if is_narrow else _CHUNK) * chunk_length(*self.tensors)
        most = _at_least_a_row(most, shape, accumulators)
        parts = list(tiles(region.extents, most, range(len(shape))))
        sides = [
            map(partial(Values, tensor.element_type), _pieces(tensor, region, parts))
            for tensor in self.tensors
        ]
        return zip((part.within(region) for part in parts), zip(*sides, strict=True), strict=True)

    def _tally(self, box: Box, sides: Sequence[Values], bounds: Bounds) -> Tally:
        shape = self.tensors[0].shape
        if box.is_one_run(shape):
            return tally_of(sides[0], sides[1], bounds, ravel(box.first, shape))
        return tally_of(sides[0], sides[1], bounds).moved(partial(_place, box, shape))

    def _feed(
        self,
        box: Box,
        sides: Sequence[Values],
        bounds: Bounds | None,
        tally: Tally,
        accumulators: Sequence[Accumulator],
    ) -> None:
        chunk = Chunk(self.tensors[0].shape, box, tuple(sides), bounds or _NO_BOUNDS, tally)
        for accumulator in accumulators:
            accumulator.feed(chunk)

    def probe(self) -> Tally:
        """Of a small box of a pair. Its positions count from the start of that box."""
        box = probe_of(self.tensors[0].shape)
        expected, actual = (
            Values(tensor.element_type, in_c_order(tensor.read_box(*box)))
            for tensor in self.tensors
        )
        return tally_of(expected, actual, self.bounds or _NO_BOUNDS)

    def passes(self, regions: Iterable[Box]) -> bool:
        """Whether no element of a pair fails there. It stops at the first that does."""
        expected, actual = self.tensors
        bounds = self.bounds or _NO_BOUNDS
        by_bytes = bounds.equal_nan and expected.element_type == actual.element_type
        by_bytes &= expected.element_type.numeric
        for region in regions:
            for _, (e, a) in self._chunks(region):
                if by_bytes and _have_same_bytes(e.stored, a.stored):
                    continue
                if tally_of(e, a, bounds).mismatched:
                    return False
        return True


def _have_same_bytes(first: Array, second: Array) -> bool:
    word = np.uint8 if first.nbytes % 8 else np.uint64
    return np.array_equal(first.view(word), second.view(word))


def _place(box: Box, shape: Shape, position: int) -> int:
    """A position in a box, as a position in the tensor."""
    return ravel(Box(unravel(position, box.extents), ()).within(box).first, shape)


def _at_least_a_row(most: int, shape: Shape, accumulators: Iterable[Accumulator]) -> int:
    return max(most, row_length(shape)) if any(a.whole_rows for a in accumulators) else most


def _pieces(tensor: Tensor, region: Box, parts: list[Box]) -> Iterator[Array]:
    """Each part is put in order just before it is used, so that it is still in the cache."""
    if region.is_one_run(tensor.shape):
        return tensor.read_pieces(ravel(region.first, tensor.shape), [part.size for part in parts])
    if tensor.scattered or tensor.seek_cost >= SLOW_SEEK:
        block = tensor.read_box(*region)
        return (in_c_order(block[part.slices]) for part in parts)
    return (in_c_order(tensor.read_box(*part.within(region))) for part in parts)


def _cheapest_order(tensors: Sequence[Tensor]) -> Sequence[int] | None:
    """The order in which to cut the axes so that reads are long; None for near cubes."""
    slow = [tensor for tensor in tensors if tensor.seek_cost >= SLOW_SEEK]
    axes = range(len(tensors[0].shape))
    if slow and isinstance(view := slow[0], View):
        return sorted(axes, key=lambda axis: -view.strides[axis])
    # A few rows of a transposed matrix are ever shorter reads as it grows; a square is not.
    return axes if slow else None


def agree(expected: Tensor, actual: Tensor, bounds: Bounds) -> bool:
    """Whether every element passes. A small probe comes first, so a wrong guess costs little."""
    if expected.shape != actual.shape:
        return False
    task = Task((expected, actual), bounds)
    if expected.size <= 4096:
        return not task.measure().tally.mismatched
    return not task.probe().mismatched and task.passes(task.regions())


@lru_cache(maxsize=256)
def probe_of(shape: Shape) -> Box:
    """A small box a third of the way in: in the middle, a mirrored tensor is most like itself."""
    extents = next(tiles(shape, 256)).extents
    return Box(tuple((n - extent) // 3 for n, extent in zip(shape, extents, strict=True)), extents)

"""The lazy tensor: shape and dtype at no cost, elements by range."""

from __future__ import annotations

import itertools
import math
from abc import ABCMeta, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from tensordiff._base import limits
from tensordiff._base.errors import FormatError, cause_of

from . import dtypes
from .boxes import Shape
from .dtypes import AnyType, Array, DType
from .grid import Grid
from .source import SLOW_SEEK, Extent, Source
from .strides import Strided, read_strided

# Elements handled at once. Fixed, because the order of summation decides the last digit.
CHUNK = 1 << 17
# Up to this many elements, a tensor that is slow to pick from is read whole instead.
_SMALL = 1 << 20


def checked_shape(shape: Sequence[int]) -> Shape:
    if len(shape) > limits.DIMENSIONS:
        raise FormatError(f"{len(shape)} dimensions, past the limit of {limits.DIMENSIONS}")
    for extent in shape:
        if type(extent) is not int or not 0 <= extent < 1 << 62:
            raise FormatError("a shape has a size that is negative or not a whole number")
    if 0 in shape and math.prod(filter(None, shape)) >= 1 << 56:
        raise FormatError("an empty tensor has an impossible shape")
    return tuple(shape)


@lru_cache(maxsize=1024)
def _shape_and_size(shape: Shape) -> tuple[Shape, int]:
    """A model has few shapes and many tensors, which then share one tuple."""
    return shape, math.prod(shape)


class _AbstractClass(ABCMeta):
    """`isinstance` is asked many times for each key, and that of `ABCMeta` is slow."""

    __instancecheck__ = type.__instancecheck__


class Tensor(metaclass=_AbstractClass):
    """An array that is read on demand. Subclasses are picklable and implement `read`.

    Shape and dtype cost nothing. Every method reads the elements that it returns, and keeps none.
    """

    # How the file holds it, where that is more than the dtype says: a quantization type.
    encoding: str | None = None
    # For values that were decoded from a quantization, what that can represent.
    grid: Grid | None = None
    # It is, or is made of, a fingerprint, and has no values to read.
    is_fingerprint = False
    # It is, or is made of, numbers that were read from text; see `printed.py`.
    is_printed = False
    # Reads cost more the further they are from a straight run of a file.
    scattered = False
    # The bytes that could be read in the time it takes to start a read.
    seek_cost = Source.seek_cost

    def __init__(self, shape: Sequence[int], dtype: AnyType) -> None:
        self.shape, self.size = _shape_and_size(checked_shape(shape))
        self.element_type = dtypes.resolve(dtype)

    @property
    def dtype(self) -> str:
        """The NumPy or ml_dtypes name of the element type."""
        return self.element_type.name

    @property
    def nbytes(self) -> int:
        return (self.size * self.element_type.bits + 7) // 8

    @abstractmethod
    def read(self, start: int, stop: int) -> Array:
        """Elements `start` to `stop` in C order, as a flat array in native byte order.

        Types that NumPy lacks come as unsigned codes: uint16 for bfloat16, uint8 below that.
        """

    def values(self, start: int, stop: int) -> Array:
        """As `read`, but as numbers that NumPy can compute with: float32 for bfloat16."""
        return self.element_type.decode(self.read(start, stop))

    def read_box(self, first: Shape, extents: Shape) -> Array:
        """As `read`, for the block of shape `extents` that begins at the index `first`."""
        return read_strided(self, Strided.of_box(self.shape, first, extents))

    def read_runs(self, starts: Array, length: int) -> Array:
        """As `read`, for equally long ranges: the rows of one array."""
        return np.stack([self.read(start, start + length) for start in starts.tolist()])

    def take(self, positions: Array) -> Array:
        """As `read`, for single elements at these flat positions."""
        return self.read(0, self.size)[positions] if self.size <= _SMALL else self._each(positions)

    def _each(self, positions: Array) -> Array:
        return self.read_runs(positions, 1).reshape(-1)

    def read_pieces(self, start: int, lengths: Sequence[int]) -> Iterator[Array]:
        """As `read`, for ranges that follow each other. Each is valid until the next is taken."""
        edges = list(itertools.accumulate(lengths, initial=start))
        if self.seek_cost < SLOW_SEEK and not self.scattered:
            yield from itertools.starmap(self.read, itertools.pairwise(edges))
            return
        block = self.read(start, edges[-1])
        for first, stop in itertools.pairwise(edges):
            yield block[first - start : stop - start]

    def extent(self) -> Extent | None:
        """Where in a file all its elements lie, if known. Neighbours are then read together."""
        return None

    def misreadings(self) -> Iterable[tuple[str, Tensor]]:
        """What it would hold had its writer made one of the usual mistakes, each with its name."""
        return ()

    def cells(self) -> Tensor | None:
        """For quantized values, the range of sources that rounds to each; see `cells.py`."""
        return None

    def numpy(self) -> Array:
        """The whole tensor in memory."""
        return self.element_type.typed(self.read(0, self.size)).reshape(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a lazy tensor has no array to share; its values must be read")
        return np.array(self.numpy(), dtype, copy=copy)

    def __repr__(self) -> str:
        return f"<Tensor {self.dtype} {list(self.shape)}>"


class StoredTensor(Tensor):
    """Elements that lie in C order in a source. Sub-byte types are packed low bits first."""

    def __init__(
        self,
        source: Source,
        offset: int,
        shape: Sequence[int],
        dtype: AnyType,
        *,
        big_endian: bool = False,
    ) -> None:
        super().__init__(shape, dtype)
        source.check_range(offset, self.nbytes)
        self.seek_cost = source.seek_cost
        self._source, self._offset, self._big_endian = source, offset, big_endian

    def read(self, start: int, stop: int) -> Array:
        if self.element_type.bits < 8:
            return self._unpack(start, stop - start)
        storage = self.element_type.storage
        offset, length = self._offset + start * storage.itemsize, (stop - start) * storage.itemsize
        if length and (data := self._source.held_bytes(offset, offset + length)):
            return self._native(np.frombuffer(data, storage))
        stored = np.empty(stop - start, storage)
        if length:
            try:
                self._source.read_into(_octets(stored), offset)
            except (OSError, FormatError) as error:
                raise self._named(error) from error
        return self._native(stored)

    def read_runs(self, starts: Array, length: int) -> Array:
        if len(starts) == 1:
            return self.read(int(starts[0]), int(starts[0]) + length)[None]
        if self.element_type.bits < 8:
            return super().read_runs(starts, length)
        rows = np.empty((len(starts), length), self.element_type.storage)
        if rows.nbytes:
            offsets = self._offset + starts * rows.itemsize
            try:
                self._source.read_runs_into(_octets(rows.reshape(-1)), offsets)
            except (OSError, FormatError) as error:
                raise self._named(error) from error
        return self._native(rows)

    def read_pieces(self, start: int, lengths: Sequence[int]) -> Iterator[Array]:
        if len(lengths) == 1 or self.element_type.bits < 8 or self.seek_cost >= SLOW_SEEK:
            yield from super().read_pieces(start, lengths)
            return
        # One small buffer, reused, stays in the processor's cache.
        piece = np.empty(max(lengths), self.element_type.storage)
        buffer, width = _octets(piece), piece.itemsize
        try:
            with self._source.opened() as fill:
                for length in lengths:
                    fill(buffer[: length * width], self._offset + start * width)
                    yield self._native(piece[:length])
                    start += length
        except (OSError, FormatError) as error:
            raise self._named(error) from error

    def take(self, positions: Array) -> Array:
        is_few = 2 * len(positions) < self.size and self.element_type.bits >= 8
        if is_few and self.seek_cost < SLOW_SEEK and self.extent():
            return self._each(positions)
        return super().take(positions)

    def extent(self) -> Extent | None:
        return self._source.extent(self._offset, self._offset + self.nbytes)

    def _named(self, error: Exception) -> FormatError:
        return FormatError(f"{self._source.name}: {cause_of(error)}")

    def _native(self, stored: Array) -> Array:
        if not self._big_endian:
            return stored
        parts = stored.view(np.uint16) if self.dtype == "complex32" else stored
        return parts.byteswap().view(stored.dtype)

    def _unpack(self, start: int, length: int) -> Array:
        bits = self.element_type.bits
        first, skip = divmod(start * bits, 8)
        octets = StoredTensor(self._source, self._offset, (self.nbytes,), "uint8")
        packed = octets.read(first, ((start + length) * bits + 7) // 8)
        stream = np.unpackbits(packed, bitorder="little")[skip : skip + length * bits]
        return np.packbits(stream.reshape(length, bits), axis=1, bitorder="little").reshape(-1)


def _octets(flat: Array) -> memoryview:
    return flat.view(np.uint8).data


class ArrayTensor(Tensor):
    """An array that is already in memory."""

    def __init__(self, array: Array, element: DType | None = None) -> None:
        super().__init__(array.shape, element or dtypes.from_numpy(array.dtype))
        self._array = array

    def read(self, start: int, stop: int) -> Array:
        array = self._array
        flat = (array.reshape(-1) if array.flags.c_contiguous else array.flat)[start:stop]
        if not flat.dtype.isnative:
            flat = flat.astype(flat.dtype.newbyteorder("="))
        return flat if flat.dtype.hasobject else flat.view(self.element_type.storage)


class HollowTensor(Tensor):
    """Shape and dtype whose values cannot be had, such as a tensor on the meta device."""

    def __init__(self, shape: Sequence[int], element: AnyType, why: str) -> None:
        super().__init__(shape, element)
        self._why = why

    def read(self, start: int, stop: int) -> Array:
        raise FormatError(self._why)


def chunk_length(*tensors: Tensor) -> int:
    """For one tensor or a pair: CHUNK, or fewer where elements are wide (long strings)."""
    widest = max(tensors[0].element_type.bits, tensors[-1].element_type.bits)
    return CHUNK if widest <= 64 else max(1, CHUNK * 64 // widest)


def value_chunks(tensor: Tensor) -> Iterator[Array]:
    """All values in C order, a piece at a time, in flat memory."""
    step = 4 * chunk_length(tensor)
    for start in range(0, tensor.size, step):
        yield tensor.values(start, min(start + step, tensor.size))

"""The lazy tensor: shape and dtype at no cost, elements by range."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from . import dtypes, limits
from .dtypes import AnyType, Array, DType
from .errors import FormatError, cause_of
from .source import Source

Shape = tuple[int, ...]

# Elements handled at once. Fixed, because the order of summation decides the last digit.
CHUNK = 1 << 17
# Reads that cost this many bytes to start are few and large.
SLOW_SEEK = 1 << 16


def checked_shape(shape: Sequence[int]) -> Shape:
    if len(shape) > limits.DIMENSIONS:
        raise FormatError(f"{len(shape)} dimensions, past the limit of {limits.DIMENSIONS}")
    for extent in shape:
        if type(extent) is not int or not 0 <= extent < 1 << 62:
            raise FormatError("a shape is not made of sizes")
    if 0 in shape and math.prod(filter(None, shape)) >= 1 << 56:
        raise FormatError("an empty tensor has an impossible shape")
    return tuple(shape)


class Tensor(ABC):
    """An array that is read on demand. Subclasses are picklable and implement `read`."""

    # How the file holds it, where that is more than the dtype says: a quantization type.
    encoding: str | None = None
    # Reads cost more the further they are from a straight run of a file.
    scattered = False
    # The bytes that could be read in the time it takes to start a read.
    seek_cost = 4096

    def __init__(self, shape: Sequence[int], dtype: AnyType) -> None:
        self.shape = checked_shape(shape)
        self.size = math.prod(self.shape)
        self._element = dtypes.resolve(dtype)

    @property
    def dtype(self) -> str:
        """The NumPy or ml_dtypes name of the element type."""
        return self._element.name

    @property
    def nbytes(self) -> int:
        return (self.size * self._element.bits + 7) // 8

    @abstractmethod
    def read(self, start: int, stop: int) -> Array:
        """Elements `start` to `stop` in C order, as a flat array in native byte order.

        Types that NumPy lacks come as unsigned codes: uint16 for bfloat16, uint8 below that.
        """

    def numpy(self) -> Array:
        """The whole tensor in memory."""
        return self._element.typed(self.read(0, self.size)).reshape(self.shape)

    def _values(self, start: int, stop: int) -> Array:
        return self._element.decode(self.read(start, stop))

    def _chunks(self, start: int, stop: int, step: int) -> Iterator[Array]:
        """A bounded range, `step` at a time. Each array is valid until the next is asked for."""
        block = self.read(start, stop)
        for offset in range(0, stop - start, step):
            yield block[offset : offset + step]

    def _runs(self, starts: Sequence[int], length: int) -> Array:
        """Equally long ranges as the rows of one array."""
        return np.stack([self.read(start, start + length) for start in starts])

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
        return self._runs((start,), stop - start)[0]

    def _runs(self, starts: Sequence[int], length: int) -> Array:
        if self._element.bits < 8:
            return np.stack([self._unpack(start, length) for start in starts])
        rows = np.empty((len(starts), length), self._element.storage)
        if not rows.nbytes:
            return rows
        buffer, width = rows.reshape(-1).view(np.uint8).data, rows.itemsize
        run = length * width
        try:
            with self._source._opened() as fill:
                for row, start in enumerate(starts):
                    fill(buffer[row * run : (row + 1) * run], self._offset + start * width)
        except (OSError, FormatError) as error:
            raise self._named(error) from error
        return self._native(rows)

    def _chunks(self, start: int, stop: int, step: int) -> Iterator[Array]:
        if stop - start <= step or self._element.bits < 8 or self.seek_cost >= SLOW_SEEK:
            yield from super()._chunks(start, stop, step)
            return
        # One small buffer, reused, stays in the processor's cache.
        chunk = np.empty(step, self._element.storage)
        buffer, width = chunk.view(np.uint8).data, chunk.itemsize
        try:
            with self._source._opened() as fill:
                for first in range(start, stop, step):
                    count = min(step, stop - first)
                    fill(buffer[: count * width], self._offset + first * width)
                    yield self._native(chunk[:count])
        except (OSError, FormatError) as error:
            raise self._named(error) from error

    def _named(self, error: Exception) -> FormatError:
        return FormatError(f"{self._source.name}: {cause_of(error)}")

    def _native(self, stored: Array) -> Array:
        if not self._big_endian:
            return stored
        parts = stored.view(np.uint16) if self.dtype == "complex32" else stored
        return parts.byteswap().view(stored.dtype)

    def _unpack(self, start: int, length: int) -> Array:
        bits = self._element.bits
        first, skip = divmod(start * bits, 8)
        octets = StoredTensor(self._source, self._offset, (self.nbytes,), "uint8")
        packed = octets.read(first, ((start + length) * bits + 7) // 8)
        stream = np.unpackbits(packed, bitorder="little")[skip : skip + length * bits]
        return np.packbits(stream.reshape(length, bits), axis=1, bitorder="little").reshape(-1)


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
        return flat if flat.dtype.hasobject else flat.view(self._element.storage)


class HollowTensor(Tensor):
    """Shape and dtype whose values cannot be had, such as a tensor on the meta device."""

    def __init__(self, shape: Sequence[int], element: AnyType, why: str) -> None:
        super().__init__(shape, element)
        self._why = why

    def read(self, start: int, stop: int) -> Array:
        raise FormatError(self._why)


def chunk_length(*tensors: Tensor) -> int:
    """CHUNK, or fewer where elements are wide (long strings)."""
    widest = max(tensor._element.bits for tensor in tensors)
    return CHUNK if widest <= 64 else max(1, CHUNK * 64 // widest)


def value_chunks(tensor: Tensor, step: int | None = None) -> Iterator[Array]:
    """All values in C order, `step` at a time, in flat memory."""
    step = step or chunk_length(tensor)
    block = step * max(1, 8 * chunk_length(tensor) // step)
    for start in range(0, tensor.size, block):
        for stored in tensor._chunks(start, min(start + block, tensor.size), step):
            yield tensor._element.decode(stored)


def unravel(position: int, shape: Shape) -> Shape:
    index = []
    for extent in reversed(shape):
        position, remainder = divmod(position, extent)
        index.append(remainder)
    return tuple(reversed(index))

"""Byte sources: anything that has a size and can be read at an offset."""

from __future__ import annotations

import io
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from tensordiff._base.errors import DetachedFileError, FormatError
from tensordiff._base.records import NamedTuple

from .dtypes import Array

Fill = Callable[[memoryview, int], None]
# Reads that cost this many bytes to start are few and large.
SLOW_SEEK = 1 << 16


class Source(ABC):
    """Read-only bytes. Picklable, and holds no open file.

    `name` is safe to print: it carries no credentials.
    """

    name: str
    size: int
    # Skipping fewer bytes than this costs more than reading them.
    seek_cost = 2048

    @abstractmethod
    def opened(self) -> AbstractContextManager[Fill]:
        """A function that fills a whole buffer from an offset, for a run of reads."""

    def read_into(self, buffer: memoryview, offset: int) -> None:
        with self.opened() as fill:
            fill(buffer, offset)

    def read_runs_into(self, buffer: memoryview, offsets: Array) -> None:
        """Fill equal parts of the buffer, each from its own offset."""
        run = len(buffer) // len(offsets)
        with self.opened() as fill:
            for number, offset in enumerate(offsets.tolist()):
                fill(buffer[number * run : (number + 1) * run], offset)

    def held_bytes(self, start: int, stop: int) -> memoryview | None:
        """This range, if it has been read ahead."""
        return None

    def extent(self, start: int, stop: int) -> Extent | None:
        """The bytes of a file that reading this range needs, where that is known."""
        return None

    def _sibling(self, relative: str) -> Source:
        raise FormatError("it is not in a folder")

    def check_range(self, offset: int, length: int) -> None:
        if offset < 0 or length < 0 or offset + length > self.size:
            raise FormatError(
                f"cut short or damaged: it needs bytes {offset:,} to {offset + length:,}"
                f" but has {self.size:,} (an unfinished download or copy?)"
            )

    def read(self, offset: int, length: int) -> bytes:
        """Exactly `length` bytes, or FormatError."""
        self.check_range(offset, length)
        buffer = bytearray(length)
        if length:
            self.read_into(memoryview(buffer), offset)
        return bytes(buffer)

    def sibling(self, name: str) -> Source:
        """The file that this one refers to as `name`. It must lie in or below the same folder."""
        relative = posixpath.normpath(name.replace("\\", "/"))
        first = relative.partition("/")[0]
        if first in ("", ".", "..") or first.endswith(":") or "\0" in name:
            raise FormatError(f"it names {name!r}, which is outside its folder")
        try:
            return self._sibling(relative)
        except FileNotFoundError:
            raise FormatError(f"it needs {name}, which is missing") from None

    def open(self) -> io.BufferedReader:
        """A seekable binary file, for libraries that want one."""
        return io.BufferedReader(_SourceFile(self), max(self.seek_cost // 16, 8192))


@dataclass(frozen=True, eq=False)
class Held:
    """Bytes that were read ahead."""

    start: int
    stop: int
    data: memoryview


class WholeFile(Source):
    """A file on a disk or a server. It can serve small reads from one larger read."""

    def __init__(self, name: str, size: int) -> None:
        self.name, self.size = name, size
        self.held: list[Held] = []

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"held": []}

    def extent(self, start: int, stop: int) -> Extent:
        return Extent(self, start, stop)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        if (data := self.held_bytes(offset, offset + len(buffer))) is None:
            super().read_into(buffer, offset)
        else:
            buffer[:] = data

    def held_bytes(self, start: int, stop: int) -> memoryview | None:
        for held in self.held[:]:  # a copy, since other threads change the list
            if held.start <= start and stop <= held.stop:
                return held.data[start - held.start : stop - held.start]
        return None


class Extent(NamedTuple):
    file: WholeFile
    start: int
    stop: int


class Detached(WholeFile):
    """A copy of a file, such as git makes, that must not take its neighbours for its own."""

    def __init__(self, base: Source) -> None:
        super().__init__(base.name, base.size)
        self._base = base

    def opened(self) -> AbstractContextManager[Fill]:
        return self._base.opened()

    def _sibling(self, relative: str) -> Source:
        raise DetachedFileError(f"it needs {relative}, which was not handed over with it")


class BytesSource(Source):
    def __init__(self, data: bytes, name: str = "<memory>") -> None:
        self.name, self.size, self._data = name, len(data), data

    def opened(self) -> AbstractContextManager[Fill]:
        return nullcontext(self._fill)

    def _fill(self, buffer: memoryview, offset: int) -> None:
        buffer[:] = memoryview(self._data)[offset : offset + len(buffer)]


class Window(Source):
    """A byte range of another source."""

    def __init__(self, base: Source, offset: int, size: int) -> None:
        base.check_range(offset, size)
        self.name, self.size, self.seek_cost = base.name, size, base.seek_cost
        self._base, self._offset = base, offset

    def _start(self) -> int:
        return self._offset

    @contextmanager
    def opened(self) -> Iterator[Fill]:
        start = self._start()
        with self._base.opened() as fill:
            yield lambda buffer, offset: fill(buffer, start + offset)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self._base.read_into(buffer, self._start() + offset)

    def read_runs_into(self, buffer: memoryview, offsets: Array) -> None:
        self._base.read_runs_into(buffer, self._start() + offsets)

    def extent(self, start: int, stop: int) -> Extent | None:
        return self._base.extent(self._offset + start, self._offset + stop)


class _SourceFile(io.RawIOBase):
    def __init__(self, source: Source) -> None:
        self._source, self._position = source, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._source.size)[whence]
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._source.size - self._position))
        if count:
            self._source.read_into(memoryview(buffer)[:count], self._position)
        self._position += count
        return count


def same_bytes(first: Source, second: Source) -> bool:
    """It stops at the first difference."""
    if first.size != second.size:
        return False
    step = 1 << 22
    pieces = ((start, min(step, first.size - start)) for start in range(0, first.size, step))
    return all(first.read(*piece) == second.read(*piece) for piece in pieces)

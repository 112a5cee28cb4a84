"""Byte sources: anything that has a size and can be read at an offset."""

from __future__ import annotations

import io
import os
import posixpath
import stat
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from .errors import FormatError
from .output import note_input

Fill = Callable[[memoryview, int], None]


class Source(ABC):
    """Read-only bytes. Picklable, and holds no open file.

    `name` is safe to print: it carries no credentials.
    """

    name: str
    size: int
    # Skipping fewer bytes than this costs more than reading them.
    seek_cost = 4096

    @abstractmethod
    def _opened(self) -> AbstractContextManager[Fill]:
        """A function that fills a whole buffer from an offset, for a run of reads."""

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
            with self._opened() as fill:
                fill(memoryview(buffer), offset)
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


class FileSource(Source):
    """A local file. A change of size or time after it was found fails every later read."""

    def __init__(self, path: str) -> None:
        try:
            status = os.stat(path)
        except FileNotFoundError:
            if os.path.islink(path):
                raise FormatError(f"a dangling link to {os.readlink(path)}") from None
            raise
        if not stat.S_ISREG(status.st_mode):
            raise NotAFileError("not a regular file (a pipe, socket, device or folder)")
        note_input(status)
        self.name = path
        self.size = status.st_size
        self._path = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
        self._modified = status.st_mtime_ns

    def _opened(self) -> AbstractContextManager[Fill]:
        return _OpenFile(self._path, self.size, self._modified)

    def _sibling(self, relative: str) -> Source:
        return FileSource(os.path.join(os.path.dirname(self.name), relative))


class NotAFileError(FormatError):
    pass


class _OpenFile(AbstractContextManager[Fill]):
    def __init__(self, path: str, size: int, modified: int) -> None:
        self._stamp = size, modified
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)

    def __enter__(self) -> Fill:
        return self._fill

    def _fill(self, buffer: memoryview, offset: int) -> None:
        while (count := os.preadv(self._descriptor, [buffer], offset)) < len(buffer):
            if not count:
                raise FormatError("the file shrank while it was being read")
            buffer, offset = buffer[count:], offset + count

    def __exit__(self, raised: Any, *_: Any) -> None:
        try:
            status = os.fstat(self._descriptor)
        finally:
            os.close(self._descriptor)
        if not raised and (status.st_size, status.st_mtime_ns) != self._stamp:
            raise FormatError("the file changed while it was being read")


class BytesSource(Source):
    def __init__(self, data: bytes, name: str = "<memory>") -> None:
        self.name, self.size, self._data = name, len(data), data

    def _opened(self) -> AbstractContextManager[Fill]:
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
    def _opened(self) -> Iterator[Fill]:
        start = self._start()
        with self._base._opened() as fill:
            yield lambda buffer, offset: fill(buffer, start + offset)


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
            with self._source._opened() as fill:
                fill(memoryview(buffer)[:count], self._position)
        self._position += count
        return count

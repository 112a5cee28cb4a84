"""One temporary file for all that an input unpacks to."""

from __future__ import annotations

import io
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any

from tensordiff._base import limits
from tensordiff._base.errors import FormatError, LimitError
from tensordiff._tensor.source import Fill, Source, Window

from . import system, temporary
from .local import FileSource

STEP = 1 << 20
_ZEROS = bytes(STEP)


class Spool(Source):
    """It has no name, so nothing of it is left, however the process ends."""

    def __init__(self, stored_bytes: int) -> None:
        """`stored_bytes` is the size of the whole input."""
        self.name, self.size = "<unpacked>", 0
        self._most_bytes = limits.FREE_BYTES + limits.INFLATION * stored_bytes
        self._most_parsed = limits.INFLATION_FREE_BYTES + limits.INFLATION * stored_bytes
        self._unpacked = 0  # also what was thrown away, since that took its time
        self._parsed: int | None = 0
        self._file: io.FileIO | None = None
        self._copy: FileSource | None = None
        self._lock = threading.Lock()
        self.adding = threading.RLock()  # held by a thread that unpacks a file
        self._awaited: list[weakref.WeakMethod[Callable[[], Source]]] = []
        self._cleanup = ExitStack()
        weakref.finalize(self, self._cleanup.close)

    def add(self, pieces: Iterable[bytes]) -> Source:
        start, has_data = self.size, False
        try:
            for piece in pieces:
                # Every format begins with a header, so a long run of zeros there is no dump.
                has_data = has_data or piece != _ZEROS[: len(piece)]
                self._unpacked += len(piece)
                if self._unpacked > self._most_bytes or (
                    not has_data and self.size - start > self._most_parsed
                ):
                    raise LimitError("the input inflates past the limit")
                self._append(piece)
        except BaseException:
            self.size = start
            if self._file:
                with suppress(OSError):
                    self._file.truncate(start)
            raise
        return Window(self, start, self.size - start)

    def _append(self, piece: bytes) -> None:
        import tempfile

        with self._lock, temporary.failures():
            if self._file is None:
                self._file = self._cleanup.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
            if piece == _ZEROS:  # as a hole, which takes no room
                self._file.truncate(self.size + STEP)
            else:
                self._file.seek(self.size)
                system.write_all(self._file, piece)
        self.size += len(piece)

    def await_from(self, unpack: Callable[[], Source]) -> None:
        """That method adds a file once it is read. Another process cannot wait for that."""
        self._awaited.append(weakref.WeakMethod(unpack))

    @property
    def is_parsing(self) -> bool:
        return self._parsed is not None

    def end_of_parsing(self) -> None:
        """What is read before this may be held in memory, and so has a far lower limit."""
        self._parsed = None

    def opened(self) -> AbstractContextManager[Fill]:
        return nullcontext(self._fill)

    def _fill(self, buffer: memoryview, offset: int) -> None:
        if self._parsed is not None:
            self._parsed += len(buffer)
            if self._parsed > self._most_parsed:
                raise LimitError("what must be held in memory inflates past the limit")
        assert self._file  # there is nothing to read before the first piece
        with nullcontext() if system.reads_leave_position() else self._lock:
            while buffer:
                if not (count := system.read_at(self._file.fileno(), buffer, offset)):
                    raise FormatError("the unpacked data ends early")
                buffer, offset = buffer[count:], offset + count

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process, such as a Dask worker, needs a file with a name."""
        if self._copy is None:
            for unpack in filter(None, (method() for method in self._awaited)):
                with suppress(FormatError):  # its reads will say so
                    unpack()
            path = temporary.name_in(self._cleanup.enter_context(temporary.folder()))
            with temporary.failures(), open(path, "xb") as file:
                for start in range(0, self.size, STEP):
                    file.write(self.read(start, min(STEP, self.size - start)))
            self._copy = FileSource(path)
        return Window, (self._copy, 0, self.size)

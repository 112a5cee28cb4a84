"""A gzip file whose header is read at once, and whose data is unpacked only if it is read."""

from __future__ import annotations

import gzip
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from tensordiff._base.errors import FormatError, cause_of
from tensordiff._tensor.source import Fill, Source

from .packed import Member
from .spool import STEP, Spool

MAGIC = b"\x1f\x8b"
_HEAD_BYTES = 1 << 16  # most headers fit; a file that is no longer is not worth deferring
_TRAILER_BYTES = 4


def deferred(source: Source, spool: Spool) -> Source | None:
    """None unless it is a gzip file of some size.

    The size is what its last bytes state, which is wrong if it is cut short, in several members or
    past 4 GiB. So give it only to a reader that holds the size against the header.
    """
    if source.size <= _TRAILER_BYTES or source.read(0, len(MAGIC)) != MAGIC:
        return None
    size = int.from_bytes(source.read(source.size - _TRAILER_BYTES, _TRAILER_BYTES), "little")
    return _Deferred(source, size, spool) if size > _HEAD_BYTES else None


class _Deferred(Source):
    def __init__(self, packed: Source, size: int, spool: Spool) -> None:
        self.name, self.size = packed.name, size
        self._packed, self._spool = packed, spool
        self._plain: Source | None = None
        self._damage: str | None = None
        spool.await_from(self.unpacked)

    def opened(self) -> AbstractContextManager[Fill]:
        return nullcontext(self._fill) if self._spool.is_parsing else self.unpacked().opened()

    def _fill(self, buffer: memoryview, offset: int) -> None:
        """No checksum covers what it takes from the head, so no tensor's values come this way."""
        if (stop := offset + len(buffer)) > _HEAD_BYTES:
            return self.unpacked().read_into(buffer, offset)
        with self._opened_by_gzip() as file:
            head = file.read(stop)
        if len(head) < stop:
            raise FormatError("its compressed data ends early")
        buffer[:] = head[offset:]

    def unpacked(self) -> Source:
        with self._spool.adding:
            if self._plain is None and self._damage is None:
                try:
                    with self._opened_by_gzip() as file:
                        plain = self._spool.add(iter(lambda: file.read(STEP), b""))
                    if plain.size != self.size:
                        raise FormatError("it unpacks to another size than it states")
                    self._plain = plain
                except FormatError as error:
                    self._damage = str(error)  # or each of its tensors would unpack it again
        if self._plain is None:
            raise FormatError(self._damage)
        return self._plain

    @contextmanager
    def _opened_by_gzip(self) -> Iterator[gzip.GzipFile]:
        try:
            with self._packed.open() as file, gzip.open(file) as plain:
                yield plain
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise FormatError(f"its compressed data is damaged ({cause_of(error)})") from None

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return Member, (self.unpacked(), self.name)
        except FormatError as error:
            return _Damaged, (self.name, self.size, str(error))


class _Damaged(Source):
    """What another process gets in its place, so that the fault is that of a read there too."""

    def __init__(self, name: str, size: int, cause: str) -> None:
        self.name, self.size, self._cause = name, size, cause

    def opened(self) -> AbstractContextManager[Fill]:
        raise FormatError(self._cause)

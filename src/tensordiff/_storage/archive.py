"""Members of zip archives as byte sources, stored or deflated."""

from __future__ import annotations

import os
import struct
import threading
import zlib
from collections import OrderedDict
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from tensordiff._base import limits
from tensordiff._base.errors import FormatError, LimitError
from tensordiff._base.records import NamedTuple
from tensordiff._tensor.source import Extent, Fill, Source, Window

MAGIC = b"PK\x03\x04"
_END_MAGIC, _END_RECORD_BYTES = b"PK\x05\x06", 22
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_USUAL_HEADER_BYTES = 256


def members(source: Source) -> dict[str, Source]:
    """The files of an archive, in its own order. Reads the central directory only."""
    import zipfile

    try:
        with source.open() as file, zipfile.ZipFile(file) as archive:
            listed, end_record = archive.infolist(), _END_RECORD_BYTES + len(archive.comment)
    except zipfile.BadZipFile:
        raise FormatError(
            "cut short or damaged: its zip directory is missing (an unfinished download or copy?)"
        ) from None
    starts_late = min((info.header_offset for info in listed), default=0) > 0
    if starts_late or source.read(source.size - end_record, 4) != _END_MAGIC:
        raise FormatError(
            "other data lies outside its archive (several objects saved to one file?)"
        )
    found: dict[str, Source] = {}
    end = 0
    for info in sorted(listed, key=lambda info: info.header_offset):
        # Members that share their bytes are how zip bombs get past the ratio of deflate.
        if info.header_offset < end:
            raise FormatError(f"its member {info.filename} overlaps another")
        end = info.header_offset + _LOCAL_HEADER.size + info.compress_size
    for info in listed:
        name = info.filename
        if name.endswith("/") or name.startswith("__MACOSX/"):
            continue
        if name in found:
            raise FormatError(f"it holds two members named {name}")
        if info.flag_bits & 1 or info.compress_type not in (0, zlib.DEFLATED):
            raise FormatError(f"{name} is encrypted, or compressed with other than deflate")
        raw = _Member(source, info.header_offset, info.compress_size)
        found[name] = Inflated(raw, info.file_size) if info.compress_type else raw
    return found


def holds(source: Source, head: bytes, endings: tuple[str, ...]) -> bool:
    """Whether this is an archive with a member whose name has one of these endings."""
    if not head.startswith(MAGIC):
        return False
    first_name = head[30 : 30 + int.from_bytes(head[26:28], "little")]
    try:
        return first_name.decode("latin-1").endswith(endings) or any(
            name.endswith(endings) for name in members(source)
        )
    except FormatError:
        return False


class MemoryBudget:
    """For the members of one archive that are loaded whole."""

    def __init__(self) -> None:
        self._left = limits.INFLATION_FREE_BYTES

    def spend(self, source: Source) -> None:
        """Refuse a member that would inflate out of proportion, before it is loaded."""
        if isinstance(source, Inflated):
            excess = source.size - limits.INFLATION_IN_MEMORY * source.raw.size
            if excess > self._left:
                raise LimitError(f"a pickle inflates to {source.size:,} bytes, past the limit")
            self._left -= excess


def check_fits_memory(source: Source) -> None:
    MemoryBudget().spend(source)


class _Member(Window):
    """Finds its data on first use, since only the local header says where that starts."""

    _data_offset: int | None = None

    def _start(self) -> int:
        if self._data_offset is None:
            header = self._base.read(self._offset, _LOCAL_HEADER.size)
            magic, name_length, extra_length = _LOCAL_HEADER.unpack(header)
            if magic != MAGIC:
                raise FormatError(f"damaged: no zip member starts at byte {self._offset:,}")
            start = self._offset + _LOCAL_HEADER.size + name_length + extra_length
            self._base.check_range(start, self.size)
            self._data_offset = start
        return self._data_offset

    def extent(self, start: int, stop: int) -> Extent | None:
        # With the header, since it has to be read too.
        end = min(self._offset + _USUAL_HEADER_BYTES + stop, self._base.size)
        return self._base.extent(self._offset, end) if start < _USUAL_HEADER_BYTES else None


class _Cursor(NamedTuple):
    consumed: int
    state: Any


_STEP = 1 << 20
_KEPT_CURSORS = 64
# Deflate has no random access. Recent positions are kept, so reading on costs no restart.
_cursors: OrderedDict[tuple[bytes, int], _Cursor] = OrderedDict()
_cursors_lock = threading.Lock()
# Threads take turns on one stream, so each starts where the one before it stopped.
_stream_locks = [threading.Lock() for _ in range(61)]


class Inflated(Source):
    seek_cost = 1 << 22

    def __init__(self, raw: Source, size: int) -> None:
        if size > limits.INFLATION * raw.size + _STEP:
            raise FormatError(f"a member claims to inflate from {raw.size:,} to {size:,} bytes")
        self.name, self.size, self.raw = raw.name, size, raw
        self._stream = os.urandom(16)

    def opened(self) -> AbstractContextManager[Fill]:
        return nullcontext(self._fill)

    def _fill(self, buffer: memoryview, offset: int) -> None:
        with _stream_locks[hash(self._stream) % len(_stream_locks)]:
            position, (consumed, state) = self._nearest(offset)
            stop, pending = offset + len(buffer), b""
            while position < stop:
                goal = offset if position < offset else stop
                if not pending:
                    wanted = max(4096, min(stop - position, _STEP // 4))
                    pending = self.raw.read(consumed, min(wanted, self.raw.size - consumed))
                try:
                    data = state.decompress(pending, min(goal - position, _STEP))
                except zlib.error as error:
                    raise FormatError(f"damaged compressed data: {error}") from None
                used = len(pending) - len(state.unconsumed_tail)
                if not data and (state.eof or not used):
                    raise FormatError("cut short: its compressed data ends early")
                if position >= offset:
                    buffer[position - offset : position - offset + len(data)] = data
                position, consumed = position + len(data), consumed + used
                pending = state.unconsumed_tail
                if position in (offset, stop) and position < self.size:
                    self._keep(position, _Cursor(consumed, state.copy()))

    def _nearest(self, offset: int) -> tuple[int, _Cursor]:
        with _cursors_lock:
            kept = [at for stream, at in _cursors if stream == self._stream and at <= offset]
            if not kept:
                return 0, _Cursor(0, zlib.decompressobj(-zlib.MAX_WBITS))
            consumed, state = _cursors[self._stream, max(kept)]
            return max(kept), _Cursor(consumed, state.copy())

    def _keep(self, position: int, cursor: _Cursor) -> None:
        with _cursors_lock:
            _cursors[self._stream, position] = cursor
            if len(_cursors) > _KEPT_CURSORS:
                _cursors.popitem(last=False)

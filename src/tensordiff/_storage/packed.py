"""Compressed files and tar archives, as sources that can be read at any offset."""

from __future__ import annotations

import importlib
import posixpath
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import BinaryIO

from tensordiff._base import limits
from tensordiff._base.errors import FormatError, LimitError, require
from tensordiff._tensor.source import Fill, Source, Window

from .spool import STEP, Spool

_MODULES = {b"\x1f\x8b": "gzip", b"\xfd7zXZ\0": "lzma", b"\x5d\0\0": "lzma", b"BZh": "bz2"}
_ZSTD, _ZLIB = b"\x28\xb5\x2f\xfd", re.compile(rb"\x78[\x01\x5e\x9c\xda]")
_TAR_BLOCK = 512


class Member(Source):
    """A file within an archive or a compressed file, under a name of its own."""

    def __init__(
        self,
        base: Source,
        name: str,
        relative: str = "",
        all_members: Mapping[str, Source] | None = None,
    ) -> None:
        self.name, self.size, self.seek_cost = name, base.size, base.seek_cost
        self._base, self._relative, self._all = base, relative, all_members

    def opened(self) -> AbstractContextManager[Fill]:
        return self._base.opened()

    def _sibling(self, relative: str) -> Source:
        path = posixpath.join(posixpath.dirname(self._relative), relative)
        if self._all is None or path not in self._all:
            raise FileNotFoundError(relative)
        return Member(
            self._all[path], posixpath.join(posixpath.dirname(self.name), relative), path, self._all
        )


def _pieces(file: BinaryIO, head: bytes) -> Iterator[bytes] | None:
    if module := next((name for magic, name in _MODULES.items() if head.startswith(magic)), None):
        inner = importlib.import_module(module).open(file)
    elif head.startswith(_ZSTD):
        inner = (
            require("zstandard", "zstd")
            .ZstdDecompressor()
            .stream_reader(file, read_across_frames=True)
        )
    else:
        return _of_zlib(file) if _ZLIB.match(head) else None
    return iter(lambda: inner.read(STEP), b"")


def _of_zlib(file: BinaryIO) -> Iterator[bytes]:
    state = zlib.decompressobj()
    while not state.eof:
        data = state.unconsumed_tail or file.read(STEP)
        if not (piece := state.decompress(data, STEP)) and not data:
            raise EOFError("its compressed data ends early")
        yield piece
    if state.unused_data or file.read(1):
        raise FormatError("other data follows its compressed data")


def decompressed(source: Source, spool: Spool) -> Source | None:
    """In the spool, since these formats can only be read forward. None if it is not one."""
    with source.open() as file:
        pieces = _pieces(file, source.read(0, min(source.size, 8)))
        return None if pieces is None else Member(spool.add(pieces), source.name)


def tar_members(source: Source) -> dict[str, Source]:
    import tarfile

    found: dict[str, Source] = {}
    with source.open() as file, tarfile.open(fileobj=file, mode="r:") as archive:
        for count, info in enumerate(archive):
            name = posixpath.normpath(info.name)
            if count > limits.ENTRIES:
                raise LimitError(f"more than {limits.ENTRIES:,} members, past the limit")
            if info.islnk() and (target := posixpath.normpath(info.linkname)) in found:
                found[name] = found[target]
            elif not info.isdir():
                if not info.isreg() or info.issparse() or name in found:
                    raise FormatError(f"its member {name} is a link, sparse, or there twice")
                found[name] = Window(source, info.offset_data, info.size)
        # The library takes a cut or a damaged header for the end.
        if source.read(archive.offset, _TAR_BLOCK).strip(b"\0"):
            raise FormatError("a member's header is damaged")
    for start in range(archive.offset, source.size, STEP):
        if source.read(start, min(STEP, source.size - start)).strip(b"\0"):
            raise FormatError("other data follows its end, as when two archives are joined")
    return found

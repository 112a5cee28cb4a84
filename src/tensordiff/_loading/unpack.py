"""Opens an archive as if it were a folder, and a compressed file as if it were plain."""

from __future__ import annotations

import posixpath
import re

from tensordiff._base.errors import FormatError
from tensordiff._formats import built_in
from tensordiff._formats.damage import explained, head_of
from tensordiff._formats.foreign import is_tar
from tensordiff._formats.interface import Contents, Reader
from tensordiff._storage import archive, packed
from tensordiff._storage.deferred import deferred
from tensordiff._storage.spool import Spool
from tensordiff._tensor.source import Source

_PACKING = re.compile(r"(\.tar)?\.(gz|xz|lzma|bz2|zstd?|z)$|\.(tar|tgz|nemo|keras)$", re.IGNORECASE)
_CHECKING_THEIR_SIZE = (built_in.NPY, built_in.SAFETENSORS)


def plain_name(name: str) -> str:
    return _PACKING.sub("", name)


def with_data_left_packed(source: Source, reader: Reader | None, spool: Spool) -> Contents | None:
    """From the header of a gzip file alone, if that accounts for its stated size to the byte."""
    if reader not in _CHECKING_THEIR_SIZE or not (plain := deferred(source, spool)):
        return None
    assert reader
    try:
        return explained(reader, plain)
    except FormatError:
        return None  # unpacking it will show whether it is damaged


def unpacked(source: Source, spool: Spool) -> Source | dict[str, Source] | None:
    """The plain file, or the members by their paths. None if it is not packed in a known way."""
    plain = packed.decompressed(source, spool)
    if is_tar(head_of(plain or source)):
        members = packed.tar_members(plain or source)
    elif source.name.lower().endswith(".keras"):
        members = archive.members(source)
    else:
        return plain
    if outside := [name for name in members if name.startswith("/") or ".." in name.split("/")]:
        raise FormatError(f"it names {outside[0]!r}, which is outside itself")
    # An archive of a folder stands for that folder.
    tops = {name.partition("/")[0] if "/" in name else "" for name in members}
    top = f"{tops.pop()}/" if len(tops) == 1 and "" not in tops else ""
    return {
        name.removeprefix(top): packed.Member(
            member, posixpath.join(source.name, name), name, members
        )
        for name, member in members.items()
    }

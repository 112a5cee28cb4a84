"""Files from `torch.save`, zip and legacy, and plain pickles. torch is not imported."""

from __future__ import annotations

from typing import Any

from ..._core.errors import FormatError
from ..._core.source import Source, Window
from ..._storage import archive
from ..interface import Contents, Reader, read_header
from ..pickles import machine
from ..pickles.reading import contents_of, read_pickles
from ..pickles.torch_tensors import Storage, describe_storage, read_legacy

_LEGACY_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")
_PICKLE = "data.pkl"


def _is_legacy(head: bytes) -> bool:
    return head.startswith(b"\x80") and _LEGACY_MAGIC in head[:24]


def _sniff(source: Source, head: bytes) -> bool:
    return _is_legacy(head) or archive.holds(source, head, _PICKLE)


def read(source: Source) -> Contents:
    head = source.read(0, min(source.size, 24))
    if head.startswith(archive.MAGIC):
        return _read_zip(source)
    if _is_legacy(head):
        return contents_of(source, *read_legacy(source))
    if not head.startswith(b"\x80") and not source.name.lower().endswith((".pkl", ".pickle")):
        raise FormatError("not a torch file; give headerless data with --raw, or --exclude it")
    return read_pickles(source)


def _read_zip(source: Source) -> Contents:
    members = archive.members(source)
    pickles = [name for name in members if name.rpartition("/")[2] == _PICKLE]
    if len(pickles) != 1:
        raise FormatError(f"a zip archive with {len(pickles)} members named {_PICKLE}, not one")
    folder = pickles[0].removesuffix(_PICKLE)
    order = members.get(f"{folder}byteorder")
    big_endian = order is not None and read_header(order, 0, order.size) == b"big"

    def resolve(identity: Any) -> Storage:
        key, dtype, size = describe_storage(identity)
        if (member := members.get(f"{folder}data/{key}")) is None:
            raise FormatError(f"its member data/{key} is missing")
        return Storage(
            member if member.size == size else Window(member, 0, size), dtype, big_endian
        )

    archive.check_fits_memory(members[pickles[0]])
    value, _ = machine.load(members[pickles[0]])
    if f"{folder}constants.pkl" in members:
        warning = "TorchScript code and its constants are not compared"
        return contents_of(source, value, resolve, [warning])
    return contents_of(source, value, resolve)


READER = Reader("torch", read, (".pt", ".pth", ".ckpt", ".bin", ".pkl", ".pickle"), _sniff)

"""Files from `torch.save`, zip and legacy, and plain pickles. torch is not imported."""

from __future__ import annotations

from tensordiff._base.errors import FormatError
from tensordiff._formats import joblib
from tensordiff._formats.interface import Contents
from tensordiff._formats.pickles.reading import contents_of, looks_like_a_pickle
from tensordiff._formats.pickles.torch_tensors import read_legacy
from tensordiff._storage import archive
from tensordiff._tensor.source import Source

from . import archives, exported

_LEGACY_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")


def _is_legacy(head: bytes) -> bool:
    return head.startswith(b"\x80") and _LEGACY_MAGIC in head[:24]


def sniff(source: Source, head: bytes) -> bool:
    if _is_legacy(head) or looks_like_a_pickle(source, head):
        return True
    markers = archives.PICKLE, archives.PACKAGE_MARKER, *exported.MARKERS
    return archive.holds(source, head, markers)


def read(source: Source) -> Contents:
    head = source.read(0, min(source.size, 256))
    if head.startswith(archive.MAGIC):
        members = archive.members(source)
        if any(name.endswith(exported.MARKERS) for name in members):
            return exported.read(members, read)
        if any(name.endswith(archives.PACKAGE_MARKER) for name in members):
            return archives.read_package(source, members)
        return archives.read_saved(source, members)
    if _is_legacy(head):
        return contents_of(source, *read_legacy(source))
    is_named_so = source.name.lower().endswith((".pkl", ".pickle"))
    if not (head.startswith(b"\x80") or is_named_so or looks_like_a_pickle(source, head)):
        raise FormatError("not a torch file; give headerless data with --raw, or --exclude it")
    return joblib.read(source)

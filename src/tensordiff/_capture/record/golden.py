"""Golden dumps for the pytest fixture."""

from __future__ import annotations

import os
import re
import zlib
from pathlib import Path
from typing import Any

from tensordiff._base.errors import TensorDiffError
from tensordiff._formats.built_in import FINGERPRINT
from tensordiff._formats.damage import head_of, recognizes
from tensordiff._formats.recording import FORMAT, MANIFEST, RANK_MANIFEST, TENSOR_FILE
from tensordiff._loading.load import load_dump
from tensordiff._storage import temporary
from tensordiff._storage.local import FileSource
from tensordiff._storage.output import failures_of_writing, file_name_for, refuse_read_only

from .writer import writing

_LISTED = re.compile(r'"(?:file|fed|untouched)": *"([^"]+)"')


def folder_name(test: str) -> str:
    name = file_name_for(test)
    return name if name == test else f"{name}-{zlib.crc32(ascii(test).encode()):08x}"


def replace_golden(folder: Path, value: Any) -> None:
    """The old dump goes only once the new one is whole. Other files in the folder stay."""
    old = _files_of_the_dump(folder) if folder.exists() else set()
    for path in (folder, *(folder / name for name in old)):
        refuse_read_only(path)
    if isinstance(value, str | os.PathLike):
        dump = load_dump(value)
        unread = [*dump.unreadable.values(), *(f.as_unreadable for f in dump.foreign.values())]
        items = [*dump.items.values(), *(file.item for file in unread)]
        value = {item.key: item.leaf for item in items}
    scratch = temporary.name_in(folder.resolve().parent)
    with temporary.removing(scratch):
        with writing(scratch, fresh=True) as writer:
            writer.write("", value)
        with failures_of_writing(folder):
            if old:
                _swap_files(folder, old, Path(scratch))
            else:
                os.rename(scratch, folder)


def check_golden_fingerprint(path: Path) -> None:
    """The user did not choose this path, so only a fingerprint is replaced there."""
    if path.exists():
        file = FileSource(str(path))
        if not recognizes(FINGERPRINT, file, head_of(file)):
            raise TensorDiffError(f"{path}: not a fingerprint, so it is not replaced")


def _files_of_the_dump(folder: Path) -> set[str]:
    """Found by a search, since a manifest with a merge conflict must still be replaced."""
    if not (folder / MANIFEST).is_file() or FORMAT not in _text_of(folder / MANIFEST):
        raise TensorDiffError(f"{folder}: not a golden dump, so it is not replaced")
    present = os.listdir(folder)
    manifests = [MANIFEST, *filter(RANK_MANIFEST.fullmatch, present)]
    listed = {file for name in manifests for file in _LISTED.findall(_text_of(folder / name))}
    return {*manifests, *filter(TENSOR_FILE.fullmatch, listed.intersection(present))}


def _text_of(path: Path) -> str:
    return path.read_text("utf-8", "replace")


def _swap_files(folder: Path, old: set[str], scratch: Path) -> None:
    new = set(os.listdir(scratch))
    for name in new - old:
        if os.path.lexists(folder / name):
            raise TensorDiffError(
                f"{folder / name}: not part of the golden dump, so it is not replaced; move it away"
            )
    # In this order a cut leaves files missing, and never a mix of old and new that could pass.
    for name in old - {MANIFEST}:
        (folder / name).unlink()
    for name in (MANIFEST, *new - {MANIFEST}):
        os.replace(scratch / name, folder / name)

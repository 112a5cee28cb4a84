"""Golden dumps for the pytest fixture."""

from __future__ import annotations

import os
import tempfile
import zlib
from pathlib import Path
from typing import Any

from tensordiff._base.errors import TensorDiffError
from tensordiff._formats.recording import MANIFEST
from tensordiff._loading.load import load_dump
from tensordiff._storage.output import file_name_for

from .writer import writing


def folder_name(test: str) -> str:
    name = file_name_for(test)
    return name if name == test else f"{name}-{zlib.crc32(ascii(test).encode()):08x}"


def replace_golden(folder: Path, value: Any) -> None:
    """The old dump goes only once the new one is whole."""
    if folder.exists() and not (folder / MANIFEST).exists():
        raise TensorDiffError(f"{folder}: not a golden dump, so it is not replaced")
    if isinstance(value, str | os.PathLike):
        dump = load_dump(value)
        unread = [*dump.unreadable.values(), *(f.as_unreadable for f in dump.foreign.values())]
        items = [*dump.items.values(), *(file.item for file in unread)]
        value = {item.key: item.leaf for item in items}
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
        with writing(Path(scratch, "new"), fresh=True) as writer:
            writer.write("", value)
        if folder.exists():
            folder.rename(Path(scratch, "old"))
        Path(scratch, "new").rename(folder)

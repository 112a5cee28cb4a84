"""Lists the files below a local folder."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from .._core import keys, limits
from .._core.errors import FormatError, cause_of
from .._core.source import FileSource, NotAFileError, Source

HIDDEN = "a hidden folder, not entered"


class Found(NamedTuple):
    """A file, or why it cannot be opened. `harmless` means that no data can hide behind it."""

    relative: str
    source: Source | None
    problem: str = ""
    harmless: bool = False


def walk(root: str) -> list[Found]:
    return list(_walk(root, "", (), Counter()))


def _walk(
    folder: str, relative: str, above: tuple[tuple[int, int], ...], visits: Counter[tuple[int, int]]
) -> Iterator[Found]:
    status = os.stat(folder)
    identity = status.st_dev, status.st_ino
    if identity in above:
        yield Found(relative, None, "a link back to a folder above it", harmless=True)
        return
    visits[identity] += 1
    if visits[identity] > limits.FOLDER_VISITS or len(above) > limits.NESTING:
        raise FormatError(f"{relative} is nested too deeply, or reached through too many links")
    with os.scandir(folder) as scan:
        entries = list(scan)
    for entry in entries:
        path = keys.join(relative, entry.name)
        try:
            if not entry.is_dir():
                yield _file(entry.path, path)
            elif entry.name.startswith("."):
                yield Found(path, None, HIDDEN, harmless=True)
            else:
                yield from _walk(entry.path, path, (*above, identity), visits)
        except OSError as error:
            yield Found(path, None, cause_of(error))


def _file(path: str, relative: str) -> Found:
    try:
        return Found(relative, FileSource(path))
    except FormatError as error:
        return Found(relative, None, str(error), isinstance(error, NotAFileError))

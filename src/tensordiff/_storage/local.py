"""Files and folders on this machine."""

from __future__ import annotations

import os
import stat
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from tensordiff._base import keys, limits
from tensordiff._base.errors import FormatError, cause_of
from tensordiff._conventions import harmless
from tensordiff._outcome.codes import Code
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.source import Fill, Source, WholeFile

from . import system
from .folders import NOT_ENTERED, Found
from .inputs import Inputs

_Identity = tuple[int, int]  # device and inode


class NotAFileError(FormatError):
    pass


class FileSource(WholeFile):
    """A local file. A change of size or time after it was found fails every later read."""

    def __init__(self, path: str, inputs: Inputs | None = None) -> None:
        try:
            status = os.stat(path)
        except FileNotFoundError:
            if os.path.islink(path):
                raise FormatError(f"a dangling link to {os.readlink(path)}") from None
            raise
        if not stat.S_ISREG(status.st_mode):
            raise NotAFileError("not a regular file (a pipe, socket, device or folder)")
        if inputs:
            inputs.add(status)
        super().__init__(system.with_slashes(path), status.st_size)
        self._path = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
        self._modified, self._inputs = status.st_mtime_ns, inputs

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_inputs": None}

    def opened(self) -> _OpenFile:
        return _OpenFile(self._path, self.size, self._modified)

    def read_runs_into(self, buffer: memoryview, offsets: Array) -> None:
        file = self.opened()
        with file:
            done = system.read_runs_at(file.descriptor, buffer, offsets.astype(np.int64).data)
        if not done:
            super().read_runs_into(buffer, offsets)

    def _sibling(self, relative: str) -> Source:
        return FileSource(os.path.join(os.path.dirname(self.name), relative), self._inputs)


class _OpenFile(AbstractContextManager[Fill]):
    def __init__(self, path: str, size: int, modified: int) -> None:
        self._stamp = size, modified
        self.descriptor = system.open_for_reading(path)

    def __enter__(self) -> Fill:
        return self._fill

    def _fill(self, buffer: memoryview, offset: int) -> None:
        while (count := system.read_at(self.descriptor, buffer, offset)) < len(buffer):
            if not count:
                raise FormatError("the file shrank while it was being read")
            buffer, offset = buffer[count:], offset + count

    def __exit__(self, raised: Any, *_: Any) -> None:
        try:
            status = os.fstat(self.descriptor)
        finally:
            os.close(self.descriptor)
        if not raised and (status.st_size, status.st_mtime_ns) != self._stamp:
            raise FormatError("the file changed while it was being read")


def walk(root: str, inputs: Inputs) -> list[Found]:
    """The files below a folder."""
    return list(_Walk(inputs).folder(root, "", ()))


class _Walk:
    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._visits: Counter[_Identity] = Counter()

    def folder(self, folder: str, relative: str, above: tuple[_Identity, ...]) -> Iterator[Found]:
        status = os.stat(folder)
        identity = status.st_dev, status.st_ino
        if identity in above:
            yield Found(relative, None, "a link back to a folder above it", Code.NO_DATA)
            return
        self._visits[identity] += 1
        if self._visits[identity] > limits.FOLDER_VISITS or len(above) > limits.NESTING:
            raise FormatError(f"{relative} is nested too deeply, or reached through too many links")
        with os.scandir(folder) as scan:
            entries = list(scan)
        for entry in entries:
            path = keys.join(relative, entry.name)
            try:
                if not entry.is_dir():
                    yield self._file(entry.path, path)
                elif entry.name in harmless.FOLDERS:
                    yield Found(path, None, NOT_ENTERED, Code.NO_DATA)
                else:
                    yield from self.folder(entry.path, path, (*above, identity))
            except OSError as error:
                yield Found(path, None, cause_of(error))

    def _file(self, path: str, relative: str) -> Found:
        try:
            return Found(relative, FileSource(path, self._inputs))
        except FormatError as error:
            code = Code.NO_DATA if isinstance(error, NotAFileError) else None
            return Found(relative, None, str(error), code)

"""Writes files whole or not at all, and never over an input."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from tensordiff._base import urls
from tensordiff._base.errors import TensorDiffError, cause_of

from . import system
from .inputs import Inputs


def refuse_inside(path: str, inputs: Iterable[Any]) -> None:
    """Raise if `path` is one of the inputs, or lies in one that is a folder."""
    folder, name = os.path.split(os.path.abspath(path))
    # A link counts where it lies as well as where it leads.
    places = {os.path.realpath(path), os.path.join(os.path.realpath(folder), name)}
    for given in inputs:
        local = urls.local_path(os.fspath(given)) if isinstance(given, str | os.PathLike) else None
        if local is not None:
            real = os.path.realpath(local)
            if any(system.is_inside(place, real) for place in places):
                raise TensorDiffError(
                    f"{path}: it would be written to the input {local}; choose another place"
                )


def file_name_for(key: str) -> str:
    """A name that is safe on any file system. Different keys can get the same one."""
    name = re.sub(r"[^A-Za-z0-9_.-]", "_", key)
    return re.sub(r"^[.-]|^$", "_", name if len(name) <= 120 else f"{name[:40]}~{name[-79:]}")


class PendingFile:
    """Claims its place at once, so that a bad path fails before the work that would fill it."""

    def __init__(self, path: str, inputs: Inputs, append: bool = False) -> None:
        self._path, self._inputs, self._target = path, inputs, os.path.realpath(path)
        self._temporary: str | None = None
        self._stream: BinaryIO | None = None
        self._data = b""
        with self._failures():
            if append or (os.path.exists(path) and not stat.S_ISREG(os.stat(path).st_mode)):
                # A pipe or device has no name to swap.
                self._stream = open(path, "ab", buffering=0)  # noqa: SIM115
            else:
                folder = os.path.dirname(self._target)
                self._temporary = os.path.join(folder, f".tensordiff-{os.urandom(6).hex()}.tmp")
                open(self._temporary, "xb").close()

    @contextlib.contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TensorDiffError(f"{self._path}: cannot write it: {cause_of(error)}") from None

    @property
    def replaces_a_file(self) -> bool:
        return self._temporary is not None and os.path.exists(self._target)

    def check(self) -> None:
        if self._inputs.include(self._path):
            raise TensorDiffError(f"{self._path}: it is an input, so nothing is written over it")

    def write(self, data: bytes) -> None:
        """Prepare the whole content. Nothing shows until `commit`."""
        self._data = data
        if self._temporary:
            with self._failures(), open(self._temporary, "wb") as file:
                file.write(data)

    def commit(self) -> None:
        self.check()
        with self._failures():
            if self._temporary:
                os.replace(self._temporary, self._target)
            while self._stream and self._data:
                self._data = self._data[self._stream.write(self._data) :]

    def discard_target(self) -> None:
        """Remove what an earlier run left at this path."""
        if self._temporary and not self._inputs.include(self._path):
            with contextlib.suppress(OSError):
                os.unlink(self._target)

    def __enter__(self) -> PendingFile:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):
            if self._stream:
                self._stream.close()
            if self._temporary:
                os.unlink(self._temporary)

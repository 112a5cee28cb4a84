"""Writes files whole or not at all, and never over an input."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Iterable
from typing import Any

from .._core import urls
from .._core.errors import TensorDiffError, cause_of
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

    def __init__(self, path: str, inputs: Inputs) -> None:
        self._path, self._inputs = path, inputs
        self._temporary: str | None = None
        try:
            if os.path.exists(path) and not stat.S_ISREG(os.stat(path).st_mode):
                self._file = open(path, "wb")  # noqa: SIM115  # a pipe or device has no name to swap
            else:
                self._target = os.path.realpath(path)
                folder = os.path.dirname(self._target)
                self._temporary = os.path.join(folder, f".tensordiff-{os.urandom(6).hex()}.tmp")
                self._file = open(self._temporary, "xb")  # noqa: SIM115
        except OSError as error:
            raise self._failure(error) from None

    def _failure(self, error: OSError) -> TensorDiffError:
        return TensorDiffError(f"{self._path}: cannot write it: {cause_of(error)}")

    def check(self) -> None:
        if self._inputs.include(self._path):
            raise TensorDiffError(f"{self._path}: it is an input, so nothing is written over it")

    def commit(self, data: bytes) -> None:
        self.check()
        try:
            with self._file:
                self._file.write(data)
            if self._temporary:
                os.replace(self._temporary, self._target)
        except OSError as error:
            raise self._failure(error) from None

    def __enter__(self) -> PendingFile:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):
            self._file.close()
        if self._temporary:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._temporary)

"""Writes files whole or not at all, and never over an input or a read-only file."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from tensordiff._base import urls
from tensordiff._base.errors import TensorDiffError, cause_of
from tensordiff._base.patterns import regex

from . import system, temporary
from .inputs import Inputs

# Not `file://HOST/PATH`, and with no query. pathlib leaves one slash of the three.
_FILE_URL = regex(r"file:(?://(?:localhost)?|(?!//))(/[^?]*)", re.IGNORECASE)
# These may lead to a regular file, such as a log, which the user did not name.
_OPEN_STREAM = regex(r"/dev/std(out|err)|/(dev|proc/\w+)/fd/\d+")


def local_output(location: str | os.PathLike[str]) -> str:
    """The path to write to. Every writer asks here, so that no URL is taken for a local folder."""
    location = os.fspath(location)
    if not urls.is_url(location):
        return _as_the_guards_must_see_it(location)
    if file_url := _FILE_URL.fullmatch(location):
        from urllib.parse import unquote

        return _as_the_guards_must_see_it(unquote(file_url[1]))
    raise TensorDiffError(
        f"{urls.redacted(location)}: tensordiff writes to this machine only;"
        " give a path or file:///PATH, and upload the result"
    )


def _as_the_guards_must_see_it(path: str) -> str:
    """`absent/../FILE` and `FILE/` do not exist, and yet a write to their real path hits FILE."""
    real = os.path.realpath(path)
    return real if path and not os.path.exists(path) and os.path.exists(real) else path


def refuse_inside(location: str, inputs: Iterable[Any]) -> None:
    """Raise if the output is one of the inputs, or lies in one that is a folder."""
    path = local_output(location)
    folder, name = os.path.split(os.path.abspath(path))
    # A link counts where it lies as well as where it leads.
    places = {os.path.realpath(path), os.path.join(os.path.realpath(folder), name)}
    for given in inputs:
        local = urls.local_path(os.fspath(given)) if isinstance(given, str | os.PathLike) else None
        if local is not None:
            real = os.path.realpath(local)
            is_inside = any(system.is_inside(place, real) for place in places)
            if is_inside or _is_linked_from(real, path):
                raise TensorDiffError(
                    f"{path}: it would be written to the input {local}; choose another place"
                )


def _is_linked_from(folder: str, path: str) -> bool:
    """A run may fail before it reaches that link, and would then write its report over the file."""
    if not os.path.isfile(path):
        return False
    real = os.path.realpath(path)
    names = (os.path.join(at, n) for at, below, files in os.walk(folder) for n in (*below, *files))
    return any(system.is_inside(real, os.path.realpath(n)) for n in names if os.path.islink(n))


def refuse_read_only(path: str | os.PathLike[str]) -> None:
    """By its mode, since that stops neither root nor a rename over it."""
    if os.path.exists(path):
        if not (os.stat(path).st_mode & stat.S_IWUSR and os.access(path, os.W_OK)):
            raise TensorDiffError(
                f"{path}: it is read-only; make it writable, or choose another place"
            )


@contextlib.contextmanager
def failures_of_writing(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TensorDiffError(f"{path}: cannot write it: {cause_of(error)}") from None


def make_folder(path: str | os.PathLike[str]) -> None:
    """One that the user has named as an output. It may be there already."""
    refuse_read_only(path)
    with failures_of_writing(path):
        os.makedirs(path, exist_ok=True)


def file_name_for(key: str) -> str:
    """A name that is safe on any file system. Different keys can get the same one."""
    name = re.sub(r"[^A-Za-z0-9_.-]", "_", key)
    return re.sub(r"^[.-]|^$", "_", name if len(name) <= 120 else f"{name[:40]}~{name[-79:]}")


class PendingFile:
    """Tries its place when it is entered, so that a bad path fails before the work is done."""

    def __init__(self, location: str, inputs: Inputs, append: bool = False) -> None:
        path = self._path = local_output(location)
        self._inputs, self._target = inputs, os.path.realpath(path)
        # A pipe or device has no name to swap.
        is_special = os.path.exists(path) and not os.path.isfile(path)
        self._is_stream = append or is_special or bool(_OPEN_STREAM.fullmatch(path))
        if not is_special:
            refuse_read_only(path)
        self._temporary = temporary.name_in(os.path.dirname(self._target))
        self._cleanup = contextlib.ExitStack()
        self._stream: BinaryIO | None = None
        self._data = b""
        self._appended = 0  # bytes, at the end of the stream
        self._is_written = False

    def __enter__(self) -> PendingFile:
        with failures_of_writing(self._path):
            if self._is_stream:
                self._stream = self._cleanup.enter_context(open(self._path, "ab", buffering=0))
            else:
                # Not kept during the work, so that even SIGKILL leaves nothing.
                with temporary.removing(self._temporary):
                    open(self._temporary, "xb").close()
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError), self._cleanup:
            if not self._is_written:
                self._take_back_appended()

    @property
    def replaces_a_file(self) -> bool:
        return not self._is_stream and os.path.exists(self._target)

    def check(self) -> None:
        if self._inputs.include(self._path):
            raise TensorDiffError(f"{self._path}: it is an input, so nothing is written over it")

    def write(self, data: bytes) -> None:
        """Prepare the whole content, in place of any before. Nothing shows until `commit`."""
        self._data, self._is_written = data, False
        if not self._is_stream:
            self._cleanup.enter_context(temporary.removing(self._temporary))
            with failures_of_writing(self._path), open(self._temporary, "wb") as file:
                if self.replaces_a_file:  # a private file stays private
                    with contextlib.suppress(OSError):  # some file systems have no modes
                        import shutil

                        shutil.copymode(self._target, self._temporary)
                file.write(data)

    def commit(self) -> None:
        self.check()
        with failures_of_writing(self._path):
            if self._stream is None:
                os.replace(self._temporary, self._target)
            else:
                self._take_back_appended()
                while self._appended < len(self._data):
                    self._appended += self._stream.write(self._data[self._appended :])
        self._is_written = True

    def _take_back_appended(self) -> None:
        if self._stream and self._appended:
            with contextlib.suppress(OSError):  # a pipe gives nothing back
                if (end := self._stream.tell()) == os.fstat(self._stream.fileno()).st_size:
                    self._stream.truncate(end - self._appended)
        self._appended = 0

    def discard_unless_written(self) -> None:
        """Remove what is at this path, if it is not what was last prepared for it."""
        if self.replaces_a_file and not (self._is_written or self._inputs.include(self._path)):
            try:
                os.unlink(self._target)
            except OSError:  # its folder may be read-only
                with contextlib.suppress(OSError):
                    os.truncate(self._target, 0)

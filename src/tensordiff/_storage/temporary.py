"""Temporary files and folders, which go also when a signal ends the process."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tensordiff._base.errors import TensorDiffError, cause_of

# Python unwinds at Ctrl-C. These end it on the spot, unless the program handles them.
_SUDDEN_ENDS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_paths: list[tuple[int, str]] = []  # each with its process, since a fork inherits the list


class TemporaryFolderError(TensorDiffError):
    """The fault is this machine's, and not the input's."""


@contextmanager
def failures() -> Iterator[None]:
    """For a block that does nothing but write to the temporary folder."""
    import tempfile

    try:
        yield
    except OSError as error:
        place = f" {tempfile.tempdir}" if tempfile.tempdir else ""
        raise TemporaryFolderError(
            f"cannot write to the temporary folder{place}: {cause_of(error)};"
            " make room there, or set TMPDIR to another folder"
        ) from None


def name_in(parent: str | os.PathLike[str]) -> str:
    return os.path.join(parent, f".tensordiff-{os.urandom(6).hex()}.tmp")


@contextmanager
def removing(path: str) -> Iterator[None]:
    """Enter this before the file or folder is made, so that no signal can come in between."""
    entry = os.getpid(), path
    _paths.append(entry)
    _swap_handlers(signal.SIG_DFL, _remove_all_and_end)
    try:
        yield
    finally:
        _remove(*entry)
        _paths.remove(entry)
        if not _paths:
            _swap_handlers(_remove_all_and_end, signal.SIG_DFL)


@contextmanager
def folder() -> Iterator[str]:
    """A private one, in the temporary folder."""
    import tempfile

    with failures():
        path = name_in(tempfile.gettempdir())
    with removing(path):
        with failures():
            os.mkdir(path, 0o700)
        yield path


def remove_all() -> None:
    for entry in _paths[:]:
        _remove(*entry)


def _remove(process: int, path: str) -> None:
    if process == os.getpid():
        import shutil

        shutil.rmtree(path, ignore_errors=True)
        with suppress(OSError):
            os.unlink(path)


def _remove_all_and_end(number: int, frame: object) -> None:
    remove_all()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def _swap_handlers(old: object, new: signal._HANDLER) -> None:
    """A handler of the program's own stays. Python lets only the main thread set one."""
    if threading.current_thread() is threading.main_thread():
        for number in _SUDDEN_ENDS:
            if signal.getsignal(number) is old:
                signal.signal(number, new)

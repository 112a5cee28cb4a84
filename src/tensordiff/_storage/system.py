"""The calls that only some operating systems have, each with a fallback."""

from __future__ import annotations

import contextlib
import io
import os
import signal
from collections.abc import Callable
from typing import Any

from tensordiff._base.compiled import MOVES


def open_for_reading(path: str) -> int:
    # Without O_NONBLOCK, a file that was replaced by a pipe would block for ever.
    return os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0))


def reads_leave_position() -> bool:
    """Whether threads may give `read_at` the same descriptor at once."""
    return hasattr(os, "preadv")


def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
    """Read up to a buffer's worth; returns how many bytes."""
    if reads_leave_position():
        return os.preadv(descriptor, [buffer], offset)
    with open(descriptor, "rb", buffering=0, closefd=False) as file:
        file.seek(offset)
        return file.readinto(buffer)


def read_runs_at(descriptor: int, buffer: memoryview, offsets: memoryview) -> bool:
    """Fill equal parts of a buffer from int64 offsets, in one call. False if that did not work."""
    return MOVES is not None and bool(MOVES.read_runs(descriptor, buffer, offsets))


def write_all(file: io.FileIO, data: bytes) -> None:
    """An unbuffered file may take a part, and fail only at the next write."""
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]


def try_lock(descriptor: int) -> bool:
    """False if another process holds the file. True also where there are no locks."""
    with contextlib.suppress(ImportError, OSError):
        import fcntl

        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def unlock(descriptor: int) -> None:
    with contextlib.suppress(ImportError, OSError):
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_UN)


def processors() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def on_termination(handler: Callable[[int, Any], None]) -> None:
    """Handle Ctrl-C and the signals that ask a process to end, unless they are being ignored."""
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK"):
        number = getattr(signal, name, None)
        if number is not None and signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, handler)


def with_slashes(path: str) -> str:
    """A local path as keys and globs spell it."""
    return path.replace(os.sep, "/")


def is_inside(path: str, folder: str) -> bool:
    with contextlib.suppress(ValueError):  # paths on two drives have nothing in common
        return os.path.commonpath([folder, path]) == folder
    return False

"""The manifest as a file that is being written: in whole lines, by one process at a time."""

from __future__ import annotations

import io
import json
import os
import time
from contextlib import suppress
from typing import Any

from tensordiff._storage import system

PATIENCE_SECONDS = 10.0
_COMPLETE = {"complete": True}


class BusyError(Exception):
    """Another process is writing the same manifest."""


class ManifestFile:
    """A turn runs from `begin` or `take_turn` to `end_turn`. Only then is the file written."""

    def __init__(self, path: str) -> None:
        self.path, self.process = path, os.getpid()
        self._file: io.FileIO | None = None
        self._left_as: os.stat_result | None = None

    def begin(self, header: dict[str, Any]) -> bool:
        """False if the manifest is there already."""
        try:
            self._file = io.FileIO(self.path, "x+")
        except FileExistsError:
            return False
        try:
            system.try_lock(self._file.fileno())  # nobody else locks an empty manifest
            self.append(header)
        except BaseException:
            self.end_turn()
            os.unlink(self.path)
            raise
        return True

    def take_turn(self) -> None:
        file, deadline = io.FileIO(self.path, "r+"), time.monotonic() + PATIENCE_SECONDS
        try:
            while not (file.seek(0, os.SEEK_END) and system.try_lock(file.fileno())):
                if time.monotonic() > deadline:
                    raise BusyError
                time.sleep(0.002)
        except BaseException:
            file.close()
            raise
        self._file = file

    def end_turn(self) -> None:
        if self._file is not None:
            file, self._file = self._file, None
            with file:
                self._left_as = os.fstat(file.fileno())
                if self.process == os.getpid():
                    system.unlock(file.fileno())  # closing would not do, if a fork holds it too

    @property
    def is_as_we_left_it(self) -> bool:
        now, then = self._status(), self._left_as
        return bool(
            now and then and (now.st_size, now.st_mtime_ns) == (then.st_size, then.st_mtime_ns)
        )

    @property
    def has_grown(self) -> bool:
        now, then = self._status(), self._left_as
        return bool(now and then and now.st_ino == then.st_ino and now.st_size > then.st_size)

    def _status(self) -> os.stat_result | None:
        with suppress(OSError):
            return os.stat(self.path)
        return None

    def check_turn(self) -> io.FileIO:
        if self._file is None or self.process != os.getpid():  # a fork has its parent's hooks
            raise BusyError
        return self._file

    def append(self, event: dict[str, Any]) -> None:
        file = self.check_turn()
        end = file.seek(0, os.SEEK_END)
        try:
            system.write_all(file, _line(event))
        except BaseException:
            file.truncate(end)
            raise

    def mark_complete(self) -> None:
        if not _ends_with_the_mark(self.check_turn()):
            self.append(_COMPLETE)

    def mark_incomplete(self) -> None:
        """Takes back the marks at its end. Unlike a new line, that works on a full disk."""
        file = self.check_turn()
        while _ends_with_the_mark(file):
            file.truncate(file.seek(-len(_line(_COMPLETE)), os.SEEK_END))


def _ends_with_the_mark(file: io.FileIO) -> bool:
    mark = _line(_COMPLETE)
    file.seek(-len(mark), os.SEEK_END)  # the header alone is longer
    return file.read() == mark


def _line(event: dict[str, Any]) -> bytes:
    return json.dumps(event).encode() + b"\n"

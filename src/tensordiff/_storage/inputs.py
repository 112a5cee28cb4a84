"""The local files that a command has read, so that it writes over none of them."""

from __future__ import annotations

import os


class Inputs:
    """Files are known by device and inode, since inputs name further inputs and links hide them."""

    def __init__(self) -> None:
        self._seen: set[tuple[int, int]] = set()
        self.has_standard_input = False

    def add(self, status: os.stat_result) -> None:
        self._seen.add((status.st_dev, status.st_ino))

    def include(self, path: str) -> bool:
        try:
            status = os.stat(path)
        except OSError:
            return False
        return (status.st_dev, status.st_ino) in self._seen

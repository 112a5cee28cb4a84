"""Lets the processes of a distributed job record into one folder, without talking to each other."""

from __future__ import annotations

import json
import os
import sys
import time
from typing import NamedTuple

from tensordiff._formats.recording import MANIFEST

_PATIENCE_SECONDS = 5.0


class Rank(NamedTuple):
    number: int
    world: int


def own_rank() -> Rank | None:
    """None unless this process is one of several."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        number, world = distributed.get_rank(), distributed.get_world_size()
    else:
        given = [os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE")]
        number, world = map(int, given) if all(map(str.isdecimal, given)) else (0, 1)
    return Rank(number, world) if world > 1 and number < world else None


def shares_folder(folder: str, rank: Rank) -> bool:
    """Whether another rank of a job of this size began the recording there."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            with open(os.path.join(folder, MANIFEST), "rb") as file:
                line = file.readline(1024)
            # The other rank may be between making the file and writing its first line.
            if line.endswith(b"\n") or time.monotonic() > deadline:
                header = json.loads(line)
                return bool(header["world"] == rank.world and header["rank"] != rank.number)
        except (OSError, ValueError, KeyError, TypeError):
            return False
        time.sleep(0.01)

"""The file that --write-config names."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tensordiff._advice.saved_config import HEADER
from tensordiff._base.errors import TensorDiffError
from tensordiff._storage.inputs import Inputs
from tensordiff._storage.output import PendingFile, failures_of_writing, local_output, refuse_inside


@contextmanager
def config_file(location: str, named: Iterable[Any], inputs: Inputs) -> Iterator[PendingFile]:
    """Tried before the work starts. Only a config that tensordiff wrote is ever replaced."""
    path = local_output(location)
    refuse_inside(path, named)
    if os.path.isfile(path) and os.path.getsize(path):
        with failures_of_writing(path), open(path, "rb") as file:
            if file.read(len(HEADER)) != HEADER.encode():
                raise TensorDiffError(
                    f"{path}: --write-config does not replace a file that it did not write"
                )
    with PendingFile(path, inputs) as pending:
        yield pending

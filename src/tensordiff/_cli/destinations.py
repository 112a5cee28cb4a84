"""Where the reports of --report go."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from .._core.errors import TensorDiffError
from .._core.option_checks import did_you_mean
from .._core.results import Report
from .._reports import formats
from .._storage.inputs import Inputs
from .._storage.output import PendingFile, refuse_inside
from . import console


class Destinations:
    """Checks every request before the work starts."""

    def __init__(
        self, requests: Sequence[str], named: Sequence[Any], inputs: Inputs, cleanup: ExitStack
    ) -> None:
        self._files: list[tuple[str, PendingFile]] = []
        self.on_stdout: str | None = None
        self.formats: set[str] = set()
        taken = set()
        for request in dict.fromkeys(requests):
            name, has_path, path = request.partition("=")
            if name not in formats.FORMATS:
                hint = (
                    did_you_mean(name, formats.FORMATS)
                    or f"; there are {', '.join(formats.FORMATS)}"
                )
                raise TensorDiffError(f"--report {request}: unknown format{hint}")
            if has_path and not path:
                raise TensorDiffError(f"--report {request}: the path is empty")
            path = os.path.expanduser(path) if path not in ("-", "/dev/stdout") else ""
            if (place := path and os.path.realpath(path)) in taken:
                raise TensorDiffError(
                    f"--report {request}: another report goes to {path or 'stdout'}"
                )
            taken.add(place)
            self.formats.add(name)
            if path:
                refuse_inside(path, named)
                _refuse_data_file(path)
                self._files.append((name, cleanup.enter_context(PendingFile(path, inputs))))
            else:
                self.on_stdout = name

    def write(self, report: Report, sort: str | None) -> None:
        for _, file in self._files:
            file.check()
        for name, file in self._files:
            file.commit(formats.render(name, report, sort).encode())
        if self.on_stdout:
            console.write(formats.render(self.on_stdout, report, sort).encode())


def _refuse_data_file(path: str) -> None:
    """A run can fail before it finds that this is a shard, and would then write its report."""
    if os.path.isfile(path) and os.access(path, os.R_OK):
        with open(path, "rb") as file:
            if any(byte < 9 for byte in file.read(4096)):
                raise TensorDiffError(
                    f"{path}: it holds binary data, so no report is written over it"
                )

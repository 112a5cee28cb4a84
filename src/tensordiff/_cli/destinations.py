"""Where the reports of --report go."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tensordiff._base import urls
from tensordiff._base.errors import TensorDiffError
from tensordiff._model.comparison import Comparison
from tensordiff._options.checks import did_you_mean
from tensordiff._outcome.verdict import trouble
from tensordiff._reports import formats
from tensordiff._storage.inputs import Inputs
from tensordiff._storage.output import PendingFile, local_output, refuse_inside

from . import console

if TYPE_CHECKING:
    from tensordiff._model.history import History


class Destinations:
    """Checks every request before the work starts."""

    def __init__(
        self, requests: Sequence[str], named: Sequence[Any], inputs: Inputs, cleanup: ExitStack
    ) -> None:
        self._files: list[tuple[str, PendingFile]] = []
        self._places: set[str] = set()
        self.on_stdout: str | None = None
        self.formats: set[str] = set()
        self._refusals: list[TensorDiffError] = []
        for request in dict.fromkeys(requests):
            try:
                name, path = self._parsed(request)
                if path:
                    refuse_inside(path, named)
                    _refuse_data_file(path)
                    file = PendingFile(path, inputs, append=_is_step_summary(path))
                    # However the run ends, an earlier one's report must not speak for it.
                    cleanup.callback(file.discard_unless_written)
                    self._files.append((name, cleanup.enter_context(file)))
                else:
                    self.on_stdout = name
                self.formats.add(name)
            except TensorDiffError as error:
                self._refusals.append(error)

    def _parsed(self, request: str) -> tuple[str, str]:
        """The format, and the path or "" for stdout."""
        name, has_path, path = request.partition("=")
        shown = urls.redacted(request)
        if name not in formats.FORMATS:
            hint = (
                did_you_mean(name, formats.FORMATS) or f"; there are {', '.join(formats.FORMATS)}"
            )
            raise TensorDiffError(f"--report {shown}: unknown format{hint}")
        if has_path and not path:
            raise TensorDiffError(f"--report {shown}: the path is empty")
        path = local_output(os.path.expanduser(path))
        path = "" if path in ("-", "/dev/stdout") else path
        if (place := path and os.path.realpath(path)) in self._places:
            raise TensorDiffError(f"--report {shown}: another report goes to {path or 'stdout'}")
        self._places.add(place)
        return name, path

    def write(self, report: Comparison | History, sort: str | None) -> None:
        """If one cannot be written, the run is trouble, and all the others say so."""
        current = None
        try:
            for _, current in self._files:
                current.check()
            for name, current in self._files:
                current.write(formats.render(name, report, sort).encode())
            for _, current in self._files:
                current.commit()
            current = None
            if self.on_stdout:
                console.write(formats.render(self.on_stdout, report, sort).encode())
        except TensorDiffError as error:
            if not isinstance(report, Comparison):
                report = Comparison(report.checkpoints[0], report.checkpoints[-1], report.outcome)
            spoiled = replace(report, _outcome=report._outcome.with_trouble(str(error)))
            self._write_what_can_be(spoiled, sort, failed=current)
            raise

    def write_trouble(self, expected: str, actual: str, cause: str) -> None:
        self.write(Comparison(expected, actual, trouble(cause)), None)

    def refuse_if_any_is_bad(self, expected: str, actual: str) -> None:
        """No work is done then, but a report from an earlier run is not left to say PASS."""
        if self._refusals:
            self._files = [(name, file) for name, file in self._files if file.replaces_a_file]
            self._write_what_can_be(
                Comparison(expected, actual, trouble(str(self._refusals[0]))), None, None
            )
            raise self._refusals[0]

    def _write_what_can_be(
        self, report: Comparison, sort: str | None, failed: PendingFile | None
    ) -> None:
        for name, file in self._files:
            if file is not failed:
                with suppress(TensorDiffError):  # it is then discarded
                    file.write(formats.render(name, report, sort).encode())
                    file.commit()
        if self.on_stdout and failed:
            with suppress(TensorDiffError):
                console.write(formats.render(self.on_stdout, report, sort).encode())


def _is_step_summary(path: str) -> bool:
    """GitHub gives all commands of a step one file, to which each adds its part."""
    summary = os.environ.get("GITHUB_STEP_SUMMARY")
    return bool(summary) and os.path.realpath(path) == os.path.realpath(summary or "")


def _refuse_data_file(path: str) -> None:
    """A run can fail before it finds that this is a shard, and would then write its report."""
    if os.path.isfile(path) and os.access(path, os.R_OK):
        with open(path, "rb") as file:
            if any(byte < 9 for byte in file.read(4096)):
                raise TensorDiffError(
                    f"{path}: it holds binary data, so no report is written over it"
                )

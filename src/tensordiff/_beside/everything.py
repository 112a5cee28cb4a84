"""Judges all that lies beside the weights. Each part is imported only for inputs that need it."""

from __future__ import annotations

from collections.abc import Sequence

from tensordiff._model.results import SideFile
from tensordiff._outcome.notices import Notice, Staged
from tensordiff._pairing.request import Request
from tensordiff._scan.jobs import Workers

from .doubts import unknown_to_an_old_fingerprint, without_settled_doubts


def judge_beside(
    request: Request, earlier: Sequence[Notice], workers: Workers
) -> Staged[tuple[SideFile, ...]]:
    """Its notices take the place of the `earlier` ones, since some of those doubts are settled."""
    notices, files = without_settled_doubts(earlier, request), tuple[SideFile, ...]()
    if any(dump.all_side_files for dump in request.dumps):
        from .side_files import compare_side_files

        files, of_files = compare_side_files(request, workers)
        notices += of_files
    if any(dump.metadata for dump in request.dumps):
        from .metadata import compare_metadata

        notices += compare_metadata(request)
    if any(dump.programs for dump in request.dumps):
        from .programs import compare_programs

        notices += compare_programs(request)
    if any(file.remarks for dump in request.dumps for file in dump.files.values()):
        from .remarks import compare_remarks

        notices += compare_remarks(request)
    return Staged(files, notices + unknown_to_an_old_fingerprint(notices, request))

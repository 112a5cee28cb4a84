"""Whether keys on one side only may simply be allowed, or point to a fault."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from tensordiff._base.phrases import counted
from tensordiff._conventions.modules import USUALLY_TIED, is_derived_buffer
from tensordiff._model.results import Entry
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._pairing.model_config import language_config
from tensordiff._pairing.request import Request

# Packing 2-bit codes into int32 leaves a sixteenth of the elements.
_LIKE_AMOUNTS = 32


def _elements(entry: Entry) -> int:
    side = entry.expected or entry.actual
    return math.prod(side.shape) if side and side.shape is not None else 0


def _is_surplus(entry: Entry) -> bool:
    """It is only a copy, or a model makes it again from its config."""
    side = entry.expected or entry.actual
    if side is None or side.shape is None:
        return False
    is_tied = any(finding.kind == "tied" for finding in entry.findings)
    return (is_tied and bool(USUALLY_TIED.search(entry.key))) or is_derived_buffer(
        entry.key, side.shape
    )


def _leftovers(entries: Sequence[Entry], status: str) -> list[Entry]:
    return [e for e in entries if e.status == status and _elements(e) and not _is_surplus(e)]


def unmatched_layouts(entries: Sequence[Entry]) -> Iterator[Notice]:
    missing, unexpected = _leftovers(entries, "missing"), _leftovers(entries, "unexpected")
    less, more = sorted(sum(map(_elements, side)) for side in (missing, unexpected))
    if less and more <= _LIKE_AMOUNTS * less:
        counts = f"{counted(len(missing), 'tensor')} of expected and {len(unexpected):,} of actual"
        yield Notice(
            Code.NOTE,
            f"the layouts could not be matched: {counts}, with like amounts of data,"
            " are left over and not judged",
        )


def allowances(entries: Sequence[Entry], request: Request) -> Iterator[Notice]:
    """--allow-missing or --allow-unexpected, if they would let nothing that is learned pass."""
    failing = [entry for entry in entries if entry.failed]
    statuses = sorted({entry.status for entry in failing})
    if not failing or not set(statuses) <= {"missing", "unexpected"}:
        return
    if any(finding.kind == "tied" for entry in failing for finding in entry.findings):
        if any(language_config(dump).get("tie_word_embeddings") is False for dump in request.dumps):
            return  # a loader would leave the head at random
    if all(map(_is_surplus, failing)) and any(e.expected and e.actual for e in entries):
        text = "the keys on one side only are tied copies, or buffers that a model makes again"
        args = tuple(f"--allow-{status}" for status in statuses)
        yield Notice(Code.NEXT_STEP, f"{text}; to accept that", args=args)

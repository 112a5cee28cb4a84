"""Whether keys on one side only may simply be allowed, or point to a fault."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from tensordiff._base.phrases import counted
from tensordiff._conventions.modules import USUALLY_TIED, is_derived_buffer
from tensordiff._model.results import Entry
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._pairing.request import Request

# Packing 2-bit codes into int32 leaves a sixteenth of the elements.
_LIKE_AMOUNTS = 32


def _elements(entry: Entry) -> int:
    side = entry.expected or entry.actual
    return math.prod(side.shape) if side and side.shape is not None else 0


def is_a_tied_copy(entry: Entry) -> bool:
    is_a_copy = any(finding.kind == "tied" for finding in entry.findings)
    return is_a_copy and bool(USUALLY_TIED.search(entry.key))


def _is_surplus(entry: Entry) -> bool:
    """It is only a copy, or a model makes it again from its config."""
    side = entry.expected or entry.actual
    if side is None or side.shape is None:
        return False
    return is_a_tied_copy(entry) or is_derived_buffer(entry.key, side.shape)


def _leftovers(entries: Sequence[Entry], status: str) -> list[Entry]:
    return [e for e in entries if e.status == status and _elements(e) and not _is_surplus(e)]


def unmatched_layouts(entries: Sequence[Entry]) -> Iterator[Notice]:
    missing, unexpected = _leftovers(entries, "missing"), _leftovers(entries, "unexpected")
    less, more = sorted(sum(map(_elements, side)) for side in (missing, unexpected))
    if less and more <= _LIKE_AMOUNTS * less:
        counts = f"{counted(len(missing), 'tensor')} of expected and {len(unexpected):,} of actual"
        yield Notice(
            Code.NOTE,
            f"{counts} found no partner, and were not compared; by their sizes, they may be the"
            " same data",
        )


def allowances(entries: Sequence[Entry], request: Request) -> Iterator[Notice]:
    """The flags that accept keys on one side only, if they would let nothing learned pass."""
    failing = [entry for entry in entries if entry.failed]
    if not failing or not {entry.status for entry in failing} <= {"missing", "unexpected"}:
        return
    if not (all(map(_is_surplus, failing)) and any(e.expected and e.actual for e in entries)):
        return
    of_buffers = sorted({f"--allow-{e.status}" for e in failing if not is_a_tied_copy(e)})
    kinds = ["buffers that a model computes by itself"] if of_buffers else []
    of_copies = ["--allow-tied"] if any(map(is_a_tied_copy, failing)) else []
    if of_copies:
        from tensordiff._pairing.tied import is_declared_untied

        if is_declared_untied(request) or request.options.allow_tied:
            return
        kinds.insert(0, "copies of tied weights")
    text = f"the keys that one side lacks are {', and '.join(kinds)}; to accept that"
    yield Notice(Code.NEXT_STEP, text, args=(*of_copies, *of_buffers))

"""Whether keys on one side only may simply be allowed, or point to a fault."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from tensordiff._base import keys
from tensordiff._base.phrases import counted
from tensordiff._conventions.modules import is_derived_buffer
from tensordiff._conventions.tying import (
    has_a_tied_role,
    is_a_tied_bias,
    is_an_embedding,
    may_be_tied,
)
from tensordiff._model.results import Entry
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._pairing.request import Request

# Packing 2-bit codes into int32 leaves a sixteenth of the elements.
_LIKE_AMOUNTS = 32
_MOST_EXCLUSIONS = 6


def _elements(entry: Entry) -> int:
    side = entry.expected or entry.actual
    return math.prod(side.shape) if side and side.shape is not None else 0


def _tied_copies(entries: Sequence[Entry]) -> set[str]:
    """The keys of the one-sided entries that --allow-tied would compare with their originals."""
    copies = [
        entry.key
        for entry in entries
        if entry.status in ("missing", "unexpected")
        if is_a_tied_bias(entry.key) or any(finding.kind == "tied" for finding in entry.findings)
    ]
    paired = [entry.key for entry in entries if entry.expected and entry.actual] if copies else []
    return {
        key
        for key in filter(has_a_tied_role, copies)
        if any(may_be_tied(key, other) for other in paired)
    }


def _is_a_derived_buffer(entry: Entry) -> bool:
    side = entry.expected or entry.actual
    return bool(side and side.shape is not None and is_derived_buffer(entry.key, side.shape))


def _leftovers(entries: Sequence[Entry], status: str) -> list[Entry]:
    lone = [e for e in entries if e.status == status and _elements(e)]
    copies = _tied_copies(entries) if lone else set()
    return [e for e in lone if not (e.key in copies or _is_a_derived_buffer(e))]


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
    """The arguments that accept keys on one side only, if nothing learned is among them.

    Never --allow-missing, under which a gate would pass the next file that has lost a weight.
    """
    failing = [entry for entry in entries if entry.failed and entry.reasons != ("dtype",)]
    if not failing or not {entry.status for entry in failing} <= {"missing", "unexpected"}:
        return
    copies = _tied_copies(entries).intersection(entry.key for entry in failing)
    buffers = [entry for entry in failing if entry.key not in copies]
    if not all(map(_is_a_derived_buffer, buffers)):
        return
    if not any(entry.expected and entry.actual for entry in entries):
        return
    kinds = ["buffers that a model computes by itself"] if buffers else []
    args = _leaving_out(buffers, entries)
    if buffers and not args:
        return
    if copies:
        from tensordiff._pairing.tied import is_declared_untied

        if request.options.allow_tied:
            return
        if not _are_shared_embeddings(copies, entries) and is_declared_untied(request):
            return
        kinds, args = ["copies of tied weights", *kinds], ("--allow-tied", *args)
    text = f"the keys that one side lacks are {', and '.join(kinds)}; to accept that"
    yield Notice(Code.LOOKS_SURPLUS, text, args=args)


def _are_shared_embeddings(copies: set[str], entries: Sequence[Entry]) -> bool:
    """So that no head takes part, as the copy or as the original."""
    paired = [e.key for e in entries if e.expected and e.actual and is_an_embedding(e.key)]
    return all(
        is_an_embedding(key) and any(may_be_tied(key, other) for other in paired) for key in copies
    )


def _leaving_out(lone: Sequence[Entry], entries: Sequence[Entry]) -> tuple[str, ...]:
    """Arguments that exclude just these, so that a gate still sees the loss of any other key."""
    chosen = {entry.key for entry in lone}
    globs = sorted({keys.DIGITS.sub("*", key) for key in chosen})
    others = (entry for entry in entries if entry.key not in chosen)
    names = (side.key for each in others for side in (each, each.expected, each.actual) if side)
    if len(globs) > _MOST_EXCLUSIONS or any(keys.matches(g, n) for n in names for g in globs):
        return ()
    return tuple(arg for glob in globs for arg in ("--exclude", glob))

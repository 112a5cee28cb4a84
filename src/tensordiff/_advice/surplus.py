"""Whether keys on one side only may simply be allowed, or point to a fault."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from tensordiff._base import keys
from tensordiff._base.phrases import counted
from tensordiff._conventions.modules import ADAPTER_WEIGHT, DERIVED_BUFFER, PARAMETER
from tensordiff._model.results import Entry
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice

# Packing 2-bit codes into int32 leaves a sixteenth of the elements.
_LIKE_AMOUNTS = 32
_NOTABLE_SHARE = 0.05


def _elements(entry: Entry) -> int:
    side = entry.expected or entry.actual
    return math.prod(side.shape) if side and side.shape is not None else 0


def _is_accounted_for(entry: Entry) -> bool:
    """It holds nothing that a model has learned, or only a copy."""
    is_tied = any(finding.kind == "tied" for finding in entry.findings)
    return is_tied or not _elements(entry) or bool(DERIVED_BUFFER.search(entry.key))


def _leftovers(entries: Sequence[Entry], status: str) -> list[Entry]:
    return [e for e in entries if e.status == status and not _is_accounted_for(e)]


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


def allowances(entries: Sequence[Entry]) -> Iterator[Notice]:
    """--allow-missing or --allow-unexpected, if they would let only surplus pass."""
    failing = [entry for entry in entries if entry.failed]
    statuses = sorted({entry.status for entry in failing})
    paired = [entry for entry in entries if entry.expected and entry.actual]
    if not (failing and paired) or not set(statuses) <= {"missing", "unexpected"}:
        return
    missing, unexpected = _leftovers(entries, "missing"), _leftovers(entries, "unexpected")
    tensors = [entry.key for entry in paired if _elements(entry)]
    if (missing and unexpected) or ((missing or unexpected) and not tensors):
        return
    patterns, modules = set(map(_pattern, tensors)), set(map(_module, tensors)) - {""}
    # Another layer or expert like those that are paired, or another part of a paired module.
    if any(_pattern(e.key) in patterns or _module(e.key) in modules for e in missing + unexpected):
        return
    lost = sum(_elements(entry) for entry in missing if PARAMETER.search(entry.key))
    is_unmerged = any(ADAPTER_WEIGHT.search(entry.key) for entry in missing + unexpected)
    if is_unmerged or lost > _NOTABLE_SHARE * sum(map(_elements, paired)):
        return
    text = "all that both sides have passes; if the other keys do not matter"
    yield Notice(Code.NEXT_STEP, text, args=tuple(f"--allow-{status}" for status in statuses))


def _pattern(key: str) -> str:
    return keys.DIGITS.sub("#", key)


def _module(key: str) -> str:
    """That of the first layer too: a module of layer 3 stands for the same in every layer."""
    if parameter := PARAMETER.search(key):
        return _pattern(key[: parameter.start()]) or "the whole model"
    return _pattern(key.rpartition(".")[0]) if "." in key.rpartition("/")[2] else ""

"""The dtypes of a run's results, against those that the reference has in the same arithmetic."""

from __future__ import annotations

from dataclasses import replace

from tensordiff._commands.compare import Examination
from tensordiff._model.dump import Dump
from tensordiff._model.results import Divergence, Entry
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._tensor import dtypes
from tensordiff._tensor.tensor import Tensor


def with_dtypes_judged(found: Examination, baseline: Dump, may_be_coarser: bool) -> Examination:
    """A result in a coarser dtype fails, or the suspect would set its own limit.

    Each entry shows the baseline's dtype for expected, since the finer run was not the user's.
    """
    entries, coarser = [], []
    for entry in found.entries:
        item = baseline.items.get(entry.expected.key) if entry.expected else None
        if entry.expected and item and isinstance(item.leaf, Tensor):
            entry = replace(entry, expected=replace(entry.expected, dtype=item.leaf.dtype))
            is_result = item.call is not None and item.call.is_result
            if is_result and not may_be_coarser and entry.trace and _is_coarser(entry):
                entry = replace(entry, status="different", failed=True)
                entry = replace(entry, reasons=(*entry.reasons, "dtype"))
                coarser.append(entry.key)
        entries.append(entry)
    found = replace(found, entries=tuple(entries))
    if not coarser or found.has_failed:
        return found
    return replace(
        found,
        notices=[*found.notices, Notice(Code.DIFFERS)],
        divergences=(Divergence(coarser[0], "", True, None, 0, actual_key=coarser[0]),),
    )


def _is_coarser(entry: Entry) -> bool:
    if not (entry.expected and entry.expected.dtype and entry.actual and entry.actual.dtype):
        return False
    return dtypes.named(entry.actual.dtype).eps > dtypes.named(entry.expected.dtype).eps

"""The first failing entry of a trace, and the module that it points to."""

from __future__ import annotations

import re
from collections.abc import Sequence

from .._core.results import Divergence, Entry

# `3/block.attn#2.output/0`: step and module, input or output, then the place in a nest.
_MODULE_KEY = re.compile(r"(?:(.*?)[./])??(input|output)(\.grad)?(?:/.*)?", re.DOTALL)


def _call_of(key: str) -> tuple[str, str] | None:
    found = _MODULE_KEY.fullmatch(key)
    return (found[1] or "", found[2]) if found and not key.endswith(".grad") else None


def _has_diverged(entry: Entry) -> bool:
    """A one-sided key has no sure place in the order, and a logits gate says nothing of noise."""
    gated = entry.logits and entry.reasons == ("values",) and not (entry.trace or entry.tolerance)
    return entry.status == "different" and not gated


def first_divergence(entries: Sequence[Entry]) -> Divergence | None:
    """`entries` are in execution order."""
    failing = [at for at, entry in enumerate(entries) if _has_diverged(entry)]
    if not failing:
        return None
    first = failing[0]
    key = entries[first].key
    good = [entry.key for entry in entries[:first] if entry.status in ("equal", "close")]
    running: dict[str, None] = {}  # the modules that have begun and not returned, outermost first
    begun = set()
    for name, role in filter(None, map(_call_of, good)):
        if role == "input":
            running[name] = None
            begun.add(name)
        else:
            running.pop(name, None)
    module, input_ok = None, None
    if call := _call_of(key):
        module, role = call
        input_ok = True if module in begun else None
        if role == "input":
            # No module returned this value, so the caller's own code made it.
            running.pop(module, None)
            module, input_ok = next(reversed(running), None), False
    return Divergence(key, module, input_ok, good[-1] if good else None, len(failing) - 1)

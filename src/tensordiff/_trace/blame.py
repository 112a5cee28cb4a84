"""The module that the first failing entry of a trace points to."""

from __future__ import annotations

from collections.abc import Sequence

from .._core.calls import Call
from .._core.results import Divergence


def blame(key: str, good: Sequence[str], downstream: int) -> Divergence:
    """`good` are the keys that passed before it, in the order of execution."""
    running: dict[str, None] = {}  # the modules that have begun and not returned, outermost first
    begun = set()
    for earlier in filter(None, map(Call.of_key, good)):
        if earlier.role == "input":
            running[earlier.name] = None
            begun.add(earlier.name)
        else:
            running.pop(earlier.name, None)
    module, input_ok = None, None
    call = Call.of_key(key)
    if call and call.role == "output":
        module, input_ok = call.name, True if call.name in begun else None
    elif call:
        # No module returned this value, so the caller's own code made it.
        running.pop(call.name, None)
        module, input_ok = next(reversed(running), None), False
    return Divergence(
        key=key,
        module=module,
        input_ok=input_ok,
        last_good=good[-1] if good else None,
        downstream=downstream,
    )

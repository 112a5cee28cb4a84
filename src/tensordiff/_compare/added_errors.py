"""Ranks the layers of a quantized run by the error that each adds."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensordiff._model.calls import without_step_and_repeat
from tensordiff._model.results import AddedError

from .case import Case

_MOST = 100


def added_errors(cases: Sequence[Case]) -> tuple[AddedError, ...]:
    """Independent errors add as squares. After a divergence, all is its echo."""
    added: dict[str, float] = {}
    given: dict[str, float] = {}  # the error of each call's input
    for case in cases:
        call, drift = case.pair.call, case.ruling and case.ruling.drift
        if case.has_diverged:
            break
        if call is None or call.is_gradient or case.pair.key.rpartition(".")[2] != call.role:
            continue
        if call.role == "input" and case.pair.actual:
            given[call.name] = drift.error if drift else 0.0
        elif drift and call.is_operation and not call.is_native and call.name in given:
            module, square = (
                without_step_and_repeat(call.name),
                drift.error**2 - given[call.name] ** 2,
            )
            added[module] = max(added.get(module, 0.0), math.sqrt(max(square, 0.0)))
    ranked = sorted(added.items(), key=lambda each: -each[1])
    return tuple(AddedError(module, error) for module, error in ranked[:_MOST] if error)

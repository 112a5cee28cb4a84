"""A float32 run that fails as a coarser arithmetic would is judged once more in that one."""

from __future__ import annotations

from collections.abc import Sequence

from tensordiff._activations.likely_precision import precisions_that_fit
from tensordiff._base.precisions import PRECISIONS
from tensordiff._model.calls import pattern_of
from tensordiff._model.results import Entry
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._scan.jobs import attempt

from .case import Case

_EARLY = 12  # values that may agree before it in any run; in a long one, a quarter of them
_MOST_OVER_THE_LIMIT = 3.0  # factor; noise that gathers passes its limit by little
_MOST_EMBEDDINGS = 3  # layers that come first, and may be left as they are
_FEWEST_WHEN_QUANTIZED = 4  # values that differ, since a fault is of the same size
_WHAT_IT_STANDS_FOR = {
    "float16": "float16 or TF32 arithmetic, or a float16 cache",
    "bfloat16": "bfloat16 arithmetic",
    "int8": "8-bit quantization",
    "int4": "4-bit quantization",
}


def coarser_precisions(cases: Sequence[Case]) -> list[str]:
    """Those whose rounding the first failure looks like, the finest first."""
    floats = [case for case in cases if case.ruling and case.ruling.drift]
    first = next((case for case in cases if case.has_diverged), None)
    if not (first and first.ruling and first.ruling.drift and first.pair.tensors):
        return []
    before = floats[: next(at for at, case in enumerate(floats) if case is first)]
    call = first.pair.call
    # Arithmetic is the same in every layer, and does not change what the model is given.
    if call and (call.is_gradient or (not call.module and call.role == "input")):
        return []
    if call and pattern_of(first.pair.key) in (pattern_of(case.pair.key) for case in before):
        return []
    if len({case.pair.tensors for case in before}) > max(_EARLY, len(floats) // 4):
        return []
    may_mix_rows = call is not None and not call.is_operation
    found = attempt(precisions_that_fit, *first.pair.tensors, first.ruling.drift, may_mix_rows)
    if not isinstance(found, list):
        return []
    # Quantized weights show in the first layer that has any, and in every one after it.
    after = [case for case in floats[len(before) :] if not case.failed]
    is_a_layer = call is None or (call.is_operation and len(_layers(before)) <= _MOST_EMBEDDINGS)
    is_from_weights = is_a_layer and not _layers(after)
    if is_from_weights and sum(case.failed for case in floats) >= _FEWEST_WHEN_QUANTIZED:
        return found
    return [name for name in found if not PRECISIONS[name].is_quantized]


def _layers(cases: Sequence[Case]) -> set[str]:
    calls = (case.pair.call for case in cases)
    return {call.name for call in calls if call and call.is_operation and not call.is_native}


def could_be_more_noise(entry: Entry) -> bool:
    """Whether a yet coarser precision may be tried on a value that has failed in one."""
    drift = entry.trace
    if drift is None or abs(drift.gain - 1) > drift.gain_limit:
        return False
    return drift.error <= _MOST_OVER_THE_LIMIT * drift.limit


def doubt_about(precision: str, key: str) -> Notice:
    text = (
        f"actual is saved as float32, but from {key} on its error looks like that of"
        f" {_WHAT_IT_STANDS_FOR[precision]}; if it did use that, give --precision {precision}"
    )
    return Notice(Code.PRECISION_UNKNOWN, text, keys=(key,), label="the precision is unknown")

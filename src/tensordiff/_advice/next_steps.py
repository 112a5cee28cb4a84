"""The remarks and next steps that follow from a finished comparison."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensordiff._base.phrases import counted
from tensordiff._conventions.tokens import CACHE
from tensordiff._model.calls import Call
from tensordiff._model.results import Entry, Trace
from tensordiff._options.options import Options
from tensordiff._outcome.codes import Code, Form
from tensordiff._outcome.notices import Notice, in_form
from tensordiff._pairing.request import Request

from .pairing import TO_CONSOLIDATE
from .surplus import allowances, unmatched_layouts


def next_steps(
    entries: Sequence[Entry],
    earlier: Sequence[Notice],
    request: Request,
    trace: Trace | None,
    ordered: bool,
) -> list[Notice]:
    """`earlier` is all that has been said so far."""
    options, expects_lone_values = request.options, bool(trace and trace.aligned)
    steps = list(_on_fingerprint_dtypes(entries))
    if trace:
        steps += _on_missing_results(entries)
    if not expects_lone_values:
        steps += unmatched_layouts(entries)
    if any(dump.is_per_rank for dump in request.dumps) and any(entry.failed for entry in entries):
        steps.append(TO_CONSOLIDATE)
    # Until the keys are paired as they should be, nothing is known to be surplus or quantized.
    is_first_step = not in_form(Form.SUGGESTION, [*earlier, *steps])
    if is_first_step and not (options.fail_fast or options.align):
        steps += allowances(entries, request)
    different = [entry for entry in entries if entry.status == "different"]
    if is_first_step and not options.dequantize and any(map(_is_encoded_otherwise, different)):
        text = "to check quantized tensors against the error that their scheme allows"
        steps.append(Notice(Code.NEXT_STEP, text, args=("--dequantize",)))
    elif trace is None and not any(map(_is_fingerprint_of_another_dtype, different)):
        steps += _on_dtypes(different, ordered, options)
    return steps


def _on_missing_results(entries: Sequence[Entry]) -> Iterator[Notice]:
    """Words and no arguments, since only the user knows whether a result is needed."""
    failing = [entry for entry in entries if entry.failed]
    if not failing or any("values" in entry.reasons for entry in failing):
        return
    calls = (Call.of_key(entry.key) for entry in failing if entry.status == "missing")
    if all(CACHE.search(entry.key) for entry in failing):
        text = (
            "the key-value caches have different layouts; to leave them out, record with"
            " use_cache=False"
        )
        yield Notice(Code.NOTE, text)
    elif sum(call is not None and call.is_result for call in calls) == len(failing):
        text = "actual returns fewer results; if the others are not needed, give --allow-missing"
        yield Notice(Code.NOTE, text)


def _is_encoded_otherwise(entry: Entry) -> bool:
    encodings = {side and side.encoding for side in (entry.expected, entry.actual)}
    return len(encodings) > 1 and "raw" not in encodings


def _is_fingerprint_of_another_dtype(entry: Entry) -> bool:
    if not (
        entry.failed and entry.stats and entry.stats.estimated and entry.expected and entry.actual
    ):
        return False
    return entry.expected.dtype != entry.actual.dtype


def _on_fingerprint_dtypes(entries: Sequence[Entry]) -> Iterator[Notice]:
    if any(map(_is_fingerprint_of_another_dtype, entries)):
        text = (
            "the dtypes differ, so the fingerprints do; fingerprint the side with the wider dtype"
            " again, with --dtype set to the narrower one"
        )
        if any(side and side.encoding for e in entries for side in (e.expected, e.actual)):
            text = "a fingerprint cannot judge a quantization; compare with the source itself"
        yield Notice(Code.NOTE, text)


def _on_dtypes(different: Sequence[Entry], ordered: bool, options: Options) -> Iterator[Notice]:
    kinds = {side.dtype for entry in different for side in (entry.expected, entry.actual) if side}
    if "V2" in kinds and not options.raw:
        text = "V2 is how NumPy saves bfloat16; to compare such arrays as numbers"
        yield Notice(Code.NEXT_STEP, text, args=("--raw", "*=bfloat16"))
    recorded = ordered and any(e.key.endswith((".output", ".output/0")) for e in different)
    if recorded and options.allows("trace"):
        text = "these look like activations; to judge them against rounding noise"
        yield Notice(Code.NEXT_STEP, text, args=("--trace",))
    elif count := sum(entry.reasons == ("dtype",) for entry in different):
        text = f"only the dtype differs in {counted(count, 'tensor')}; to compare only the values"
        yield Notice(Code.NEXT_STEP, text, args=("--ignore-dtype",))

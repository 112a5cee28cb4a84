"""The warnings and next steps that follow from a finished comparison."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from tensordiff._base.phrases import counted, some
from tensordiff._model.dump import Dump
from tensordiff._model.results import Entry
from tensordiff._options.options import Options
from tensordiff._outcome.notices import Caution, Discrepancy, Suggestion

from .resume import zeroed_moments
from .surplus import allowances, unmatched_layouts


def shares_nan(entry: Entry) -> bool:
    if "values" in entry.reasons or not (entry.expected and entry.actual):
        return False
    if entry.stats:
        return bool(entry.stats.expected_nan and entry.stats.actual_nan)
    value = entry.expected.value
    return any(part != part for part in (value if isinstance(value, list) else [value]))


def cautions(
    expected: Dump, actual: Dump, entries: Sequence[Entry], is_aligned: bool
) -> Iterator[Caution]:
    if with_nan := [entry.key for entry in entries if shares_nan(entry)]:
        yield Caution(
            f"NaN on both sides, taken as equal (--no-equal-nan fails it): {some(with_nan)}"
        )
    yield from zeroed_moments(entries)
    for entry in entries:
        if (
            entry.stats
            and entry.stats.estimated
            and entry.failed
            and entry.expected
            and entry.actual
        ):
            if entry.expected.dtype != entry.actual.dtype:
                yield Caution(
                    "the dtypes differ, so the bits do; fingerprint the finer side with --dtype"
                )
                break
    yield from _metadata(expected.metadata, actual.metadata)
    if not is_aligned:
        yield from unmatched_layouts(entries)


def _metadata(ours: Mapping[str, str], theirs: Mapping[str, str]) -> Iterator[Discrepancy]:
    if changed := [key for key in ours if theirs.get(key, ours[key]) != ours[key]]:
        yield Discrepancy(f"the files' metadata differs: {some(changed)}", label="metadata differs")
    for side, own, other in (("expected", ours, theirs), ("actual", theirs, ours)):
        if lone := [key for key in own if key not in other]:
            text = f"only {side} has the metadata {some(lone)}"
            yield Discrepancy(text, label="metadata on one side")


def suggestions(
    entries: Sequence[Entry], earlier: Sequence[Suggestion], ordered: bool, options: Options
) -> Iterator[Suggestion]:
    different = [entry for entry in entries if entry.status == "different"]
    if not (earlier or options.fail_fast or options.align):
        yield from allowances(entries)
    encodings = ([s and s.encoding for s in (e.expected, e.actual)] for e in different)
    if not (earlier or options.dequantize) and any(
        a != b and "raw" not in (a, b) for a, b in encodings
    ):
        yield Suggestion("to judge quantized tensors by their own steps", ("--dequantize",))
        return
    if options.trace:
        return
    if any(
        entry.stats and entry.stats.estimated and "dtype" in entry.reasons for entry in different
    ):
        return  # only a new fingerprint helps, and a caution says so
    kinds = {side.dtype for entry in different for side in (entry.expected, entry.actual) if side}
    if "V2" in kinds and not options.raw:
        text = "V2 is how NumPy saves bfloat16; to compare such arrays as numbers"
        yield Suggestion(text, ("--raw", "*=bfloat16"))
    recorded = ordered and any(e.key.endswith((".output", ".output/0")) for e in different)
    if recorded and options.allows("trace"):
        text = "these look like activations; to judge them against rounding noise"
        yield Suggestion(text, ("--trace",))
    elif count := sum(entry.reasons == ("dtype",) for entry in different):
        text = f"only the dtype differs in {counted(count, 'tensor')}; to judge values alone"
        yield Suggestion(text, ("--ignore-dtype",))

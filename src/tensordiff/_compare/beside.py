"""What is compared beside the entries, and what limits the meaning of those that pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensordiff._base.phrases import counted, some
from tensordiff._conventions.training import MOMENT
from tensordiff._model.dump import Dump
from tensordiff._model.results import Entry
from tensordiff._options.options import SIDES
from tensordiff._outcome.codes import Code
from tensordiff._outcome.inventory import Kind
from tensordiff._outcome.notices import Notice


def shares_nan(entry: Entry) -> bool:
    if "values" in entry.reasons or not (entry.expected and entry.actual):
        return False
    if entry.stats:
        return bool(entry.stats.expected_nan and entry.stats.actual_nan)
    value = entry.expected.value
    return any(part != part for part in (value if isinstance(value, list) else [value]))


def shared_nan(entries: Sequence[Entry]) -> Iterator[Notice]:
    if with_nan := [entry.key for entry in entries if shares_nan(entry)]:
        text = f"NaN on both sides, taken as equal (--no-equal-nan fails it): {some(with_nan)}"
        yield Notice(Code.NAN_ON_BOTH_SIDES, text)


def compare_metadata(expected: Dump, actual: Dump) -> Iterator[Notice]:
    yield Notice(
        Code.AGREES,
        settles=tuple(d.inventory.things(Kind.METADATA, d.metadata) for d in (expected, actual)),
    )
    both = expected.metadata.keys() & actual.metadata.keys()
    if changed := [
        k for k, value in expected.metadata.items() if k in both and actual.metadata[k] != value
    ]:
        text = f"the files' metadata differs: {some(changed)}"
        yield Notice(Code.METADATA_DIFFERS, text, label="metadata differs")
    for side, dump in zip(SIDES, (expected, actual), strict=True):
        if lone := [key for key in dump.metadata if key not in both]:
            text = f"only {side} has the metadata {some(lone)}"
            yield Notice(Code.METADATA_DIFFERS, text, label="metadata on one side")


def zeroed_moments(entries: Sequence[Entry]) -> Iterator[Notice]:
    """A second moment lies far below the default atol, so zeros in its place would pass."""
    zeroed = [
        entry.key
        for entry in entries
        if entry.status == "close" and entry.stats and MOMENT.fullmatch(entry.key)
        if any(finding.kind == "below_atol" for finding in entry.findings)
        and entry.stats.actual_mean == 0
    ]
    if zeroed:
        text = f"optimizer moments are all zeros, and pass only through atol: {some(zeroed)}"
        yield Notice(Code.ZEROED_MOMENTS, text, label=f"{counted(len(zeroed), 'moment')} zeroed")

"""Diagnoses that involve a second key: swapped and tied tensors."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Mapping

from .._core.boxes import Shape
from .._core.phrases import some
from .._core.results import Finding
from .._core.tensor import Tensor
from .._kernel.tally import Bounds
from .._pairing.content import sample
from .._scan.task import agree
from .suspect import Suspect

_NEIGHBOURS = 2


def swap_candidates(
    failing: Mapping[str, Suspect], measured: Mapping[str, Suspect]
) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """For each failing key, the other expected tensors with the same shape, mean and size."""
    by_shape: dict[Shape, list[tuple[float, str]]] = {}
    for key, other in measured.items():
        moments = other.tally and other.tally.moments
        # A constant tensor, such as a fresh norm's weight, equals its like without any swap.
        # And one whose values lie below atol equals anything small.
        floor = moments and max(abs(moments.expected_mean) * (1 + 1e-9), 10 * other.bounds.atol)
        if moments and moments.expected_rms > (floor or 0):
            by_shape.setdefault(other.expected.shape, []).append((moments.expected_rms, key))
    for group in by_shape.values():
        group.sort()
    for key, suspect in failing.items():
        if suspect.tally and suspect.tally.moments:
            group = by_shape.get(suspect.actual.shape, [])
            at = bisect.bisect(group, (suspect.tally.moments.actual_rms, ""))
            near = {
                name: measured[name]
                for _, name in group[max(at - _NEIGHBOURS, 0) : at + _NEIGHBOURS]
            }
            candidates = {
                name: other.expected
                for name, other in near.items()
                if name != key and other.tally and suspect.holds_values_of(other.tally)
            }
            if candidates:
                yield key, candidates


def swapped(key: str, suspect: Suspect, candidates: Mapping[str, Tensor]) -> dict[str, Finding]:
    for name, expected in candidates.items():
        if agree(expected, suspect.actual, suspect.bounds):
            return {key: Finding("swapped", f"holds the values expected for {name}")}
    return {}


def tied(
    orphans: Mapping[str, Tensor], paired: Mapping[str, Tensor], side: str
) -> dict[str, Finding]:
    """One-sided tensors that are copies of a paired tensor of their own side, shape and dtype."""
    by_sample: dict[bytes, list[str]] = {}
    for key, tensor in paired.items():
        if (values := sample(tensor)) is not None and values.min() < values.max():
            by_sample.setdefault(values.tobytes(), []).append(key)
    findings = {}
    for key, tensor in orphans.items():
        values = sample(tensor)
        alike = [] if values is None else by_sample.get(values.tobytes(), [])
        if copies := [name for name in alike[:2] if agree(paired[name], tensor, Bounds(0.0, 0.0))]:
            text = f"most likely tied: in {side} it is identical to {some(copies)}"
            allow = "allow_missing" if side == "expected" else "allow_unexpected"
            findings[key] = Finding("tied", text, f"{allow} = true")
    return findings

"""Runs the diagnoses of one pair. Each screens on statistics before it reads anything."""

from __future__ import annotations

from collections.abc import Callable

from .._core.results import Finding
from .._pairing.pair import Owners
from . import places, reordered, shapes, values
from .suspect import Suspect

Diagnosis = Callable[[Suspect], Finding | None]


def _diagnoses(suspect: Suspect) -> list[Diagnosis]:
    """From the most to the least specific."""
    tally = suspect.tally
    if tally is None:
        return [values.zeros, shapes.reshaped, shapes.transposed, shapes.padded]
    if not tally.mismatched:
        return [values.cast]
    rearranged = suspect.is_far and suspect.holds_values_of(tally)
    moves: list[Diagnosis] = [shapes.transposed, reordered.permuted] if rearranged else []
    return [values.zeros, values.cast, *moves, values.offset, values.scaled, places.localized]


def diagnose(suspect: Suspect, owners: tuple[Owners, ...]) -> list[Finding]:
    """At most one cause; and new NaN or the failing ranks, which can accompany any."""
    tally = suspect.tally
    findings = [
        tally and values.nonfinite(tally),
        next(filter(None, (diagnosis(suspect) for diagnosis in _diagnoses(suspect))), None),
    ]
    if owners and tally and tally.mismatched and suspect.expected._element.numeric:
        findings += places.failing_ranks(suspect, owners)
    return [finding for finding in findings if isinstance(finding, Finding)]

"""Runs the diagnoses of one pair."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensordiff._model.dump import Fault
from tensordiff._model.results import Finding
from tensordiff._scan.jobs import attempt
from tensordiff._storage.together import read_together

from . import blocks, codes, low_rank, packing, places, reordered, sequences, shapes, values
from .suspect import Suspect

# From the most to the least specific; a pair gets the first that holds. Each screens on what the
# scan has gathered, and reads only to verify its claim on the whole tensor. A claim must also be
# too good to be luck: see chance.py.
DIAGNOSES: tuple[Callable[[Suspect], Finding | list[Finding] | None], ...] = (
    values.zeros,
    shapes.reshaped,
    values.cast,
    shapes.transposed,
    shapes.padded,
    shapes.sliced,
    packing.packing,
    shapes.flipped,
    sequences.shifted,
    reordered.permuted,
    shapes.transposed_and_more,
    values.offset,
    codes.codes,
    sequences.temperature,
    values.scaled,
    places.localized,
    blocks.block_scaled,
    values.scaled_under_noise,
    low_rank.low_rank,
)


def diagnose(suspect: Suspect) -> list[Finding]:
    """At most one cause, of one or two steps; and new NaN or failing ranks, which go with any."""
    nonfinite = values.nonfinite(suspect.tally) if suspect.tally else None
    cause = next(filter(None, (diagnosis(suspect) for diagnosis in DIAGNOSES)), list[Finding]())
    steps = [cause] if isinstance(cause, Finding) else cause
    return [*filter(None, [nonfinite]), *steps, *places.failing_ranks(suspect)]


def diagnose_each(suspects: Sequence[Suspect]) -> list[list[Finding] | Fault]:
    """One pair, or several small ones, whose neighbouring tensors are then read as one."""
    tensors = [tensor for each in suspects for tensor in (each.expected, each.actual)]
    with read_together(tensor.extent() for tensor in tensors if len(suspects) > 1):
        return [attempt(diagnose, suspect) for suspect in suspects]

"""Runs the diagnoses of one pair."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from tensordiff._model.pair import RankMap
from tensordiff._model.results import Finding
from tensordiff._scan.chunk import Maker
from tensordiff._tensor.tensor import Tensor

from . import blocks, low_rank, packing, places, reordered, sequences, shapes, values
from .evidence import FailingPlaces, FailingRanks, SlicePrints
from .suspect import Suspect

# From the most to the least specific; a pair gets the first that holds. Each screens on what the
# scan has gathered, and reads only to verify its claim on the whole tensor.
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
    sequences.temperature,
    values.scaled,
    places.localized,
    blocks.block_scaled,
    values.scaled_under_noise,
    low_rank.low_rank,
)
# To read a smaller tensor again costs less than to be ready for its diagnosis.
_WORTH_GATHERING = 1 << 16


def evidence_for(tensor: Tensor, rank_maps: tuple[RankMap, ...]) -> tuple[Maker, ...]:
    """What the scan of a pair should gather, in case it fails."""
    if tensor.size < _WORTH_GATHERING or not tensor.element_type.numeric:
        return ()
    ranks = (partial(FailingRanks, rank_maps),) if rank_maps else ()
    return (SlicePrints, FailingPlaces, *ranks)


def diagnose(suspect: Suspect) -> list[Finding]:
    """At most one cause, of one or two steps; and new NaN or failing ranks, which go with any."""
    nonfinite = values.nonfinite(suspect.tally) if suspect.tally else None
    cause = next(filter(None, (diagnosis(suspect) for diagnosis in DIAGNOSES)), list[Finding]())
    steps = [cause] if isinstance(cause, Finding) else cause
    return [*filter(None, [nonfinite]), *steps, *places.failing_ranks(suspect)]

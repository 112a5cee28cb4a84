"""Once the proposed pairs are judged, settles which stand, and where the port went wrong."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from tensordiff._activations.trial import Trial

from .anchors import Anchors
from .gaps import Gaps
from .known import Known
from .misses import Misses
from .proposal import Matching


class Alignment(NamedTuple):
    """Values are given by their places in expected."""

    matching: Matching
    anchors: Anchors
    first_failure: int | None
    required: set[int]  # they fail though they have no partner
    dismissed: list[int]  # they resemble a value, or share its name, and are another quantity
    not_returned: set[int]  # results that actual may be meant to lack


def settle(
    proposal: Matching, trials: Mapping[int, Trial], other_quantities: set[str]
) -> Alignment:
    known = Known(proposal, trials)
    misses = Misses(known, other_quantities)
    failures = misses.keep_only_faults()
    gaps = Gaps(known)
    failures += gaps.pair_as_in_other_layers()
    not_returned = set()
    for at in sorted(known.runs.results - known.pairs.keys()):
        if gaps.is_left_out_by_design(at):
            not_returned.add(at)
        else:
            gaps.require(at)
            failures.append(gaps.with_its_first_copy(at))
    first = None
    if failures:
        first = gaps.where_pairs_stopped(min(failures))
        gaps.require(first)
    return Alignment(
        known.matching, known.anchors, first, gaps.required, misses.dismissed, not_returned
    )

"""Where in a tensor the failing elements lie."""

from __future__ import annotations

from tensordiff._base.phrases import some, spans
from tensordiff._model.results import Finding
from tensordiff._tensor.boxes import unravel

from .evidence import FEW_POINTS, LONGEST_MARKED_AXIS, FailingPlaces, FailingRanks, may_be_localized
from .reordered import slices_name
from .suspect import Suspect

_MOST_LISTED = 1 << 20


def localized(suspect: Suspect) -> Finding | None:
    shape, tally = suspect.expected.shape, suspect.tally
    if suspect.is_quantized:  # nearly all its elements differ a little, and that is no failure
        return None
    if not (shape and tally and tally.first_mismatch and may_be_localized(tally)):
        return None
    if tally.mismatched == 1:
        index = list(unravel(tally.first_mismatch.position, shape))
        return Finding("localized", f"only at {index}") if tally.pairs >= 4 else None
    if max(shape) > LONGEST_MARKED_AXIS:
        return None
    failing, confined = suspect.evidence(FailingPlaces, always=True), []
    if failing.is_noise:
        return None
    for axis, extent in enumerate(shape):
        places = failing.along(axis, extent)
        if 0 < len(places) <= min(extent / 2, _MOST_LISTED):
            runs = spans(places.tolist())
            # Scattered failures also miss most slices, by being few.
            if tally.mismatched >= 3 * len(runs):
                name = slices_name(axis, len(shape), plural=len(places) > 1)
                confined.append(f"{name} {some(runs, 4)}")
    if confined:
        return Finding("localized", f"confined to {'; '.join(confined)}")
    points = [str(list(point)) for point in sorted(failing.points)]
    if points and tally.mismatched <= FEW_POINTS and tally.pairs >= 16 * len(points):
        return Finding("localized", f"only at {some(points, 4)}")
    return None


def failing_ranks(suspect: Suspect) -> list[Finding]:
    """For each side that was joined from shards."""
    tally, maps = suspect.tally, suspect.rank_maps
    if not (maps and tally and tally.mismatched and suspect.expected.element_type.numeric):
        return []
    if suspect.is_quantized:
        return []
    findings = []
    for rank_map, numbers in zip(maps, suspect.evidence(FailingRanks, maps).numbers, strict=True):
        names = [rank_map.ranks[number] for number in sorted(numbers)]
        findings.append(rank_finding(names, len(rank_map.ranks), f" of {rank_map.side}"))
    return findings


def rank_finding(failing: list[str], total: int, whose: str = "", noun: str = "ranks") -> Finding:
    if len(failing) == total:
        return Finding("rank", f"all {total} {noun}{whose} differ")
    verb = "differs" if len(failing) == 1 else "differ"
    return Finding("rank", f"of {total} {noun}{whose}, only {some(failing, 6)} {verb}")

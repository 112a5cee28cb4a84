"""Where in a tensor the failing elements lie."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from .._core.dtypes import Array
from .._core.phrases import some, spans
from .._core.results import Finding
from .._core.tensor import CHUNK, unravel
from .._metrics.regions import Tile, cut_order, tiles
from .._metrics.twin import mismatches
from .._pairing.pair import Owners
from .reordered import slices_name
from .suspect import Suspect

_LONGEST_AXIS = 1 << 24
_FEW = 8


def _failing(suspect: Suspect) -> Iterator[tuple[Tile, Array]]:
    expected, actual, bounds, _ = suspect
    for tile in tiles(expected.shape, 2 * CHUNK, cut_order(expected, actual)):
        e, a = tile.values(expected), tile.values(actual)
        if not (bounds.equal_nan and e.dtype == a.dtype and e.tobytes() == a.tobytes()):
            yield tile, mismatches(e, a, bounds)


def may_be_localized(suspect: Suspect) -> bool:
    """If only a share p of the elements is off, mean(error)² / mean(error²) is at most p."""
    tally = suspect.tally
    if not tally or not suspect.expected.shape or not 0 < tally.mismatched <= tally.pairs / 2:
        return False
    if not (tally.moments and tally.moments.error_rms):
        return bool(tally.nonfinite.mismatched)
    evenness = (tally.moments.mean_abs / tally.moments.error_rms) ** 2
    return evenness <= 1.5 * tally.mismatched / tally.pairs


def localized(suspect: Suspect) -> Finding | None:
    shape, tally = suspect.expected.shape, suspect.tally
    if not (tally and tally.first_mismatch and may_be_localized(suspect)):
        return None
    if tally.mismatched == 1:
        index = list(unravel(tally.first_mismatch.position, shape))
        return Finding("localized", f"only at {index}") if tally.pairs >= 4 else None
    if max(shape) > _LONGEST_AXIS:
        return None
    hit, points = [np.zeros(extent, bool) for extent in shape], list[str]()
    for tile, failing in _failing(suspect):
        for axis, part in enumerate(tile.slices):
            hit[axis][part] |= failing.any(axis=tuple(a for a in range(len(shape)) if a != axis))
        if tally.mismatched <= _FEW:
            points += map(str, (np.argwhere(failing) + tile.first).tolist())
        elif failing.size > CHUNK and _is_strewn(failing):
            return None
    confined = []
    for axis, marks in enumerate(hit):
        places = np.flatnonzero(marks)
        if len(places) <= shape[axis] / 2 and len(places) <= 1 << 20:
            runs = spans(places.tolist())
            # Scattered failures also miss most slices, by being few.
            if tally.mismatched >= 3 * len(runs):
                name = slices_name(axis, len(shape))
                name = name if len(places) > 1 else _singular(name)
                confined.append(f"{name} {some(runs, 4)}")
    if confined:
        return Finding("localized", f"confined to {'; '.join(confined)}")
    if points and tally.pairs >= 16 * len(points):
        return Finding("localized", f"only at {some(points, 4)}")
    return None


def _singular(name: str) -> str:
    first, space, rest = name.partition(" ")
    return first.removesuffix("s") + space + rest


def _is_strewn(failing: Array) -> bool:
    """Failures in nearly every slice of a tile, but not filling it: noise."""
    axes = range(failing.ndim)
    reach = (failing.any(axis=tuple(a for a in axes if a != axis)).mean() for axis in axes)
    return failing.ndim > 1 and failing.mean() < 0.6 and min(reach) > 0.95


def failing_ranks(suspect: Suspect, sides: Sequence[Owners]) -> list[Finding]:
    hit: list[set[int]] = [set() for _ in sides]
    for tile, failing in _failing(suspect):
        for numbers, owners in zip(hit, sides, strict=True):
            numbers.update(np.unique(tile.values(owners.numbers)[failing]).tolist())
    return [
        rank_finding(
            [owners.ranks[n] for n in sorted(numbers)], len(owners.ranks), f" of {owners.side}"
        )
        for numbers, owners in zip(hit, sides, strict=True)
    ]


def rank_finding(failing: list[str], total: int, whose: str = "") -> Finding:
    if len(failing) == total:
        return Finding("rank", f"all {total} ranks{whose} differ")
    verb = "differs" if len(failing) == 1 else "differ"
    return Finding("rank", f"of {total} ranks{whose}, only {some(failing, 6)} {verb}")

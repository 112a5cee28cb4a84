"""Where in a tensor the failing elements lie."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tensordiff._base.phrases import some, spans
from tensordiff._kernel.tally import Bounds
from tensordiff._model.results import Finding
from tensordiff._scan.task import Task
from tensordiff._tensor.boxes import unravel
from tensordiff._tensor.dtypes import Array

from .chance import ENOUGH_BITS, Samples
from .evidence import FEW_POINTS, LONGEST_MARKED_AXIS, FailingPlaces, FailingRanks, may_be_localized
from .reordered import slices_name
from .suspect import Suspect

_MOST_LISTED = 1 << 20
_MOST_SHOWN = 4  # runs or points
_SURELY_SOUND = 0.2  # this share of a sample lies outside the damage
_STANDS_OUT = 32.0  # the worst error over the worst of that share; normal noise reaches 24
_STEPS_THAT_ROUNDING_HIDES = 4.0
_NOISE_OF_FLOAT32 = 4e-6  # relative to the tensor's size, after many sums
_NOISE_OVER_ITS_TENTH = 64.0  # a tenth of normal noise is below 1/8 sigma, and all below 8 sigma


def localized(suspect: Suspect) -> Finding | None:
    """The places are those of all the damage, also where it stays within the tolerance."""
    if suspect.is_quantized:  # nearly all its elements differ a little, and that is no failure
        return None
    if not (suspect.tally and may_be_localized(suspect.tally)):
        return None
    # Where the scan gave up on the places, they take another read, and so are asked for last.
    are_places_dear = FailingPlaces in suspect.was_given_up
    if not (are_places_dear or _where(suspect)):
        return None
    samples = Samples.of(suspect.expected, suspect.actual)
    if not _is_new_nan(suspect):
        if not (_stands_out(suspect, samples) and _rest_agrees_beyond_chance(suspect, samples)):
            return None
    if are_places_dear and not _where(suspect):
        return None
    for bounds in _limits_of_damage(suspect, samples):
        if text := _where(_counted_by(suspect, bounds)):
            return Finding("localized", text)
    return None


def _is_new_nan(suspect: Suspect) -> bool:
    assert suspect.tally
    odd = suspect.tally.nonfinite
    return odd.mismatched == suspect.tally.mismatched and odd.actual_nan > odd.expected_nan


def _stands_out(suspect: Suspect, samples: Samples) -> bool:
    """Noise at the edge of the tolerance fails in a few places too."""
    assert suspect.tally
    moments = suspect.tally.moments
    if suspect.tally.nonfinite.mismatched or not moments:
        return True
    size = abs(moments.worst.expected)
    is_telling = ~samples.is_filler
    if not is_telling.any():
        return True
    errors, sizes = samples.errors[is_telling], np.abs(samples.expected[is_telling])
    noise = np.quantile(errors, _SURELY_SOUND) + np.quantile(errors / sizes, _SURELY_SOUND) * size
    hidden = _STEPS_THAT_ROUNDING_HIDES * suspect.eps * max(size, np.median(sizes))
    return bool(moments.max_abs > max(_STANDS_OUT * noise, hidden))


def _rest_agrees_beyond_chance(suspect: Suspect, samples: Samples) -> bool:
    """Unrelated tensors agree too, where both are masked or zero."""
    tally = suspect.tally
    assert tally
    if samples.is_constant and tally.first_mismatch:  # as a fresh norm is; a mask has only 0 and 1
        first = tally.first_mismatch
        return bool(first.expected == 1 and first.actual != 0 and suspect.eps)
    is_sound = _agrees(samples, suspect.bounds) & ~samples.is_filler
    if is_sound.sum() < 2:
        return False
    sound = samples._replace(expected=samples.expected[is_sound], actual=samples.actual[is_sound])
    bits = -np.log2(sound.chances()).sum() * tally.pairs / len(is_sound)
    return bool(bits >= ENOUGH_BITS and 4 * is_sound.mean() * tally.pairs >= tally.mismatched)


def _agrees(samples: Samples, bounds: Bounds) -> Array:
    return np.asarray(samples.errors <= bounds.atol + bounds.rtol * np.abs(samples.expected))


def _limits_of_damage(suspect: Suspect, samples: Samples) -> Iterator[Bounds]:
    """Any difference is damage; or, where there is noise all over, any that exceeds the noise."""
    bounds, errors = suspect.bounds, samples.errors[~samples.is_filler]
    if not errors.size or np.median(errors) == 0:
        yield bounds._replace(rtol=0.0, atol=0.0)
    moments = suspect.tally and suspect.tally.moments
    if suspect.eps and moments and errors.size:
        noise = max(
            _NOISE_OF_FLOAT32 * moments.expected_rms,
            _NOISE_OVER_ITS_TENTH * float(np.quantile(errors, 0.1)),
        )
        rtol = max(suspect.eps, noise / (moments.expected_rms or 1))
        yield bounds._replace(rtol=min(rtol, bounds.rtol), atol=min(noise, bounds.atol))


def _counted_by(suspect: Suspect, bounds: Bounds) -> Suspect:
    """As if this were the tolerance. It reads both tensors, unless the tally tells already."""
    assert suspect.tally
    moments = suspect.tally.moments
    is_one_error = moments and suspect.tally.mismatched == 1 and moments.sum_abs == moments.max_abs
    if bounds == suspect.bounds or (is_one_error and not suspect.tally.nonfinite.mismatched):
        return suspect
    makers = (lambda: FailingPlaces(always=True),)
    measured = Task((suspect.expected, suspect.actual), bounds, makers).measure()
    gathered = (measured.needed(FailingPlaces),)
    return replace(suspect, bounds=bounds, tally=measured.tally, gathered=gathered)


def _where(suspect: Suspect) -> str | None:
    """The places of the failing elements, if they are few or lie together."""
    shape, tally = suspect.expected.shape, suspect.tally
    if not (shape and tally and tally.first_mismatch and may_be_localized(tally)):
        return None
    if tally.mismatched == 1:
        index = list(unravel(tally.first_mismatch.position, shape))
        return f"only at {index}" if tally.pairs >= 4 else None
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
                if len(runs) <= _MOST_SHOWN:
                    confined.append(f"{name} {some(runs, _MOST_SHOWN)}")
                else:
                    first = ", ".join(runs[:_MOST_SHOWN])
                    confined.append(f"{len(places):,} of {extent:,} {name} ({first}, ...)")
    if confined:
        return f"confined to {'; '.join(confined)}"
    points = [str(list(point)) for point in sorted(failing.points)]
    if points and tally.mismatched <= FEW_POINTS and tally.pairs >= 16 * len(points):
        return f"only at {some(points, _MOST_SHOWN)}"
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

"""Adds findings, means and pictures to the cases that need them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from .._core.dump import Fault
from .._core.results import Picture, Profile
from .._core.tensor import Tensor
from .._explain import relatives
from .._explain.diagnose import diagnose
from .._explain.suspect import Suspect
from .._metrics.profile import picture, spread
from .._pairing.layout import TRANSFORMS
from .._pairing.pair import SIDES
from .measure import Case, bounds_of
from .workers import Job, Workers

PICTURES = 12


def _suspect(case: Case) -> Suspect | None:
    tensors = case.pair.tensors
    if tensors is None or case.entry.error:
        return None
    bounds, drift = bounds_of(case.pair, tensors), case.entry.trace
    if drift and case.tally and case.tally.moments:
        # In a trace, a cause has to hold only to within the rounding noise.
        noise = 2 * min(drift.limit, 0.05)
        bounds = bounds._replace(rtol=noise, atol=noise * case.tally.moments.expected_rms)
    return Suspect(*tensors, bounds, case.tally)


def explain(chosen: Sequence[Case], cases: Sequence[Case], workers: Workers) -> None:
    """Diagnose the `chosen` cases; the others are where their relatives are sought."""
    by_key = {case.entry.key: case for case in chosen}
    suspects = {
        key: suspect
        for key, case in by_key.items()
        if case.entry.failed and (suspect := _suspect(case))
    }
    jobs = (
        Job(diagnose, (suspect, by_key[key].pair.owners), suspect[:2], suspect.expected.size)
        for key, suspect in suspects.items()
    )
    for key, result in zip(suspects, workers.map(jobs), strict=True):
        case = by_key[key]
        if isinstance(result, Fault):
            continue  # a finding never changes a verdict, and nor does the lack of one
        # A rule would replace the transforms that are there, not follow them.
        composed = any(
            note.startswith(TRANSFORMS) for item in case.pair.items for note in item.transforms
        )
        case.note(*(replace(finding, rule=None) if composed else finding for finding in result))
    far = {key: suspect for key, suspect in suspects.items() if suspect.is_far}
    for result in workers.map([*_swap_jobs(far, cases), *_tie_jobs(chosen, cases)]):
        for key, finding in () if isinstance(result, Fault) else result.items():
            by_key[key].note(finding)


def _swap_jobs(far: dict[str, Suspect], cases: Sequence[Case]) -> Iterator[Job]:
    if far:
        measured = {c.entry.key: suspect for c in cases if c.tally and (suspect := _suspect(c))}
        for key, candidates in relatives.swap_candidates(far, measured):
            suspect = far[key]
            yield Job(
                relatives.swapped, (key, suspect, candidates), suspect[:2], suspect.actual.size
            )


def _tie_jobs(chosen: Sequence[Case], cases: Sequence[Case]) -> Iterator[Job]:
    for side, lone in zip(SIDES, ("missing", "unexpected"), strict=True):
        orphans = _matrices([case for case in chosen if case.entry.status == lone], side)
        if orphans:
            paired = _matrices([case for case in cases if len(case.pair.items) == 2], side)
            for kind in orphans.keys() & paired.keys():
                tensors = list(orphans[kind].values())
                yield Job(
                    relatives.tied, (orphans[kind], paired[kind], side), tensors, tensors[0].size
                )


def _matrices(cases: Sequence[Case], side: str) -> dict[object, dict[str, Tensor]]:
    groups: dict[object, dict[str, Tensor]] = {}
    for case in cases:
        leaf = getattr(case.pair, side).leaf
        if isinstance(leaf, Tensor) and len(leaf.shape) >= 2:
            groups.setdefault((leaf.shape, leaf.dtype), {})[case.entry.key] = leaf
    return groups


def add_means(cases: Sequence[Case], workers: Workers) -> None:
    """Pairs of unlike shape get no statistics, so each side gets its mean."""
    wanted = [
        (case, side, tensor)
        for case in cases
        if "shape" in case.entry.reasons
        for side, tensor in zip(SIDES, case.pair.tensors or (), strict=True)
        if tensor._element.numeric
    ]
    jobs = (Job(spread, (tensor,), (tensor,), tensor.size) for _, _, tensor in wanted)
    for (case, side, _), found in zip(wanted, workers.map(jobs), strict=True):
        if isinstance(found, Profile):
            with_mean = replace(getattr(case.entry, side), mean=found.mean)
            case.entry = replace(case.entry, **{side: with_mean})


def pictures(cases: Sequence[Case], first: str | None, workers: Workers) -> dict[str, Picture]:
    """Of the worst tensors: the first divergence, then those that fail, by relative error."""

    def badness(case: Case) -> tuple[bool, bool, bool, float]:
        entry, stats = case.entry, case.entry.stats
        odd, distance = (stats.nonfinite_mismatched, stats.rel_l2) if stats else (0, None)
        return entry.key == first, entry.failed, bool(odd), distance or 0.0

    drawable = [
        c for c in cases if c.tally and c.tally.moments and not c.tally.equal and c.tally.pairs > 1
    ]
    # One picture stands for a cause, and for a tensor that is passed from module to module.
    distinct: dict[object, Case] = {}
    for case in sorted(drawable, key=badness, reverse=True):
        distinct.setdefault(case.entry.findings or case.tally, case)
    jobs = {
        case.entry.key: Job(
            picture, (*tensors, case.tally.moments.max_abs), tensors, tensors[0].size
        )
        for case in list(distinct.values())[:PICTURES]
        if (tensors := case.pair.tensors) and case.tally and case.tally.moments
    }
    drawn = zip(jobs, workers.map(jobs.values()), strict=True)
    return {key: result for key, result in drawn if isinstance(result, Picture)}

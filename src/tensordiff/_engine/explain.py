"""Adds findings and means to the cases that need them."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from .._core.dump import Fault
from .._core.results import Finding
from .._core.tensor import Tensor
from .._criteria.elements import bounds_for
from .._explain import relatives
from .._explain.diagnose import diagnose
from .._explain.evidence import Evidence
from .._explain.suspect import Suspect
from .._pairing.pair import SIDES
from .._scan.jobs import Job, Workers, job_on
from .._scan.profile import Spreads
from .._scan.scan import scan
from .._scan.task import Task
from .case import Case
from .judge import Judged

_Findings = dict[str, Finding]  # by key


def _suspect(case: Case, evidence: tuple[Evidence, ...] = ()) -> Suspect | None:
    pair = case.pair
    if (tensors := pair.tensors) is None or case.error:
        return None
    expected, actual = tensors
    bounds = case.verdict and case.verdict.cause_bounds
    bounds = bounds or bounds_for(expected.element_type, actual.element_type, pair.policy)
    return Suspect(expected, actual, bounds, case.tally, pair.rank_maps, evidence)


def diagnosed(judged: Iterable[Judged], workers: Workers, only_divergence: bool) -> list[Case]:
    """All the cases. Each that fails is diagnosed while the scan of the later ones goes on."""
    cases: list[Case] = []
    waiting: deque[Case] = deque()

    def jobs() -> Iterator[Job[list[Finding]]]:
        is_downstream = False  # and so only an echo of the first divergence
        for case, evidence in judged:
            cases.append(case)
            is_wanted = case.has_diverged and not is_downstream if only_divergence else case.failed
            is_downstream |= case.has_diverged
            if is_wanted and (suspect := _suspect(case, evidence)):
                waiting.append(case)
                yield job_on((suspect.expected, suspect.actual), diagnose, suspect)

    for findings in workers.map(jobs()):
        case = waiting.popleft()
        if isinstance(findings, Fault):
            continue  # a finding never changes a verdict, and nor does the lack of one
        transforms = (transform for item in case.pair.items for transform in item.transforms)
        if any(transform.changes_layout for transform in transforms):
            findings = [replace(finding, rule=None) for finding in findings]
        case.findings += tuple(findings)
    return cases


def add_relatives(chosen: Sequence[Case], cases: Sequence[Case], workers: Workers) -> None:
    """Swaps and ties of the `chosen` cases; their relatives are sought among all."""
    by_key = {case.pair.key: case for case in chosen if case.status not in ("equal", "close")}
    for result in workers.map([*_swap_jobs(by_key.values(), cases), *_tie_jobs(chosen, cases)]):
        for key, finding in () if isinstance(result, Fault) else result.items():
            by_key[key].findings += (finding,)


def _swap_jobs(failing: Iterable[Case], cases: Sequence[Case]) -> Iterator[Job[_Findings]]:
    far = {key: suspect for key, suspect in _suspects(failing).items() if suspect.is_far}
    for key, candidates in relatives.swap_candidates(far, _suspects(cases)) if far else ():
        yield job_on([far[key].actual], relatives.swapped, key, far[key], candidates)


def _suspects(cases: Iterable[Case]) -> dict[str, Suspect]:
    suspects = {case.pair.key: _suspect(case) for case in cases if case.tally}
    return {key: suspect for key, suspect in suspects.items() if suspect}


def _tie_jobs(chosen: Sequence[Case], cases: Sequence[Case]) -> Iterator[Job[_Findings]]:
    for side, lone in zip(SIDES, ("missing", "unexpected"), strict=True):
        orphans = _matrices([case for case in chosen if case.status == lone], side)
        if orphans:
            paired = _matrices([case for case in cases if len(case.pair.items) == 2], side)
            for kind in orphans.keys() & paired.keys():
                tensors = orphans[kind].values()
                yield job_on(tensors, relatives.tied, orphans[kind], paired[kind], side)


def _matrices(cases: Sequence[Case], side: str) -> dict[object, dict[str, Tensor]]:
    groups: dict[object, dict[str, Tensor]] = {}
    for case in cases:
        leaf = getattr(case.pair, side).leaf
        if isinstance(leaf, Tensor) and len(leaf.shape) >= 2:
            groups.setdefault((leaf.shape, leaf.dtype), {})[case.pair.key] = leaf
    return groups


def add_means(cases: Sequence[Case], workers: Workers) -> None:
    """Pairs of unlike shape get no statistics, so each side gets its mean."""
    unlike = [case for case in cases if "shape" in case.reasons]
    tensors = [tensor for case in unlike for tensor in case.pair.tensors or ()]
    numeric = [tensor for tensor in tensors if tensor.element_type.numeric]
    outcomes = scan([Task((tensor,), makers=(Spreads,)) for tensor in numeric], workers)
    means: dict[Tensor, float] = {}
    for tensor, outcome in zip(numeric, outcomes, strict=True):
        if not isinstance(outcome, Fault) and (spread := outcome.needed(Spreads).sides[0]).finite:
            means[tensor] = spread.mean
    for case in unlike:
        if both := case.pair.tensors:
            case.means = means.get(both[0]), means.get(both[1])

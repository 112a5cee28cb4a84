"""Adds findings and means to the cases that need them."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from tensordiff._activations.tokens import is_of_a_parameter
from tensordiff._conventions.training import is_optimizer_state
from tensordiff._explain.evidence import Evidence, is_far
from tensordiff._kernel.native import Values
from tensordiff._kernel.scale import ScaledBounds
from tensordiff._kernel.tally import Bounds
from tensordiff._model.dump import Fault
from tensordiff._model.results import Finding
from tensordiff._options.options import SIDES
from tensordiff._pairing.request import Request
from tensordiff._scan.jobs import Job, Workers, attempt, job_on
from tensordiff._scan.log_probs import is_named_like_log_probs
from tensordiff._scan.profile import Spreads
from tensordiff._scan.scan import scan
from tensordiff._scan.task import Task
from tensordiff._tensor.tensor import Tensor, chunk_length

from .case import Case
from .criteria.budget import bounds_for, scaled_bounds_for
from .diagnosing import findings_of
from .judge import Judged

if TYPE_CHECKING:
    from tensordiff._explain.suspect import Suspect

_Findings = dict[str, Finding]  # by key
_GO_WITH_ANY_CAUSE = ("rank", "nonfinite")
_LEFT_BY_TRAINING = ("low_rank", "localized")
_NOT_SWAPPED = ("transposed", "permuted", "flipped", "packing", "unmerged")  # kinds of finding
_SHOWN_BY_CORNERS = ("zeros", "scaled", "offset", "transposed", "flipped")


def _suspect(case: Case, evidence: tuple[Evidence, ...] = ()) -> Suspect | None:
    pair = case.pair
    if (tensors := pair.tensors) is None or case.error or pair.has_fingerprint:
        return None
    from tensordiff._explain.suspect import Suspect

    expected, actual = tensors
    bounds = (case.ruling and case.ruling.cause_bounds) or _element_bounds(case, expected, actual)
    digits = Bounds(0.0, 0.0)
    if expected.is_printed or actual.is_printed:
        from .criteria.printed_pair import widest_rounding

        digits = widest_rounding(expected, actual)
        bounds = bounds._replace(rtol=bounds.rtol + digits.rtol, atol=bounds.atol + digits.atol)
        if case.printed:
            digits = digits._replace(rtol=digits.rtol + max(t.eps for t in case.printed.types))
        expected, actual = case.printed.shown if case.printed else tensors
    figures = case.ruling and case.ruling.quantization
    is_quantized = bool(figures and figures.error is not None)
    is_named_so = is_named_like_log_probs(pair.key) and len(expected.shape) > 0
    return Suspect(
        expected,
        actual,
        bounds,
        case.tally,
        pair.rank_maps,
        evidence,
        is_quantized,
        are_distributions=case.logits is not None or (is_named_so and not case.log_probs),
        digits=digits,
    )


def _element_bounds(case: Case, expected: Tensor, actual: Tensor) -> Bounds:
    """Those that would judge the pair, once a cause is undone."""
    types = case.printed.types if case.printed else (expected.element_type, actual.element_type)
    how = *types, case.pair.policy
    if not (scaled := scaled_bounds_for(*how)):
        return bounds_for(*how)
    if case.tally:
        return scaled.fitted(case.tally)
    guess = attempt(_guessed, scaled, expected)
    return scaled.widest if isinstance(guess, Fault) else guess


def _guessed(scaled: ScaledBounds, expected: Tensor) -> Bounds:
    first = expected.read(0, min(expected.size, chunk_length(expected)))
    return scaled.guessed(Values(expected.element_type, first))


def diagnosed(
    judged: Iterable[Judged], workers: Workers, only_divergence: bool, codes_are_raw: bool
) -> list[Case]:
    """All the cases. Each that fails is diagnosed while the scan of the later ones goes on."""
    cases: list[Case] = []
    waiting: deque[Case] = deque()
    diagnosed_here: list[Case] = []

    def suspects() -> Iterator[Suspect]:
        is_downstream = False  # and so only an echo of the first divergence
        for case, evidence in judged:
            cases.append(case)
            is_an_echo = only_divergence and is_downstream
            is_downstream |= case.has_diverged
            if not case.failed or is_an_echo or (codes_are_raw and _holds_codes(case)):
                continue
            # Its criterion or its plan may have said why.
            has_a_cause = (case.ruling and case.ruling.findings) or case.pair.is_explained
            if not has_a_cause and (suspect := _suspect(case, evidence)):
                waiting.append(case)
                yield suspect

    for findings in findings_of(suspects(), workers):
        case = waiting.popleft()
        if isinstance(findings, Fault):
            continue  # a finding never changes a verdict, and nor does the lack of one
        if case.printed and case.printed.is_cut:
            findings = [_of_corners(each) for each in findings if each.kind in _SHOWN_BY_CORNERS]
        transforms = (transform for item in case.pair.items for transform in item.transforms)
        if any(transform.changes_layout for transform in transforms):
            findings = [replace(finding, rule=None) for finding in findings]
        if case.ruling and case.ruling.last_resort and not any(map(_is_a_cause, findings)):
            findings = [*findings, case.ruling.last_resort]
        case.findings += tuple(findings)
        diagnosed_here.append(case)
    if diagnosed_here and _was_trained_further(cases):
        for case in filter(_is_of_training, diagnosed_here):
            case.findings = tuple(f for f in case.findings if not _training_leaves(f, case))
    return cases


def _was_trained_further(cases: Sequence[Case]) -> bool:
    """Training moves the norms and biases too. An adapter or a damaged file leaves most alone."""
    vectors = [
        case
        for case in cases
        if case.tally and case.tally.pairs > 1 and _is_a_vector(case) and _is_of_training(case)
    ]
    moved = sum("values" in case.reasons and not case.findings for case in vectors)
    return moved >= max(2, len(vectors) / 4)


def _is_a_vector(case: Case) -> bool:
    return all(len(tensor.shape) == 1 for tensor in case.pair.tensors or ())


def _is_of_training(case: Case) -> bool:
    return is_of_a_parameter(case.pair.key) or is_optimizer_state(case.pair.key)


def _training_leaves(finding: Finding, case: Case) -> bool:
    """A few small batches give an update of low rank, and touch only their tokens' rows."""
    has_new_nan = bool(case.tally and case.tally.nonfinite.mismatched)
    if finding.kind == "block_scaled":  # a row's moments count how often its token came
        return is_optimizer_state(case.pair.key)
    return finding.kind in _LEFT_BY_TRAINING and not has_new_nan


def _of_corners(finding: Finding) -> Finding:
    return Finding(finding.kind, f"{finding.text}, in the elements that were printed")


def _is_a_cause(finding: Finding) -> bool:
    return finding.kind not in _GO_WITH_ANY_CAUSE


def _holds_codes(case: Case) -> bool:
    """Without their scales, they would look scaled or worse."""
    types = [tensor.element_type for tensor in case.pair.tensors or ()]
    return len(set(types)) > 1 and any(kind.bits <= 8 or not kind.inexact for kind in types)


def add_relatives(
    chosen: Sequence[Case], cases: Sequence[Case], request: Request, workers: Workers
) -> None:
    """Swaps, ties and rescalings of the `chosen` cases; their relatives are sought among all."""
    by_key = {case.pair.key: case for case in chosen if case.status not in ("equal", "close")}
    failing = {
        key: case for key, case in by_key.items() if "values" in case.reasons and _was_read(case)
    }
    jobs = [
        *_swap_jobs(failing, cases),
        *_tie_jobs(chosen, cases),
        *_rescaling_jobs(failing, cases, request),
    ]
    for result in workers.map(jobs):
        if isinstance(result, Fault):
            continue
        for key, finding in result.items():
            earlier = by_key[key].findings
            if finding.kind == "block_scaled" and not finding.rule and _is_only_scaled(earlier):
                continue  # one factor is the simpler cause
            if finding.kind == "block_scaled":  # it tells more than what one tensor showed
                earlier = tuple(found for found in earlier if not _is_a_cause(found))
            by_key[key].findings = (*earlier, finding)


def _is_only_scaled(findings: Sequence[Finding]) -> bool:
    return any(finding.kind == "scaled" for finding in findings)


def _was_read(case: Case) -> bool:
    return bool(case.tally and case.pair.tensors and not (case.error or case.pair.has_fingerprint))


def _swap_jobs(failing: dict[str, Case], cases: Sequence[Case]) -> Iterator[Job[_Findings]]:
    far = _suspects(
        case
        for case in failing.values()
        if case.tally
        and is_far(case.tally)
        and not any(finding.kind in _NOT_SWAPPED for finding in case.findings)
    )
    if not far:
        return
    from tensordiff._explain import relatives

    others = _suspects(cases)
    of_shape = Counter(suspect.expected.shape for suspect in others.values())
    for key, candidates in relatives.swap_candidates(far, others).items():
        among = of_shape[far[key].expected.shape]
        yield job_on([far[key].actual], relatives.swapped, key, far[key], candidates, among)


def _rescaling_jobs(
    failing: dict[str, Case], cases: Sequence[Case], request: Request
) -> Iterator[Job[_Findings]]:
    """Only where a norm or the rows of a matrix fail, and so does something that may read them."""
    if len(failing) < 2 or any(case.pair.may_be_rescaled for case in cases):
        return
    from tensordiff._conventions.smoothing import is_norm

    findings = (finding for case in cases if case.pair.key in failing for finding in case.findings)
    if any(map(is_norm, failing)) or any(finding.kind == "block_scaled" for finding in findings):
        from tensordiff._explain import relatives
        from tensordiff._pairing.rules.factors import architecture_of

        tensors = [suspect.actual for suspect in _suspects(failing.values()).values()]
        known = _suspects(cases), set(failing), architecture_of(request)
        yield job_on(tensors, relatives.rescaled, *known)


def _suspects(cases: Iterable[Case]) -> dict[str, Suspect]:
    suspects = {case.pair.key: _suspect(case) for case in cases if case.tally}
    return {key: suspect for key, suspect in suspects.items() if suspect}


def _tie_jobs(chosen: Sequence[Case], cases: Sequence[Case]) -> Iterator[Job[_Findings]]:
    for side, lone in zip(SIDES, ("missing", "unexpected"), strict=True):
        orphans = _matrices([case for case in chosen if case.status == lone], side)
        if orphans:
            from tensordiff._explain import relatives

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

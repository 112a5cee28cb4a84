"""Diagnoses that involve a second key: swapped and tied tensors."""

from __future__ import annotations

import bisect
import math
from collections.abc import Mapping

from tensordiff._base.phrases import some
from tensordiff._kernel.tally import Bounds
from tensordiff._model.results import Finding
from tensordiff._pairing.infer.content import nearest, sample
from tensordiff._pairing.rules.factors import Architecture, rescalings
from tensordiff._pairing.rules.rescaled import forgotten
from tensordiff._scan.task import Task, agree
from tensordiff._tensor.boxes import Shape
from tensordiff._tensor.tensor import Tensor

from .suspect import Suspect


def swap_candidates(
    failing: Mapping[str, Suspect], measured: Mapping[str, Suspect]
) -> dict[str, dict[str, Tensor]]:
    """For each failing key, the other expected tensors whose size and samples its own resemble."""
    sizes: dict[Shape, list[float]] = {}
    for suspect in failing.values():
        if suspect.tally and suspect.tally.moments:
            sizes.setdefault(suspect.actual.shape, []).append(suspect.tally.moments.actual_rms)
    for found in sizes.values():
        found.sort()
    others = {key: other.expected for key, other in measured.items() if _is_telling(other, sizes)}
    near = nearest(others, {key: suspect.actual for key, suspect in failing.items()})
    candidates = {
        key: {name: others[name] for name in names if name != key} for key, names in near.items()
    }
    return {key: tensors for key, tensors in candidates.items() if tensors}


def _is_telling(other: Suspect, sizes: Mapping[Shape, list[float]]) -> bool:
    """Whether it is about the size of a failing tensor, and equal values would mean something."""
    moments, known = other.tally and other.tally.moments, sizes.get(other.expected.shape, [])
    if not moments:
        return False
    rms = moments.expected_rms
    # A constant tensor, such as a fresh norm's weight, equals its like without any swap.
    # And one whose values lie below atol equals anything small.
    if rms <= max(abs(moments.expected_mean) * (1 + 1e-9), 10 * other.bounds.atol):
        return False
    return bisect.bisect(known, rms * 0.85) < bisect.bisect(known, rms * 1.15)


def swapped(key: str, suspect: Suspect, candidates: Mapping[str, Tensor]) -> dict[str, Finding]:
    for name, expected in candidates.items():
        if fit := suspect.fit(suspect.actual, expected):
            return {key: suspect.found(fit, "swapped", f"holds the values expected for {name}")}
    return {}


def rescaled(
    suspects: Mapping[str, Suspect], failing: set[str], architecture: Architecture
) -> dict[str, Finding]:
    """Tensors whose channels were rescaled by factors that cancel, with only noise left."""
    pairs = {key: (suspect.expected, suspect.actual) for key, suspect in suspects.items()}
    layers = rescalings(pairs, architecture)
    lacking = {key: readers for layer in layers for key, readers in layer.lacking.items()}
    if lacking:  # the rule would excuse the sound layers, and is no answer to this one
        return {key: forgotten(readers) for key, readers in lacking.items() if key in failing}
    left: dict[str, float] = {}
    for layer in (layer for layer in layers if not failing.isdisjoint(layer.tensors)):
        errors = {key: _noise_left(tensor, suspects[key]) for key, tensor in layer.tensors.items()}
        if max(errors.values()) < math.inf:
            left |= errors
    if not left:
        return {}
    text = (
        "channels rescaled by factors that cancel, as AWQ and SmoothQuant do on purpose;"
        f" without them, rel L2 is at most {max(left.values()):.2g}"
    )
    return dict.fromkeys(failing & left.keys(), Finding("block_scaled", text, "rescaled = true"))


def _noise_left(expected: Tensor, suspect: Suspect) -> float:
    """The relative error, or infinity if that is more than noise."""
    tally = Task((expected, suspect.actual), suspect.bounds).measure().tally
    if tally.equal:
        return 0.0
    error = tally.moments.rel_l2 if tally.moments else math.inf
    return error if not tally.mismatched or error <= suspect.noise + suspect.eps else math.inf


def tied(
    orphans: Mapping[str, Tensor], paired: Mapping[str, Tensor], side: str
) -> dict[str, Finding]:
    """One-sided tensors that are copies of a paired tensor of their own side, shape and dtype."""
    by_sample: dict[bytes, list[str]] = {}
    for key, tensor in paired.items():
        if (values := sample(tensor)) is not None and values.min() < values.max():
            by_sample.setdefault(values.tobytes(), []).append(key)
    findings = {}
    for key, tensor in orphans.items():
        values = sample(tensor)
        alike = [] if values is None else by_sample.get(values.tobytes(), [])
        if copies := [name for name in alike[:2] if agree(paired[name], tensor, Bounds(0.0, 0.0))]:
            text = f"most likely tied: in {side} it is identical to {some(copies)}"
            allow = "allow_missing" if side == "expected" else "allow_unexpected"
            findings[key] = Finding("tied", text, f"{allow} = true")
    return findings

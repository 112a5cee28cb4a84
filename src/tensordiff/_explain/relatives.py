"""Diagnoses that involve a second key: swapped and tied tensors."""

from __future__ import annotations

import bisect
import math
from collections.abc import Mapping

import numpy as np

from tensordiff._base.phrases import some
from tensordiff._conventions.smoothing import module_of
from tensordiff._kernel.tally import Bounds
from tensordiff._model.results import Finding
from tensordiff._pairing.infer.content import nearest, sample
from tensordiff._pairing.rules.factors import Architecture, rescalings
from tensordiff._pairing.rules.rescaled import forgotten
from tensordiff._scan.task import Task, agree
from tensordiff._tensor.boxes import Shape
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import Tensor

from .chance import ENOUGH_BITS, Samples
from .suspect import Suspect

_SAMPLED_ROWS = 64
_LARGE_MASK = 1024  # elements; in smaller ones, a few lengths decide every value
# Of a difference's energy. Factors of 6% reach it beside the noise of 4-bit codes.
_LEAST_SHARE = 0.25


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


def swapped(
    key: str, suspect: Suspect, candidates: Mapping[str, Tensor], among: int
) -> dict[str, Finding]:
    """The candidates are the nearest `among` so many tensors."""
    if _is_a_small_mask(suspect.actual):
        return {}
    for name, expected in candidates.items():
        if fit := suspect.fit(suspect.actual, expected, bits_to_choose=math.log2(among)):
            return {key: suspect.found(fit, "swapped", f"holds the values expected for {name}")}
    return {}


def rescaled(
    suspects: Mapping[str, Suspect], failing: set[str], architecture: Architecture
) -> dict[str, Finding]:
    """Tensors whose channels were rescaled by factors that cancel, with only noise left."""
    pairs = {key: (suspect.expected, suspect.actual) for key, suspect in suspects.items()}
    layers = rescalings(pairs, architecture)
    lacking = {key: readers for layer in layers for key, readers in layer.lacking.items()}
    lacking = {
        key: readers
        for key, readers in lacking.items()
        if any(_has_column_factors(suspects[name]) for name in _beside(key, failing))
    }
    if lacking:  # the rule would excuse the sound layers, and is no answer to this one
        return {key: forgotten(readers) for key, readers in lacking.items() if key in failing}
    left: dict[str, float] = {}
    for layer in (layer for layer in layers if not failing.isdisjoint(layer.tensors)):
        if not any(_has_column_factors(suspects[key]) for key in layer.tensors):
            continue
        errors = {key: _noise_left(tensor, suspects[key]) for key, tensor in layer.tensors.items()}
        if max(errors.values()) < math.inf:
            left |= errors
    if not left:
        return {}
    text = (
        "channels rescaled by factors that cancel;"
        f" without them, rel L2 is at most {max(left.values()):.2g}"
    )
    return dict.fromkeys(failing & left.keys(), Finding("block_scaled", text, "rescaled = true"))


def _beside(norm: str, keys: set[str]) -> list[str]:
    """The keys of the module that holds this norm, and so its readers."""
    parent, _ = module_of(norm)
    return [key for key in keys if not parent or key.startswith(f"{parent}.")]


def _has_column_factors(suspect: Suspect) -> bool:
    """Whether they account for much of a matrix's difference. Training moves norms too."""
    shape = suspect.expected.shape
    if len(shape) < 2 or shape[-2] < 2 or not suspect.expected.size:
        return False
    sides = suspect.expected, suspect.actual
    count = min(_SAMPLED_ROWS, shape[-2]) * shape[-1]
    e, a = (side.values(0, count).real.astype(np.float64).reshape(-1, shape[-1]) for side in sides)
    # Stacked experts may be stored the other way round.
    ways = [(e, a), (e.T, a.T)] if len(shape) == 3 else [(e, a)]
    return any(_share_of_column_factors(*way) >= _LEAST_SHARE for way in ways)


def _share_of_column_factors(e: Array, a: Array) -> float:
    """Of the difference's energy, less what a factor for each column takes from any difference."""
    difference = a - e
    with np.errstate(all="ignore"):
        explained = np.nansum((e * difference).sum(axis=0) ** 2 / (e * e).sum(axis=0))
        return float(explained / (difference**2).sum() - 1 / len(e))


def _noise_left(expected: Tensor, suspect: Suspect) -> float:
    """The relative error, or infinity if that is more than noise."""
    tally = Task((expected, suspect.actual), suspect.bounds).measure().tally
    if tally.equal:
        return 0.0
    error = tally.moments.rel_l2 if tally.moments else math.inf
    return error if not tally.mismatched or error <= suspect.noise + suspect.eps else math.inf


def _is_beyond_chance(tensor: Tensor, among: int) -> bool:
    """That one of so many others is a copy of it."""
    bits = tensor.size * Samples.of(tensor, tensor).bits_of_any_value()
    return not _is_a_small_mask(tensor) and bits >= ENOUGH_BITS + math.log2(among)


def _is_a_small_mask(tensor: Tensor) -> bool:
    return tensor.size < _LARGE_MASK and bool(Samples.of(tensor, tensor).is_filler.all())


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
        if alike and not _is_beyond_chance(tensor, len(paired)):
            continue
        if copies := [name for name in alike[:2] if agree(paired[name], tensor, Bounds(0.0, 0.0))]:
            text = f"most likely tied: in {side} it is identical to {some(copies)}"
            allow = "allow_missing" if side == "expected" else "allow_unexpected"
            findings[key] = Finding("tied", text, f"{allow} = true")
    return findings

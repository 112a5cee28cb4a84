"""Judges the pairs in which a side is a fingerprint. They are not scanned, but summed."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensordiff._base.errors import TensorDiffError
from tensordiff._fingerprint.measure import marks_of, spread_in, sums_in
from tensordiff._fingerprint.sketch import norm_of
from tensordiff._model.dump import Fault
from tensordiff._model.pair import Pair
from tensordiff._model.results import Finding, NormLimits, Stats
from tensordiff._options.options import Options, flag
from tensordiff._scan.jobs import Workers
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.fingerprinted import Marks
from tensordiff._tensor.tensor import Tensor

_NEED_VALUES = ("trace", "rtol", "atol", "min_top1", "max_kl", "adapter")
_UNEXPLAINED = 0.1  # of the difference, what a likely cause may leave


class Estimate(NamedTuple):
    is_equal: bool
    passes: bool
    stats: Stats | None  # None where the shapes differ
    findings: tuple[Finding, ...] = ()
    limits: NormLimits | None = None
    is_joined: bool = False  # so the digest could not be used


def estimates(
    pairs: Sequence[Pair], options: Options, workers: Workers
) -> Iterator[Estimate | Fault]:
    for name in _NEED_VALUES if pairs else ():
        if getattr(options, name):
            raise TensorDiffError(
                f"{flag(name)} needs the values; against a fingerprint, give --max-rel-l2"
            )
    tensors = [tensor for pair in pairs for tensor in pair.tensors or ()]
    marks = list(marks_of(tensors, workers))
    sides = [
        _Side(t, m) if isinstance(m, Marks) else m for t, m in zip(tensors, marks, strict=True)
    ]
    owners = {
        s.identity: p.key for p, s in zip(pairs, sides[::2], strict=True) if isinstance(s, _Side)
    }
    for pair, ours, theirs in zip(pairs, sides[::2], sides[1::2], strict=True):
        if isinstance(ours, Fault) or isinstance(theirs, Fault):
            yield next(side for side in (ours, theirs) if isinstance(side, Fault))
        else:
            yield _estimate(pair, ours, theirs, owners.get(theirs.identity))


class _Side:
    def __init__(self, tensor: Tensor, marks: Marks) -> None:
        self.tensor, self.marks, self.spread = tensor, marks, spread_in(marks)
        self.norm = math.hypot(self.spread.mean, self.spread.std) * math.sqrt(self.spread.finite)
        self.identity = tensor.shape, tensor.dtype, marks.checks

    def distance(self, sketch: Array) -> float:
        with np.errstate(all="ignore"):
            return norm_of(self.marks.sketch - sketch, self.tensor.shape)


def _estimate(pair: Pair, ours: _Side, theirs: _Side, owner: str | None) -> Estimate:
    if ours.tensor.shape != theirs.tensor.shape:
        return Estimate(False, True, None, tuple(_transposed(ours, theirs, ours.norm)))
    is_joined = ours.marks.digest is None or theirs.marks.digest is None
    distance = max(theirs.distance(ours.marks.sketch), abs(ours.norm - theirs.norm))
    is_equal = ours.identity == theirs.identity and ours.spread[:6] == theirs.spread[:6]
    if is_joined:
        is_equal &= ours.tensor.element_type.numeric and not distance > 1e-6 * ours.norm
    else:
        is_equal &= ours.marks.digest == theirs.marks.digest
    stats = _stats(ours, theirs, 0.0 if is_equal else distance, is_equal)
    policy, limits, passes = pair.policy, None, is_equal
    if policy.has_norm_gates and ours.tensor.element_type.inexact:
        limits = NormLimits(policy.max_rel_l2, policy.min_cosine)
        assert stats.rel_l2 is not None and stats.cosine is not None
        is_near = stats.rel_l2 <= (math.inf if policy.max_rel_l2 is None else policy.max_rel_l2)
        # Where a NaN lies, no sum can tell.
        is_finite = ours.spread.finite == theirs.spread.finite == ours.tensor.size
        passes |= is_near and stats.cosine >= (policy.min_cosine or -1) and is_finite
    passes &= policy.equal_nan or not ours.spread.nan
    findings = (
        () if passes else tuple(_causes(ours, theirs, distance, owner != pair.key and owner))[:1]
    )
    return Estimate(is_equal, passes, stats, findings, limits, is_joined)


def _stats(ours: _Side, theirs: _Side, distance: float, is_equal: bool) -> Stats:
    first, second, norms = ours.spread, theirs.spread, ours.norm * theirs.norm
    between = distance * distance - (ours.norm - theirs.norm) * (ours.norm - theirs.norm)
    is_numeric = ours.tensor.element_type.numeric
    return Stats(
        count=ours.tensor.size,
        mismatched=0 if is_equal else None,
        expected_nan=first.nan,
        actual_nan=second.nan,
        expected_inf=first.inf,
        actual_inf=second.inf,
        worst=None,
        first_mismatch=None,
        rel_l2=(distance / ours.norm if ours.norm else math.inf if distance else 0.0)
        if is_numeric
        else None,
        cosine=(max(1 - between / norms / 2, -1.0) if norms else float(is_equal))
        if is_numeric
        else None,
        expected_mean=first.mean if first.finite else None,
        actual_mean=second.mean if second.finite else None,
        nonfinite_mismatched=abs(first.nan - second.nan) + abs(first.inf - second.inf),
        estimated=True,
    )


def _transposed(ours: _Side, theirs: _Side, distance: float) -> Iterator[Finding]:
    if len(ours.tensor.shape) == 2 and ours.tensor.shape == theirs.tensor.shape[::-1]:
        if theirs.distance(sums_in(ours.marks).transposed().sketch) < _UNEXPLAINED * distance:
            yield Finding("transposed", "likely transposed")


def _causes(
    ours: _Side, theirs: _Side, distance: float, owner: str | bool | None
) -> Iterator[Finding]:
    if theirs.spread.nan > ours.spread.nan or theirs.spread.inf > ours.spread.inf:
        yield Finding("nonfinite", "new NaN or inf in actual")
    if theirs.spread.zeros == theirs.tensor.size and ours.norm:
        yield Finding("zeros", "actual is all zeros")
    if owner and theirs.spread.std:
        yield Finding("swapped", f"likely holds the expected values of {owner}")
    yield from _transposed(ours, theirs, distance)
    for factor in (theirs.norm / ours.norm, -theirs.norm / ours.norm) if ours.norm else ():
        if theirs.distance(factor * ours.marks.sketch) < _UNEXPLAINED * distance:
            yield Finding(
                "scaled", f"likely scaled by a constant: actual = expected * {factor:.4g}"
            )

"""The figures and sparkline of `peek --stats`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tensordiff._base.progress import Progress
from tensordiff._formats.raw import RawTensor
from tensordiff._kernel.spread import Spread, weighted_bins, weighted_spread
from tensordiff._model.dump import Fault
from tensordiff._model.listing import Profile
from tensordiff._scan.chunk import Maker
from tensordiff._scan.jobs import Workers, attempt
from tensordiff._scan.profile import Bins, CodeCounts, Spreads
from tensordiff._scan.scan import Outcome, scan
from tensordiff._scan.task import Task
from tensordiff._tensor.fingerprinted import Fingerprinted
from tensordiff._tensor.printed import PrintedTensor
from tensordiff._tensor.tensor import Tensor

_SPARKLINE_BINS = 12


def profiles_of(
    tensors: Sequence[Tensor], workers: Workers, progress: Progress
) -> list[Profile | Fault]:
    tensors = [t.without_gaps() if isinstance(t, PrintedTensor) else t for t in tensors]
    read = iter(
        _read_profiles([t for t in tensors if not isinstance(t, Fingerprinted)], workers, progress)
    )
    return [
        _of_spread(Spread._make(t.marks.spread)) if isinstance(t, Fingerprinted) else next(read)
        for t in tensors
    ]


def _read_profiles(
    tensors: Sequence[Tensor], workers: Workers, progress: Progress
) -> list[Profile | Fault]:
    tasks = [Task((tensor,), makers=(_maker(tensor),)) for tensor in tensors]
    profiles = list(map(_profile, scan(tasks, workers, progress)))
    # Wide types need their range before they can be binned.
    unbinned = {
        at: Task((tensors[at],), makers=(partial(Bins, found.min, found.max, _SPARKLINE_BINS),))
        for at, found in enumerate(profiles)
        if isinstance(found, Profile) and found.std and not found.histogram
        if found.min is not None and found.max is not None
    }
    for at, outcome in zip(unbinned, scan(list(unbinned.values()), workers, progress), strict=True):
        if isinstance(outcome, Fault):
            profiles[at] = outcome
        elif isinstance(found := profiles[at], Profile):
            profiles[at] = replace(found, histogram=outcome.needed(Bins).result().counts[0])
    return list(map(_with_checksum, profiles, tensors))


def _maker(tensor: Tensor) -> Maker:
    width = tensor.element_type.storage.itemsize
    if width <= 2 and tensor.size >= 256**width:
        return partial(CodeCounts, tensor.element_type)
    return Spreads


def _profile(outcome: Outcome) -> Profile | Fault:
    if isinstance(outcome, Fault):
        return outcome
    codes = outcome.of(CodeCounts)
    if codes is None:
        return _of_spread(outcome.needed(Spreads).sides[0])
    values, counts = codes.result()
    spread = weighted_spread(values, counts)
    if not spread.std:
        return _of_spread(spread)
    bins = weighted_bins(values, counts, spread.min, spread.max, _SPARKLINE_BINS)
    return replace(_of_spread(spread), histogram=tuple(bins.tolist()))


def _of_spread(spread: Spread) -> Profile:
    counts = spread.nan, spread.inf, spread.zeros
    if not spread.finite:
        return Profile(None, None, None, None, *counts)
    return Profile(spread.min, spread.max, spread.mean, spread.std, *counts)


def _with_checksum(profile: Profile | Fault, tensor: Tensor) -> Profile | Fault:
    if not (isinstance(tensor, RawTensor) and isinstance(profile, Profile)):
        return profile
    crc32 = attempt(tensor.crc32)
    return crc32 if isinstance(crc32, Fault) else replace(profile, crc32=f"{crc32:08x}")

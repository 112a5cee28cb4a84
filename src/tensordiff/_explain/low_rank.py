"""A difference of low rank. An adapter leaves one, but so do a few steps of training."""

from __future__ import annotations

from typing import Self

import numpy as np

from tensordiff._model.results import Finding
from tensordiff._scan.chunk import Chunk
from tensordiff._tensor.dtypes import Array

from .evidence import Evidence
from .suspect import LEAST_GAIN, Suspect, corner_of, narrow_corner_of

_SHORTEST_SIDE = 32
_SCREEN, _MOST_ROWS, _MOST_READ = 96, 192, 1 << 21
_GAP = 3.0  # between the last singular value that counts and the first of the noise
_NEGLIGIBLE = 1e-3  # of the last energy that counts
_FLATNESS = 16.0  # the largest energy of the noise over the median; a square of white noise has 6
_LEAST_BEYOND_THE_RANK = 0.02  # the share of each side's own energy


class _Projected(Evidence):
    """The difference's energy that lies within some row vectors."""

    in_order = whole_rows = True

    def __init__(self, basis: Array) -> None:
        self._basis, self.energy = basis, 0.0

    def feed(self, chunk: Chunk) -> None:
        e, a = (
            side.decoded().astype(np.float64).reshape(chunk.box.extents) for side in chunk.sides
        )
        self.energy += float((((a - e) @ self._basis.T) ** 2).sum())

    def merge(self, later: Self) -> None:
        self.energy += later.energy


def _gram(expected: Array, actual: Array) -> tuple[Array, Array]:
    """The difference of two corners at a scale near 1, and the products of its rows."""
    difference = np.subtract(actual, expected, dtype=np.float64)
    difference /= max(difference.max(), -difference.min()) or 1.0
    return difference, difference @ difference.T


def _rank_of(energies: Array, most: int) -> int:
    """Where the last gap in these falling energies lies; 0 if there is none."""
    gaps = np.flatnonzero(energies[:most] > _GAP**2 * energies[1 : most + 1])
    return int(gaps[-1]) + 1 if len(gaps) else 0


def _has_low_rank_by_nature(
    suspect: Suspect, difference: Array, energies: Array, rank: int
) -> bool:
    """Whether there is a plainer reason for it than an update of that rank."""
    # A few rows, columns or outliers have a low rank, whatever is in them.
    for axis in (0, 1):
        norms = np.linalg.norm(difference, axis=axis)
        if norms.sum() ** 2 / (norms**2).sum() < max(3 * rank, len(norms) / 4):
            return True
    # What an update leaves is flat, as noise is. Drift goes on falling.
    tail = energies[rank : min(difference.shape)]
    is_negligible = tail[0] < _NEGLIGIBLE * energies[rank - 1]
    if not is_negligible and tail[0] > _FLATNESS * np.median(tail):
        return True
    # Two matrices of low rank differ by one, as do two that are nearly constant.
    sides = (corner_of(side, difference.shape) for side in (suspect.expected, suspect.actual))
    return any(_is_nearly_of_rank(values, rank) for values in sides)


def _is_nearly_of_rank(values: Array, rank: int) -> bool:
    values = values / (np.abs(values).max() or 1.0)
    energies = np.linalg.eigvalsh(values @ values.T)[::-1]
    return bool(energies[rank:].sum() < _LEAST_BEYOND_THE_RANK * energies.sum())


def low_rank(suspect: Suspect) -> Finding | None:
    tally, shape = suspect.tally, suspect.expected.shape
    is_real = suspect.expected.element_type.kind == suspect.actual.element_type.kind == "float"
    if not (
        tally and tally.mismatched and is_real and len(shape) == 2 and min(shape) >= _SHORTEST_SIDE
    ):
        return None
    if (
        not (moments := tally.moments)
        or moments.pairs < tally.pairs
        or not 0 < moments.max_abs < 1e100
    ):
        return None
    side, (expected, actual) = min(*shape, _SCREEN), suspect.corners(_SCREEN)
    _, gram = _gram(expected[:side, :side], actual[:side, :side])
    # The trace squared over the sum of squares counts the singular values that matter.
    if not (trace := gram.trace()) or trace**2 / np.vdot(gram, gram) > 0.39 * side:
        return None
    rows = min(shape[0], _MOST_ROWS, max(_MOST_READ // shape[1], 1))
    sides = suspect.expected, suspect.actual
    difference, gram = _gram(*(narrow_corner_of(each, (rows, shape[1])) for each in sides))
    energies = np.linalg.eigvalsh(gram)[::-1]
    energies = energies.clip(energies[0] * 1e-14)
    rank = _rank_of(energies, most=min(rows, shape[1]) // 3)
    if not rank or _has_low_rank_by_nature(suspect, difference, energies, rank):
        return None
    vectors = np.linalg.eigh(gram)[1][:, ::-1]
    basis = vectors[:, :rank].T @ difference / np.sqrt(energies[:rank])[:, None]
    share = suspect.evidence(_Projected, basis).energy / (moments.error_rms**2 * moments.pairs)
    if LEAST_GAIN**2 * (1 - share) > 1:
        return None
    return Finding("low_rank", f"the difference has rank {rank}")

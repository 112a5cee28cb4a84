"""One factor for each row, column or block, as when the scales of a quantization are lost."""

from __future__ import annotations

import math
from typing import Self

import numpy as np

from tensordiff._model.results import Finding
from tensordiff._scan.chunk import Chunk
from tensordiff._tensor.boxes import Shape
from tensordiff._tensor.dtypes import Array

from .evidence import Evidence
from .suspect import LEAST_GAIN, USUAL_NOISE, Suspect
from .tilings import CORNER, cells, tilings_of

_LEAST_ERROR, _LEAST_COSINE = 0.05, 0.05
_FEWEST_THAT_COUNT = 6  # values in a block, weighed by size; 16 normal ones count as 10


def _products(e: Array, a: Array) -> Array:
    """e², e·a and a², with 0 where they are not finite."""
    products = np.empty((3, *e.shape))
    for at, factors in enumerate(((e, e), (e, a), (a, a))):
        np.multiply(*factors, out=products[at])
    if not math.isfinite(np.vdot(e, e) + np.vdot(a, a)):
        products[~np.isfinite(products)] = 0.0
    return products


def _block_sums(e: Array, a: Array, first: Shape, block: Shape) -> Array:
    """e², e·a and a², summed over each block that this part of the matrix touches."""
    sums = _products(e, a)
    for axis in (1, 0):
        edges = np.arange(-(first[axis] % block[axis]), e.shape[axis], block[axis]).clip(0)
        sums = np.add.reduceat(sums, edges, axis + 1) if block[axis] > 1 else sums
    return sums


def _shares_left(ee: Array, ea: Array, aa: Array) -> Array:
    """Of each block's energy, after its best factor. All of it where there is no such factor."""
    return np.asarray(np.maximum(np.fmin(1 - ea / ee * ea / aa, 1.0), 0.0))


def _unexplained(sums: Array) -> tuple[float, float]:
    """The relative error that the best factors leave: in all blocks alike, and in the worst."""
    shares = _shares_left(*sums[:, (sums[0] > 0) | (sums[2] > 0)])
    return (math.sqrt(shares.mean()), math.sqrt(shares.max())) if len(shares) else (1.0, 1.0)


class _BlockSums(Evidence):
    def __init__(self, block: Shape) -> None:
        self._block = block
        self.pieces: list[tuple[Shape, Array]] = []

    def feed(self, chunk: Chunk) -> None:
        e, a = (
            side.decoded().astype(np.float64).reshape(chunk.box.extents) for side in chunk.sides
        )
        corner = tuple(
            start // size for start, size in zip(chunk.box.first, self._block, strict=True)
        )
        self.pieces.append((corner, _block_sums(e, a, chunk.box.first, self._block)))

    def merge(self, later: Self) -> None:
        self.pieces += later.pieces


def block_scaled(suspect: Suspect) -> Finding | None:
    moments, shape = suspect.tally and suspect.tally.moments, suspect.expected.shape
    kinds = {suspect.expected.element_type.kind, suspect.actual.element_type.kind}
    if not (moments and len(shape) == 2 and "float" in kinds and kinds <= {"float", "int"}):
        return None
    if moments.rel_l2 < _LEAST_ERROR or moments.cosine < max(_LEAST_COSINE, 5 / moments.pairs**0.5):
        return None
    with np.errstate(all="ignore"):
        block = _likeliest_block(suspect)
        if block is None:
            return None
        # The cheaper test comes first. Of a small matrix, all has been read already.
        if max(shape) <= CORNER:
            sums = _block_sums(*suspect.corners(CORNER), (0, 0), block)
            if not _explain_it(suspect, sums) or _would_fit_by_luck(suspect, block):
                return None
        elif _would_fit_by_luck(suspect, block) or not _explain_it(suspect, _read(suspect, block)):
            return None
    if block == (1, shape[1]) or block == (shape[0], 1):
        return Finding(
            "block_scaled", f"each {'row' if block[0] == 1 else 'column'} has its own factor"
        )
    return Finding("block_scaled", f"each block of {block[0]} x {block[1]} has its own factor")


def _read(suspect: Suspect, block: Shape) -> Array:
    """The block sums of the whole matrix."""
    sums = np.zeros((3, *cells(suspect.expected.shape, block)))
    for (row, column), piece in suspect.evidence(_BlockSums, block).pieces:
        sums[:, row : row + piece.shape[1], column : column + piece.shape[2]] += piece
    return sums


def _explain_it(suspect: Suspect, sums: Array) -> bool:
    """Whether these blocks' factors leave little, leave it evenly, and beat one factor for all."""
    left, worst = _unexplained(sums)
    if left > _most_left(suspect) or worst > 4 * left + 0.02:
        return False
    by_one_factor, _ = _unexplained(sums.sum(axis=(1, 2)).reshape(3, 1, 1))
    return 1.3 * left <= by_one_factor


def _would_fit_by_luck(suspect: Suspect, block: Shape) -> bool:
    """A factor fits a block that one value dominates, and any of many blocks that are alike."""
    e, a = suspect.corners(CORNER)
    sizes = np.abs(e) / np.nanmax(np.abs(e))
    _, total, energy = _block_sums(np.ones_like(e), sizes, (0, 0), block)
    live = energy > 0
    if not live.any() or np.median(total[live] ** 2 / energy[live]) < _FEWEST_THAT_COUNT:
        return True
    sums = _block_sums(e, a, (0, 0), block)
    if not _mend_most_values(np.nan_to_num(sums[1] / sums[0], nan=1.0), block, e, a):
        return True
    left, _ = _unexplained(sums)
    by_neighbours = min(
        _unexplained(_block_sums(np.roll(e, 1, axis), a, (0, 0), block))[0]
        for axis in (0, 1)
        if e.shape[axis] > 1
    )
    return by_neighbours < LEAST_GAIN / 2 * left or by_neighbours < _LEAST_ERROR


def _mend_most_values(factors: Array, block: Shape, e: Array, a: Array) -> bool:
    """In the blocks whose factors are furthest from 1. An outlier's factor mends only itself."""
    rows, columns = (np.arange(extent) // size for extent, size in zip(e.shape, block, strict=True))
    each = factors[np.ix_(rows, columns)]
    chosen = (np.abs(each - 1) >= np.abs(factors - 1).max() / 2) & (e != 0) & np.isfinite(e + a)
    if not chosen.any():
        return False
    before, after = (np.median(np.abs(a - f * e)[chosen]) for f in (1.0, each))
    return bool(after <= before / 2)


def _most_left(suspect: Suspect) -> float:
    assert suspect.tally and suspect.tally.moments
    return min(suspect.noise or USUAL_NOISE, suspect.tally.moments.rel_l2 / 2)


def _likeliest_block(suspect: Suspect) -> Shape | None:
    """The largest that fits a corner of the matrix about as well as any."""
    if (tilings := tilings_of(suspect.expected.shape)) is None:
        return None
    ee, ea, aa = tilings.sums(_products(*suspect.corners(CORNER)))
    is_live = ee + aa > 0
    totals = np.bincount(tilings.owners, _shares_left(ee, ea, aa) * is_live)
    means = np.fmin(totals / np.bincount(tilings.owners, is_live), 1.0)
    left = np.sqrt(means * tilings.corrections).tolist()
    most = min(1.05 * min(left) + 1e-3, _most_left(suspect))
    fitting = [block for block, error in zip(tilings.blocks, left, strict=True) if error <= most]
    return max(fitting, key=math.prod, default=None)

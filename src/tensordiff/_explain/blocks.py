"""One factor for each row, column or block, as when the scales of a quantization are lost."""

from __future__ import annotations

from typing import Self

import numpy as np

from tensordiff._model.results import Finding
from tensordiff._scan.chunk import Chunk
from tensordiff._tensor.boxes import Shape
from tensordiff._tensor.dtypes import Array

from .evidence import Evidence
from .suspect import LEAST_GAIN, USUAL_NOISE, Suspect, corner_of

_LEAST_ERROR, _LEAST_COSINE = 0.05, 0.05
_FEWEST_IN_A_BLOCK, _MOST_BLOCKS = 16, 1 << 21
_FEWEST_THAT_COUNT = 6  # values in a block, weighed by size; 16 normal ones count as 10
_SAMPLE = 256
_SIZES = (128, 64, 32, 16)


def _block_sums(e: Array, a: Array, first: Shape, block: Shape) -> Array:
    """e², e·a and a², summed over each block that this part of the matrix touches."""
    sums = np.nan_to_num(np.stack([e * e, e * a, a * a]), nan=0.0, posinf=0.0, neginf=0.0)
    for axis in (1, 0):
        edges = np.arange(-(first[axis] % block[axis]), e.shape[axis], block[axis]).clip(0)
        sums = np.add.reduceat(sums, edges, axis + 1) if block[axis] > 1 else sums
    return sums


def _unexplained(sums: Array) -> tuple[float, float]:
    """The relative error that the best factors leave: in all blocks alike, and in the worst."""
    ee, ea, aa = sums[:, (sums[0] > 0) | (sums[2] > 0)]
    shares = np.nan_to_num(1 - ea / ee * ea / aa, nan=1.0).clip(0)
    return (float(np.sqrt(shares.mean())), float(np.sqrt(shares.max()))) if len(ee) else (1.0, 1.0)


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


def _cells(shape: Shape, block: Shape) -> tuple[int, int]:
    return -(-shape[0] // block[0]), -(-shape[1] // block[1])


def block_scaled(suspect: Suspect) -> Finding | None:
    moments, shape = suspect.tally and suspect.tally.moments, suspect.expected.shape
    kinds = {suspect.expected.element_type.kind, suspect.actual.element_type.kind}
    if not (moments and len(shape) == 2 and "float" in kinds and kinds <= {"float", "int"}):
        return None
    if moments.rel_l2 < _LEAST_ERROR or moments.cosine < max(_LEAST_COSINE, 5 / moments.pairs**0.5):
        return None
    with np.errstate(all="ignore"):
        block = _likeliest_block(suspect)
        if block is None or _would_fit_by_luck(suspect, block):
            return None
        sums = np.zeros((3, *_cells(shape, block)))
        for (row, column), piece in suspect.evidence(_BlockSums, block).pieces:
            sums[:, row : row + piece.shape[1], column : column + piece.shape[2]] += piece
        left, worst = _unexplained(sums)
        by_one_factor, _ = _unexplained(sums.sum(axis=(1, 2)).reshape(3, 1, 1))
    if left > _most_left(suspect) or worst > 4 * left + 0.02 or 1.3 * left > by_one_factor:
        return None
    if block == (1, shape[1]) or block == (shape[0], 1):
        return Finding(
            "block_scaled", f"each {'row' if block[0] == 1 else 'column'} has its own factor"
        )
    return Finding("block_scaled", f"each block of {block[0]} x {block[1]} has its own factor")


def _would_fit_by_luck(suspect: Suspect, block: Shape) -> bool:
    """A factor fits a block that one value dominates, and any of many blocks that are alike."""
    rows, columns = suspect.expected.shape
    extents = min(rows, _SAMPLE), min(columns, _SAMPLE)
    e, a = corner_of(suspect.expected, extents), corner_of(suspect.actual, extents)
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
        if extents[axis] > 1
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
    rows, columns = shape = suspect.expected.shape
    blocks = [(1, columns), (rows, 1), *((size, size) for size in _SIZES)]
    blocks += [block for size in _SIZES for block in ((1, size), (size, 1))]
    extents = min(rows, _SAMPLE), min(columns, _SAMPLE)
    e, a, left = corner_of(suspect.expected, extents), corner_of(suspect.actual, extents), {}
    for block in ((min(height, rows), min(width, columns)) for height, width in blocks):
        cells = _cells(shape, block)
        if block[0] * block[1] >= _FEWEST_IN_A_BLOCK and 1 < cells[0] * cells[1] <= _MOST_BLOCKS:
            # A factor fits one value of each block exactly, whatever it is.
            seen = min(block[0], e.shape[0]) * min(block[1], e.shape[1])
            left[block] = (
                _unexplained(_block_sums(e, a, (0, 0), block))[0] * (seen / (seen - 1)) ** 0.5
            )
    best = min(left.values(), default=1.0)
    fitting = [
        block for block in left if left[block] <= min(1.05 * best + 1e-3, _most_left(suspect))
    ]
    return max(fitting, key=lambda block: block[0] * block[1], default=None)

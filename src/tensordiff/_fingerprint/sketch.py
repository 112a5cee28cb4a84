"""The linear parts of a fingerprint. Each is a sum over the elements, weighted by their indices.

The weights are powers of fixed numbers, one for each axis. So moving a piece multiplies its sums
by a constant, and the pieces' sums add up to those of the whole. The constants are part of the
stored format.
"""

from __future__ import annotations

import hashlib
import itertools
import math
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from tensordiff._kernel.native import Values
from tensordiff._kernel.projections import multiply, padded_weights
from tensordiff._tensor import dtypes
from tensordiff._tensor.boxes import Box, Shape
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.fingerprinted import FREQUENCIES, SMOOTH

PRIME = 33_554_393  # under 2^25, so that 4,096 products with 16-bit words are exact in a float64
_WORDS = 4096
# Radians for each step along the last two axes. Uneven, so that no distance is a period of all.
_RADIANS = np.array([0.0, 0.4187, 0.9613, 1.5419, 2.0921, 2.7823, 3.8711, 4.4893, 5.2147])


# For errors that change slowly along an axis, such as one shard's offset; and for alternating ones.
_RATIO = 2.6
_SLOW = np.array([*(0.2 / _RATIO ** np.arange(SMOOTH - 1)), math.pi])
# For each element of a sketch, its frequency down the rows and across the columns.
_PAIRS = list(itertools.product(range(FREQUENCIES), repeat=2))
_PAIRS += [(0, FREQUENCIES + n) for n in range(SMOOTH)] + [
    (FREQUENCIES + n, 0) for n in range(SMOOTH)
]
_DOWN, _ACROSS = np.array(_PAIRS).T
_TRANSPOSED = [_PAIRS.index(pair[::-1]) for pair in _PAIRS]


_HIGHEST_OF_NOISE = 6.0  # times the usual size of a sum; the highest of 105 is about 2.2


class Sums(NamedTuple):
    sketch: Array
    checks: Array

    def plus(self, other: Sums) -> Sums:
        return Sums(self.sketch + other.sketch, (self.checks + other.checks) % PRIME)

    def transposed(self) -> Sums:
        return Sums(self.sketch[_TRANSPOSED], self.checks[::-1])

    def moved(self, corner: Shape) -> Sums:
        """Of the same elements, with the first of them at that index."""
        sketch, checks = self
        for axis, index in enumerate(reversed(corner)):
            if index:
                phases = np.exp(1j * _radians(axis) * index)
                sketch = sketch * phases[_DOWN if axis else _ACROSS]
                checks = checks * [pow(base, index, PRIME) for base in _bases(axis)] % PRIME
        return Sums(sketch, checks)


NOTHING = Sums(np.zeros(len(_PAIRS), complex), np.zeros(2, np.int64))


def _constant(name: str) -> int:
    return 2 + int.from_bytes(hashlib.sha256(name.encode()).digest()[:8]) % (PRIME - 3)


@cache
def _radians(axis: int) -> Array:
    """Axes count from the last. The last two share theirs, so a transpose transposes the sketch."""
    own = [0.0] + [math.tau * _constant(f"{axis} {k}") / PRIME for k in range(1, FREQUENCIES)]
    return np.concatenate([_RADIANS, _SLOW] if axis < 2 else [own, _SLOW * math.sqrt(axis)])


@cache
def _bases(axis: int) -> tuple[int, int]:
    """Of the two checks. The last two axes have them in turn, so a transpose swaps the checks."""
    first, second = (_constant(f"base {axis if axis > 1 else 0} {n}") for n in (0, 1))
    return (second, first) if axis == 1 else (first, second)


@lru_cache(maxsize=64)
def _weights(axis: int, count: int, stride: int = 1) -> tuple[Array, Array]:
    """For that many indices, `stride` apart: the phases, and the powers of the bases."""
    powers = np.ones((1, 2), np.int64)
    while len(powers) < count:
        jump = [pow(base, len(powers) * stride, PRIME) for base in _bases(axis)]
        powers = np.concatenate([powers, powers * jump % PRIME])
    return np.exp(1j * np.outer(np.arange(count) * stride, _radians(axis))), powers[:count]


@lru_cache(maxsize=16)
def _column_weights(width: int, lanes: int) -> tuple[Array, Array, Array]:
    """As real matrices. An element's 16-bit words each have a factor of their own."""
    phases, powers = _weights(0, width)
    factors = np.array([1] + [_constant(f"word {n}") for n in range(1, lanes)])
    by_word = (powers[:, None, :] * factors[:, None] % PRIME).reshape(-1, 2)
    fast, slow = (
        np.ascontiguousarray(part).view(np.float64) for part in np.split(phases, [FREQUENCIES], 1)
    )
    return padded_weights(fast), slow, padded_weights(by_word)


def sums_of(stored: Array, reals: Values, box: Box) -> Sums:
    """Of a box of a tensor: its elements as they are stored, and as finite real numbers."""
    lead, width = box.extents[:-1], box.extents[-1]
    word = dtypes.named("uint16" if stored.itemsize % 2 == 0 else "uint8")
    words = Values(word, stored.view(word.storage))
    tile = min(width, max(_WORDS * len(stored) // len(words.stored), 1))

    def of_columns(start: int, stop: int, length: int) -> Sums:
        def cut(values: Values) -> Values:
            by_element = values.stored.reshape(math.prod(lead), width, -1)
            return values._replace(stored=by_element[:, start:stop].reshape(-1))

        return _down(_across(cut(words), cut(reals), math.prod(lead), length), lead)

    whole = width - width % tile
    total = of_columns(0, whole, tile)
    if whole < width:
        total = total.plus(of_columns(whole, width, width - whole).moved((whole,)))
    return total.moved(box.first)


class _ByRow(NamedTuple):
    sketches: Array
    checks: Array
    smooth: Array  # of all rows together


def _across(words: Values, reals: Values, rows: int, tile: int) -> _ByRow:
    """A long row is taken in tiles, whose weights differ only by a factor."""
    tiles = len(reals.stored) // rows // tile
    fast, slow, powers = _column_weights(tile, len(words.stored) // len(reals.stored))
    by_column = np.zeros(tiles * tile)
    product = multiply(reals, fast, by_column if tiles == 1 else None)
    if tiles > 1:
        by_column = reals.decoded().reshape(rows, -1).sum(axis=0, dtype=np.float64)
    sketches = product.view(complex)[:, :FREQUENCIES].reshape(rows, tiles, FREQUENCIES)
    smooth = (by_column.reshape(tiles, tile) @ slow).view(complex)
    checks = multiply(words, powers)[:, :2].astype(np.int64).reshape(rows, tiles, 2) % PRIME
    if tiles == 1:
        return _ByRow(sketches[:, 0], checks[:, 0], smooth[0])
    phases, powers = _weights(0, tiles, tile)
    return _ByRow(
        (sketches * phases[:, :FREQUENCIES]).sum(axis=1),
        (checks * powers % PRIME).sum(axis=1) % PRIME,
        (smooth * phases[:, FREQUENCIES:]).sum(axis=0),
    )


@lru_cache(maxsize=16)
def _row_weights(lead: Shape) -> tuple[Array, Array]:
    phases, powers = np.ones((1, FREQUENCIES + SMOOTH), complex), np.ones((1, 2), np.int64)
    for axis, extent in enumerate(reversed(lead), 1):
        if extent > 1:
            its_phases, its_powers = _weights(axis, extent)
            phases = (its_phases[:, None] * phases).reshape(-1, phases.shape[1])
            powers = (its_powers[:, None] * powers % PRIME).reshape(-1, 2)
    return phases, powers


def _down(by_row: _ByRow, lead: Shape) -> Sums:
    phases, powers = _row_weights(lead)
    both = phases.T @ by_row.sketches
    sketch = np.concatenate([both[:FREQUENCIES].ravel(), by_row.smooth, both[FREQUENCIES:, 0]])
    return Sums(sketch, (powers * by_row.checks % PRIME).sum(axis=0) % PRIME)


def norm_of(sketch: Array, shape: Shape) -> float:
    """An estimate of the L2 norm. What is constant along an axis shows at frequency zero only."""
    columns = shape[-1] if shape else 1
    rows = max(math.prod(shape) // max(columns, 1), 1)
    peak = float(np.abs(sketch).max())
    if not 0 < peak < math.inf:
        return peak
    pairs, across, down = np.split(
        np.abs(sketch / peak) ** 2, [FREQUENCIES**2, FREQUENCIES**2 + SMOOTH]
    )
    power = pairs.reshape(FREQUENCIES, FREQUENCIES)
    parts = [power[1:, 1:].mean(), power[0, 0] / rows / columns]
    for fast, slow, length, repeats in (
        (power[0, 1:], across, columns, rows),
        (power[1:, 0], down, rows, columns),
    ):
        # Parseval's sum, in which each slow frequency stands for the band around it.
        smooth = slow[:-1] @ _SLOW[:-1] * math.log(_RATIO) / math.pi
        parts += [fast.mean() / repeats, smooth / repeats, slow[-1] / length / repeats]
    return peak * math.sqrt(max(parts))


def is_flat(sketch: Array) -> bool:
    """Whether no frequency stands out, as in noise. Only then do a few of them tell the norm."""
    sizes = np.abs(sketch / (np.abs(sketch).max() or 1))
    usual = math.sqrt(np.square(sizes[: FREQUENCIES**2].reshape(FREQUENCIES, -1)[1:, 1:]).mean())
    return bool(sizes.max() <= _HIGHEST_OF_NOISE * usual)

"""A sketch by random signs. It sees a diagonal or a block as well as it sees noise.

The elements, in C order, are laid in rows of a prime length. Each sum weights an element by a sign
for its row and one for its column. The signs are part of the stored format.
"""

from __future__ import annotations

import hashlib
import math
from functools import cache, lru_cache

import numpy as np

from tensordiff._kernel.native import Values
from tensordiff._kernel.projections import multiply, padded_weights
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.fingerprinted import SIGNS

_ROW = 1021  # elements; a prime, so that a tensor's own columns do not line up with these


@lru_cache(maxsize=32)
def _signs(name: str, count: int) -> Array:
    octets = hashlib.shake_128(name.encode()).digest(count * SIGNS)
    return (np.frombuffer(octets, np.uint8) & 1).reshape(count, SIGNS) * 2.0 - 1


@cache
def _across() -> Array:
    return padded_weights(_signs("columns", _ROW))


def signed_sums(reals: Values, block: int, start: int, block_size: int) -> Array:
    """Of a run of finite values that begins at `start` within one of the tensor's blocks."""
    row, column = divmod(start, _ROW)
    across, count = _across(), len(reals.stored)
    first = min(_ROW - column, count)
    last = first + (count - first) // _ROW * _ROW
    parts = (0, first, across[column : column + first]), (first, last, across)
    by_row = [
        multiply(reals._replace(stored=reals.stored[begin:end]), signs)
        for begin, end, signs in (*parts, (last, count, across[: count - last]))
        if begin < end
    ]
    rows = np.vstack(by_row)[:, :SIGNS]
    down = _signs(f"rows {block}", -(-block_size // _ROW))[row : row + len(rows)]
    return np.ravel(down.T @ rows)


def norm_by_signs(sums: Array) -> float:
    """Each sum's square is, on average, the square of the L2 norm."""
    return math.hypot(*sums.tolist()) / SIGNS

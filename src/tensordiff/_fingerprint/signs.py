"""A sketch by random signs. It sees a diagonal or a block as well as it sees noise.

The elements, in C order, are laid in rows of a prime length. Each sum weights an element by a sign
for its row and one for its column. The signs are part of the stored format.
"""

from __future__ import annotations

import hashlib
import math
from functools import lru_cache

import numpy as np

from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.fingerprinted import SIGNS

_ROW = 1021  # elements; a prime, so that a tensor's own columns do not line up with these


@lru_cache(maxsize=32)
def _signs(name: str, count: int) -> Array:
    octets = hashlib.shake_128(name.encode()).digest(count * SIGNS)
    return (np.frombuffer(octets, np.uint8) & 1).reshape(count, SIGNS) * 2.0 - 1


def signed_sums(reals: Array, block: int, start: int, block_size: int) -> Array:
    """Of a run of finite values that begins at `start` within one of the tensor's blocks."""
    row, column = divmod(start, _ROW)
    across = _signs("columns", _ROW)
    first = min(_ROW - column, len(reals))
    last = first + (len(reals) - first) // _ROW * _ROW
    by_row = [reals[:first] @ across[column : column + first]]
    by_row.append(reals[first:last].reshape(-1, _ROW) @ across)
    if last < len(reals):
        by_row.append(reals[last:] @ across[: len(reals) - last])
    rows = np.vstack(by_row)
    down = _signs(f"rows {block}", -(-block_size // _ROW))[row : row + len(rows)]
    return np.ravel(down.T @ rows)


def norm_by_signs(sums: Array) -> float:
    """Each sum's square is, on average, the square of the L2 norm."""
    return math.hypot(*sums.tolist()) / SIGNS

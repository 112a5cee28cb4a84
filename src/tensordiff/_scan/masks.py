"""Which rows of a tensor a padding mask keeps."""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np

from tensordiff._tensor.boxes import Box, Shape
from tensordiff._tensor.dtypes import Array

_OF_A_PARAMETER = re.compile(r"(weight|bias|kernel)(\.grad)?$")


class RowMask(NamedTuple):
    """A mask that broadcasts to all axes of a tensor but the last."""

    aligned: Array
    rows: Shape

    def kept(self, box: Box) -> Array:
        """One bool for each row of the box."""
        return np.broadcast_to(self.aligned, self.rows)[box.slices[:-1]].reshape(-1)


def is_of_a_parameter(key: str) -> bool:
    """Such a tensor has no token axis, whatever its shape."""
    return _OF_A_PARAMETER.search(key) is not None


def row_mask(mask: Array | None, key: str, shape: Shape) -> RowMask | None:
    """None when the mask does not fit the tensor, or its token axis is in doubt.

    A mask of [batch, tokens] fits [batch, tokens, ..., width], [batch, heads, tokens, width]
    and [batch * tokens, width].
    """
    if mask is None or is_of_a_parameter(key):
        return None
    rows = shape[:-1]
    if mask.ndim == 2 and rows == (*mask.shape, mask.shape[1]):  # as many heads as tokens
        return None
    if rows[: mask.ndim] == mask.shape:
        return RowMask(mask.reshape(mask.shape + (1,) * (len(rows) - mask.ndim)), rows)
    if mask.ndim == 2 and len(rows) == 3 and (rows[0], rows[2]) == mask.shape:
        return RowMask(mask[:, None, :], rows)
    if rows in ((mask.size,), (1, mask.size)):
        return RowMask(mask.reshape(rows), rows)
    return None

"""Which rows of a tensor a padding mask keeps."""

from __future__ import annotations

import numpy as np

from .._core.dtypes import Array
from .._core.tensor import Shape


def kept_rows(mask: Array | None, shape: Shape) -> Array | None:
    """One bool for each row (last axis) of `shape`; None when the mask does not fit it.

    A mask of [batch, tokens] fits [batch, tokens, ..., width], [batch, heads, tokens, width]
    and [batch * tokens, width].
    """
    if mask is None:
        return None
    rows = shape[:-1]
    if rows[: mask.ndim] == mask.shape:
        aligned = mask.reshape(mask.shape + (1,) * (len(rows) - mask.ndim))
    elif mask.ndim == 2 and len(rows) == 3 and (rows[0], rows[2]) == mask.shape:
        aligned = mask[:, None, :]
    elif rows in ((mask.size,), (1, mask.size)):
        aligned = mask.reshape(rows)
    else:
        return None
    return np.broadcast_to(aligned, rows).reshape(-1)

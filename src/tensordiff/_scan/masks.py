"""Which rows of a tensor a padding mask keeps."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tensordiff._tensor.boxes import Box, Shape
from tensordiff._tensor.dtypes import Array


class RowMask(NamedTuple):
    """A mask that broadcasts to all axes of a tensor but the last."""

    aligned: Array
    rows: Shape

    def kept(self, box: Box) -> Array:
        """One bool for each row of the box."""
        return np.broadcast_to(self.aligned, self.rows)[box.slices[:-1]].reshape(-1)

"""Which rows of a tensor a padding mask keeps."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

import numpy as np

from tensordiff._tensor.boxes import Box, Shape
from tensordiff._tensor.dtypes import Array

from .chunk import Accumulator, Chunk


@dataclass(frozen=True, eq=False)
class RowMask:
    """A mask that broadcasts to `rows`: all axes of a tensor but the last.

    For a tensor with one number for each token, it broadcasts to all axes.
    """

    aligned: Array
    rows: Shape

    def kept(self, box: Box) -> Array:
        """One bool for each row of the box."""
        return np.broadcast_to(self.aligned, self.rows)[box.slices[: len(self.rows)]].reshape(-1)


class KeptMismatches(Accumulator):
    """Counts the integers that differ outside the padding."""

    def __init__(self, mask: RowMask) -> None:
        self._mask, self.count = mask, 0

    def feed(self, chunk: Chunk) -> None:
        if chunk.tally.mismatched:
            kept, (expected, actual) = self._mask.kept(chunk.box), chunk.sides
            differ = expected.decoded() != actual.decoded()
            self.count += int(differ.reshape(len(kept), -1)[kept].sum())

    def merge(self, later: Self) -> None:
        self.count += later.count

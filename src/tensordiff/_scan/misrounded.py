"""How many elements of actual are not the nearest number to those of expected."""

from __future__ import annotations

from typing import Self

import numpy as np

from tensordiff._tensor.dtypes import encoded

from .chunk import Accumulator, Chunk

_MOST = 1 << 15  # of each chunk; a share needs no more


class Misrounded(Accumulator):
    def __init__(self) -> None:
        self.count = self.wrong = 0

    def feed(self, chunk: Chunk) -> None:
        ours, theirs = chunk.sides
        step = len(ours.stored) // _MOST | 1
        expected, element = ours.element_type.decode(ours.stored[::step]), theirs.element_type
        with np.errstate(all="ignore"):
            size = np.abs(expected)
            # Small results of cancellation are inexact in float32 too.
            large = size > 0.1 * size.sum(where=np.isfinite(size)) / len(size)
        self.count += int(large.sum())
        self.wrong += int((encoded(expected, element) != theirs.stored[::step])[large].sum())

    def merge(self, later: Self) -> None:
        self.count += later.count
        self.wrong += later.wrong

"""Which token each row of a tensor belongs to."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensordiff._model.pair import Pair
from tensordiff._tensor.boxes import Shape
from tensordiff._tensor.dtypes import Array

_IDS = re.compile(r"(^|[./_])(input|ids|tokens|mask)$")


class TokenRows(NamedTuple):
    total: int  # of tokens in the whole batch
    numbers: Array  # for each row, its token among them
    positions: Array  # for each row, its token's place in its sequence
    is_certain: bool  # and not, perhaps, a batch of vectors or the lines of an image


class Tokens(NamedTuple):
    grids: frozenset[Shape] = frozenset()  # the [batch, tokens] of the recorded ids
    positions: Array | None = None  # where --align has made one row of each token

    @classmethod
    def of(cls, pairs: Sequence[Pair], positions: Array | None) -> Tokens:
        tensors = (pair.tensors[0] for pair in pairs if pair.tensors and _IDS.search(pair.key))
        shapes = (tensor.shape for tensor in tensors if not tensor.element_type.inexact)
        return cls(
            frozenset((1, *shape)[-2:] for shape in shapes if len(shape) in (1, 2)), positions
        )

    def of_rows(self, shape: Shape, rows: Array) -> TokenRows | None:
        """For these rows of the last axis. None where the token axis is in doubt."""
        lead = shape[:-1]
        if self.positions is not None and lead == self.positions.shape:
            return TokenRows(lead[0], rows, self.positions[rows], is_certain=True)
        if len(lead) == 1:
            lengths = [length for batch, length in self.grids if batch * length == lead[0]]
            return TokenRows(lead[0], rows, rows % min(lengths or lead), len(lengths) == 1)
        if len(lead) not in (2, 3):
            return None
        fitting = [axis for axis in range(1, len(lead)) if (lead[0], lead[axis]) in self.grids]
        if len(fitting) > 1:
            return None
        batch_axis, axis = 0, fitting[0] if fitting else len(lead) - 1
        if not fitting and lead[::-1] in self.grids:
            batch_axis, axis = 1, 0
        index = np.unravel_index(rows, lead)
        return TokenRows(
            total=math.prod((lead[batch_axis], lead[axis])),
            numbers=index[batch_axis] * lead[axis] + index[axis],
            positions=index[axis],
            is_certain=bool(fitting) or len(lead) == 2,
        )

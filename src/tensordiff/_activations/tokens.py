"""Which axes of a value count its tokens, and which token each of its rows belongs to."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensordiff._base.records import NamedTuple
from tensordiff._conventions.modules import PARAMETER_OR_ITS_GRADIENT
from tensordiff._conventions.tokens import CACHE, ONE_FOR_EACH_TOKEN
from tensordiff._model.pair import Pair
from tensordiff._tensor.boxes import Shape
from tensordiff._tensor.dtypes import Array


class TokenAxes(NamedTuple):
    batch: int | None  # None where one axis runs through the tokens of all sequences
    tokens: int


def token_axes(shape: Shape, batch: int, length: int) -> list[TokenAxes]:
    """Where a value has `batch` sequences of `length` tokens.

    The list is empty if the value has no such axes. It has two if they are in doubt, as with as
    many heads as tokens.
    """
    count, middle = batch * length, shape[1:-1]
    if length > 1 and middle.count(length) > 1:
        return [TokenAxes(0, axis) for axis, extent in enumerate(middle, 1) if extent == length]
    if len(shape) == 4 and shape[0] == batch and shape[2] == length != shape[1]:
        return [TokenAxes(0, 2)]  # heads first
    if shape[:2] == (batch, length):
        return [TokenAxes(0, 1)]
    if shape[:2] == (1, count):
        return [TokenAxes(None, 1)]
    if shape[:1] == (count,) and len(shape) <= 3:
        return [TokenAxes(None, 0)]
    if len(shape) == 3 and shape[:2] == (length, batch):
        return [TokenAxes(1, 0)]
    if len(shape) == 3 and (shape[0], shape[2]) == (batch, length) and shape[1] > 1:
        return [TokenAxes(0, 2)]  # channels first
    return []


def is_of_a_parameter(key: str) -> bool:
    """Such a tensor has no token axis, whatever its shape."""
    return PARAMETER_OR_ITS_GRADIENT.search(key) is not None


def is_a_cache(key: str, shape: Shape) -> bool:
    """Of keys or values, as [batch, heads, tokens so far, size]."""
    return len(shape) == 4 and CACHE.search(key) is not None


class TokenRows(NamedTuple):
    total: int  # of tokens in the whole batch
    numbers: Array  # for each row, its token among them
    positions: Array  # for each row, its token's place in its sequence
    is_certain: bool  # and not, perhaps, a batch of vectors or the lines of an image


class Tokens(NamedTuple):
    """What a run tells of its tokens."""

    grids: frozenset[Shape] = frozenset()  # the [batch, length] of the recorded ids and masks
    positions: Array | None = None  # where --align has made one row of each token

    @classmethod
    def of(cls, pairs: Sequence[Pair], positions: Array | None) -> Tokens:
        named = (pair.tensors for pair in pairs if ONE_FOR_EACH_TOKEN.search(pair.key))
        shapes = (both[0].shape for both in named if both and not both[0].element_type.inexact)
        grids = frozenset((1, *shape)[-2:] for shape in shapes if len(shape) in (1, 2))
        return cls(grids, positions)

    def of_rows(self, shape: Shape, rows: Array) -> TokenRows | None:
        """For these rows of the last axis. None where the token axis is in doubt."""
        lead = shape[:-1]
        if self.positions is not None and lead == self.positions.shape:
            return TokenRows(lead[0], rows, self.positions[rows], is_certain=True)
        if len(lead) not in (1, 2, 3):
            return None
        fits = {
            (length, axes)
            for batch, length in self.grids
            for axes in token_axes(shape, batch, length)
            if axes.tokens < len(lead)
        }
        if len({axes.tokens for _, axes in fits}) > 1:
            return None
        # Without ids that fit, the tokens are taken to lie on the last axis but one.
        guess = lead[-1], TokenAxes(0 if len(lead) > 1 else None, len(lead) - 1)
        length, axes = min(fits, key=lambda fit: fit[0], default=guess)
        is_certain = len(fits) == 1 or len(lead) == 2
        index = np.unravel_index(rows, lead)
        along = index[axes.tokens]
        if axes.batch is None:
            return TokenRows(lead[axes.tokens], along, along % length, is_certain)
        numbers = index[axes.batch] * length + along
        return TokenRows(lead[axes.batch] * length, numbers, along, is_certain)

"""Finds a column that is wrong in every row, which the long rows' own errors would not show."""

from __future__ import annotations

import math
from typing import NamedTuple, Self

import numpy as np

from tensordiff._kernel.rows import ANY_FILL
from tensordiff._tensor.boxes import Shape
from tensordiff._tensor.dtypes import Array

from .chunk import Accumulator, Chunk
from .masks import RowMask

_SAMPLED = 16  # rows; what is wrong in all of them is wrong in these
_FEWEST_ROWS = 4
_MOST_WAITING = 1 << 16  # elements; NumPy takes about as long for them as for one row
_WIDTHS = range(16, (1 << 18) + 1)
_NOT_UNDERFLOW = 2.0**-7  # of its row's size; an element that large has no reason to be 0


class Column(NamedTuple):
    number: int = 0
    error: float = 0.0  # that three quarters of the rows reach


def has_columns(shape: Shape) -> bool:
    return len(shape) >= 2 and shape[-1] in _WIDTHS and math.prod(shape[:-1]) >= _FEWEST_ROWS


class Columns(Accumulator):
    """Keeps each element's error in a few rows, relative to itself or, if larger, to its row."""

    in_order = whole_rows = True

    def __init__(self, shape: Shape, mask: RowMask | None) -> None:
        self._width, self._mask, self._rows = shape[-1], mask, math.prod(shape[:-1])
        self._errors: list[Array] = []
        self._waiting: list[list[Array]] = []  # both sides' rows, whose errors are still to come

    def feed(self, chunk: Chunk) -> None:
        count = chunk.box.size // self._width
        rows = np.flatnonzero(self._mask.kept(chunk.box)) if self._mask else np.arange(count)
        # This chunk's share of the sample.
        first = chunk.start // self._width
        wanted = (first + count) * _SAMPLED // self._rows - first * _SAMPLED // self._rows
        wanted = min(wanted, len(rows))
        if chunk.tally.equal:
            self._errors.append(np.zeros((wanted, 1), np.float32))
        elif wanted:
            rows = rows[(2 * np.arange(wanted) + 1) * len(rows) // (2 * wanted)]
            self._waiting.append(
                [
                    side.element_type.decode(side.stored.reshape(count, -1)[rows].ravel())
                    for side in chunk.sides
                ]
            )
        is_last = first + count == self._rows
        if is_last or sum(len(expected) for expected, _ in self._waiting) >= _MOST_WAITING:
            self._take_waiting_rows()

    def _take_waiting_rows(self) -> None:
        if self._waiting:
            sides = zip(*self._waiting, strict=True)
            expected, actual = (np.concatenate(rows).reshape(-1, self._width) for rows in sides)
            self._errors.append(_errors(expected, actual))
            self._waiting = []

    def merge(self, later: Self) -> None:
        self._errors += later._errors
        self._waiting += later._waiting

    def worst(self) -> Column:
        self._take_waiting_rows()
        rows = [np.broadcast_to(each, (len(each), self._width)) for each in self._errors]
        if sum(map(len, rows)) < _FEWEST_ROWS:
            return Column()
        errors = np.concatenate(rows)
        # Sorting every column would take longer than the scan.
        likeliest = np.argpartition(np.sqrt(errors).sum(axis=0), -8)[-8:]
        quartiles = np.sort(errors[:, likeliest], axis=0)[len(errors) // 4]
        return Column(int(likeliest[quartiles.argmax()]), float(quartiles.max()))


def _errors(expected: Array, actual: Array) -> Array:
    with np.errstate(all="ignore"):
        sizes, errors = np.abs(expected).astype(np.float64), np.abs(actual - expected)
        is_ordinary = np.isfinite(errors) & (expected.real > ANY_FILL)
        sizes = np.where(is_ordinary, sizes, 0)
        of_row = np.sqrt(np.square(sizes).mean(axis=1, keepdims=True))
        relative = np.where(is_ordinary & (of_row > 0), errors / np.maximum(sizes, of_row), 0)
        relative[(actual == 0) & (sizes > _NOT_UNDERFLOW * of_row)] = 1
    found: Array = np.minimum(relative, 2).astype(np.float32)
    return found

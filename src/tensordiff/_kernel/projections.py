"""A matrix reduced to one number for each row and each column."""

from __future__ import annotations

import numpy as np

from tensordiff._tensor.dtypes import Array

from . import native
from .native import Values
from .reference import mismatches
from .tally import Bounds

_SHORT_ROW = 32  # below this, NumPy multiplies faster
_STRIP = 8  # rows that c/product.h takes at once


def project(values: Values, row_weights: Array, column_weights: Array) -> tuple[Array, Array]:
    """Weighted sums across each row and down each column. Huge values and NaN count as 0."""
    if args := native.one(values):
        sums = np.zeros(len(row_weights)), np.zeros(len(column_weights))
        native.C.project(*args, (len(column_weights), row_weights, column_weights, *sums))
        return sums
    with np.errstate(all="ignore"):
        matrix = values.decoded().real.astype(np.float64).reshape(len(row_weights), -1)
        matrix[~(np.abs(matrix) < 1e100)] = 0
    # Not BLAS, whose last digits depend on its number of threads.
    return np.einsum("ij,j", matrix, column_weights), np.einsum("ij,i", matrix, row_weights)


def padded_weights(weights: Array) -> Array:
    """As `multiply` takes them: with columns of zeros, up to a multiple of four."""
    return np.pad(weights.astype(np.float64), ((0, 0), (0, -weights.shape[1] % 4)))


def multiply(values: Values, weights: Array, by_column: Array | None = None) -> Array:
    """Finite values, in rows as long as the weights' columns, times those `padded_weights`.

    The sum of each column of the values is added to `by_column`.
    """
    width, outputs = weights.shape
    rows = len(values.stored) // width
    if width >= _SHORT_ROW and rows >= _STRIP // 2 and (args := native.one(values)):
        product = np.zeros((rows + -rows % _STRIP, outputs))
        native.C.multiply(*args, width, outputs, weights, product, by_column)
        return product[:rows]
    matrix = values.decoded().astype(np.float64).reshape(rows, width)
    if by_column is not None:
        by_column += matrix.sum(axis=0)
    return matrix @ weights


def failing_lines(
    expected: Values, actual: Values, bounds: Bounds, width: int
) -> tuple[Array, Array]:
    """Which rows, and which columns, hold an element that fails."""
    height = len(expected.stored) // width
    has_long_integers = any(
        side.element_type.kind == "int" and side.element_type.bits == 64
        for side in (expected, actual)
    )
    if not has_long_integers and (args := native.pair(expected, actual, bounds)):
        by_row, by_column = np.zeros(height), np.zeros(width)
        arrays = np.ones(height), np.ones(width), by_row, by_column
        native.C.project_failures(*args, (width, *arrays))
        return by_row > 0, by_column > 0
    failing = mismatches(expected.decoded(), actual.decoded(), bounds).reshape(height, width)
    return np.asarray(failing.any(axis=1)), np.asarray(failing.any(axis=0))

"""Whether the first error of a float32 run looks like the rounding of a coarser arithmetic.

A float16 cache, TF32 or quantized weights do not show in a dump's dtypes. Their error has no
pattern, and begins in the first layer.
"""

from __future__ import annotations

import numpy as np

from tensordiff._model.results import Drift
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import Tensor

from .relations import sampled_rows

# For each kind, the largest median error of a first operation.
_FIRST_ERRORS = {"float16": 0.001, "bfloat16": 0.012, "int8": 0.03, "int4": 0.15}
_LEAST_ERROR = 3e-5  # what float16's rounding of one operand leaves at the least
# Shares of the error's energy that the rows' gains may explain, and a bias or a function.
_MOST_BY_GAINS, _MOST_OTHERWISE = 0.3, 0.6
_MOST_UNEVEN = 8.0  # the worst row over the best
_FEWEST_VALUES = 64


def precisions_that_fit(
    expected: Tensor, actual: Tensor, drift: Drift, may_mix_rows: bool
) -> list[str]:
    """The finest first. Empty if the error has a pattern, as that of a fault has.

    What mixes rows, as an attention does, gives them all much the same noise.
    """
    if drift.error < _LEAST_ERROR or drift.worst_row > _MOST_UNEVEN * drift.error:
        return []
    rows = sampled_rows(expected)
    with np.errstate(all="ignore"):
        errors = sampled_rows(actual) - rows
        if rows.size < _FEWEST_VALUES or not _has_no_pattern(rows, errors, may_mix_rows):
            return []
    return [name for name, most in _FIRST_ERRORS.items() if drift.error <= most]


def _has_no_pattern(rows: Array, errors: Array, may_mix_rows: bool) -> bool:
    energy, by_row = np.square(errors).sum(), np.square(errors).sum(1) / np.square(rows).sum(1)
    # A wrong eps scales each row.
    by_gains = (np.square((rows * errors).sum(1)) / np.square(rows).sum(1)).sum()
    by_bias = 0.0
    if len(rows) > 1 and not may_mix_rows:
        by_bias = (np.square(errors.sum(0)).sum() - energy) / (len(rows) - 1)
    if by_gains >= _MOST_BY_GAINS * energy or by_bias >= _MOST_OTHERWISE * energy:
        return False
    is_even = by_row.max() <= _MOST_UNEVEN**2 * by_row.min()
    return bool(is_even) and not _is_a_function_of_the_value(rows, errors)


def _is_a_function_of_the_value(rows: Array, errors: Array) -> bool:
    """As that of a wrong activation is. Below 0, two inputs of a GELU give the same value."""
    in_order = errors[rows > 0][rows[rows > 0].argsort()]
    return bool((in_order[1:] * in_order[:-1]).sum() > _MOST_OTHERWISE * np.square(in_order).sum())

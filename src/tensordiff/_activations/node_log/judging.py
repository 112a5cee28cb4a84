"""Holds each node against the noise of those before it. docs/engines.md states the rule.

It follows the rule of a trace, more loosely: a few corners only estimate a value's error.
"""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from tensordiff._activations.limits import NEVER_NOISE, UNRELATED, excess
from tensordiff._base import keys
from tensordiff._base.precisions import PRECISIONS, Precision
from tensordiff._model.results import Drift
from tensordiff._tensor.tensor import Tensor

from .errors import Errors
from .matching import Node

_LEAST_MEDIAN = 8.0  # units of rounding
_JUMP, _QUANTIZED_JUMP = 5.0, 3.0  # factors over the largest median so far
_SUM = 3.0  # factor over the median's limit
_MOST_IN_A_QUANTIZED_RUN = 0.75
_WORST_ROW = 8.0  # factor over the median's limit
_ONE_ROW = 2.0  # factor on the limits of a node of which six numbers are printed
_SURE_GAIN = 6.0  # standard errors
_LEAST_GAIN, _LEAST_QUANTIZED_GAIN = 2.0, 0.05  # units of rounding; relative
_MORE_EXACT = 10.0  # factor by which what follows must agree better, to excuse a value
# The error of the first products, up to which the weights are taken to be of each type.
_GUESSES = {"float16": 0.002, "bfloat16": 0.004, "int8": 0.012, "int4": 0.2}
_FIRST_PRODUCTS = 3  # those of q, k and v


class Measured(NamedTuple):
    node: Node
    errors: Errors
    reference: Tensor | None = None  # in the node's layout; None where it is another log


class Ruled(NamedTuple):
    drift: Drift
    sum_is_off: bool
    is_another_quantity: bool = False

    @property
    def passes(self) -> bool:
        return excess(self.drift) <= 1 and not self.sum_is_off

    @property
    def fails(self) -> bool:
        return not (self.passes or self.is_another_quantity)


def rule_on(measured: Sequence[Measured], precision: Precision) -> list[Ruled]:
    ruled, largest, scatter_before = [], 0.0, 0.0
    for node, own, _ in measured:
        # An attention copies one token's error into every row, where it looks like a sure gain.
        errors = own if node.has_weights else own._replace(scatter=max(own.scatter, scatter_before))
        scatter_before = own.scatter
        ruled.append(_ruled(errors, precision, largest, len(node.tensor.shape) == 1))
        if ruled[-1].passes:
            largest = max(largest, errors.median)
    good_kinds = {_kind(m.node) for m, each in zip(measured, ruled, strict=True) if each.passes}
    in_the_log = sorted(range(len(measured)), key=lambda at: measured[at].node.place)
    following: int | None = None  # the next value that was computed without a matrix
    for at in reversed(in_the_log):
        node, errors, _ = measured[at]
        if following is not None and not ruled[at].passes and _kind(node) not in good_kinds:
            # A scale that is a little off can be all but lost in what follows.
            is_unlike = errors.median > NEVER_NOISE or not node.has_weights
            is_lost = _MORE_EXACT * measured[following].errors.median < errors.median
            if is_unlike and is_lost and ruled[following].passes:
                ruled[at] = ruled[at]._replace(is_another_quantity=True)
        following = following if node.is_a_product else at
    return ruled


def _kind(node: Node) -> str:
    return keys.DIGITS.sub("#", node.origin.item.key)


def _ruled(errors: Errors, precision: Precision, largest: float, is_one_row: bool) -> Ruled:
    unit = max(precision.eps, PRECISIONS["float16"].eps / 64)
    most = _MOST_IN_A_QUANTIZED_RUN if precision.is_quantized else NEVER_NOISE
    jump = _QUANTIZED_JUMP if precision.is_quantized else _JUMP
    limit = max(_LEAST_MEDIAN * unit, jump * largest) * (_ONE_ROW if is_one_row else 1)
    limit = min(limit, most)
    least_gain = _LEAST_QUANTIZED_GAIN if precision.is_quantized else _LEAST_GAIN * unit
    drift = Drift(
        error=errors.median,
        worst_row=errors.worst_row,
        gain=errors.gain,
        limit=limit,
        worst_row_limit=min(_WORST_ROW * limit, 2 * UNRELATED),
        gain_limit=max(
            least_gain, largest * jump / 3, _SURE_GAIN * errors.scatter, limit * is_one_row
        ),
    )
    return Ruled(drift, not errors.of_the_sum <= _SUM * limit)


def likely_precision(measured: Sequence[Measured]) -> Precision:
    """The log does not name the types of the weights. Coarse ones put each first product off."""
    finest = PRECISIONS["float16"]
    first = [at for at, each in enumerate(measured) if each.node.is_a_product][:_FIRST_PRODUCTS]
    if not first:
        return finest
    before = [each.errors.median for each in measured[: first[0]]]
    if before and max(before) > max(_LEAST_MEDIAN * finest.eps, _QUANTIZED_JUMP * before[0]):
        return finest  # what came before the products has spoiled them
    errors = [measured[at].errors.median for at in first]
    if min(errors) < _GUESSES["float16"]:
        return finest
    # A fault in one of them may have spoiled the next.
    error = statistics.median([each for each in errors if each < _GUESSES["int4"]] or errors)
    return next((PRECISIONS[name] for name, most in _GUESSES.items() if error < most), finest)

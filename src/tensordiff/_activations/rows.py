"""Relative L2 error row by row, since one token can hold nearly all of a tensor's energy."""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from tensordiff._kernel.bulk import are_probabilities
from tensordiff._kernel.rows import ENERGY, ERROR, PRODUCT
from tensordiff._model.pair import Pair
from tensordiff._scan.chunk import Maker, Measured
from tensordiff._scan.columns import Column, Columns, has_columns
from tensordiff._scan.masks import RowMask
from tensordiff._scan.rows import FEW_VALUES, Rows, RowTable
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import Tensor

from .tokens import TokenRows, Tokens, is_a_cache

_SHORTEST_TAIL = 8  # rows on either side of a cut; fewer have no quartiles
_CUTS = 8  # places that are tried, ever closer together toward the end


class Tail(NamedTuple):
    """The cut after which the tokens are furthest off, compared with those before it."""

    before: float = 0.0  # the upper quartile of the errors before it
    after: float = 0.0  # the lower quartile of those after it


class RowErrors(NamedTuple):
    median: float = 0.0
    worst: float = 0.0
    gain: float = 1.0  # the median factor that fits an expected row to the actual one
    size: float = 0.0  # the root mean square of a typical row of expected
    is_spiky: bool = False  # one element is as large as a typical row
    are_probabilities: bool = False  # a typical row sums to 1
    column: Column = Column()  # the worst
    tail: Tail = Tail()
    by_token: Array | None = None  # each token's worst row
    by_position: Array | None = None  # the worst of the tokens at each place of a sequence
    nonfinite: int = 0  # rows with a NaN or infinity that the other side lacks
    masked: bool = False
    share: float = 1.0  # of the rows that were not left out as rerouted

    def is_like(self, other: RowErrors) -> bool:
        """Whether both are, in all likelihood, of one tensor that went from module to module."""
        return (self.median, self.worst, self.gain) == (other.median, other.worst, other.gain)


def have_rows(expected: Tensor, actual: Tensor) -> bool:
    """Whether row errors mean anything for this pair."""
    inexact = expected.element_type.inexact and actual.element_type.inexact
    return inexact and expected.shape == actual.shape and expected.size > 0


def measurements(pair: Pair, padding: RowMask | None, unit: float) -> tuple[Maker, ...]:
    """What the scan must gather for `errors_of`. `unit` is the relative rounding of the run."""
    assert pair.tensors
    shape = pair.tensors[0].shape
    rows = partial(Rows, shape, padding, unit, is_a_cache(pair.key, shape))
    return (rows, partial(Columns, shape, padding)) if has_columns(shape) else (rows,)


def errors_of(
    measured: Measured, tokens: Tokens | None, left_out: Array | None = None
) -> RowErrors:
    """Without `tokens`, the rows are not tokens. `left_out` marks the tokens that have no say."""
    errors = _row_errors(measured.needed(Rows).table(), tokens, left_out)
    columns = measured.of(Columns)
    return errors._replace(column=columns.worst()) if columns else errors


def _row_errors(table: RowTable, tokens: Tokens | None, left_out: Array | None) -> RowErrors:
    sums, rows, share = table.sums, None, 1.0
    if tokens is not None and table.shape[-1:] == (table.length,):
        numbers = np.arange(len(sums)) if table.numbers is None else table.numbers
        rows = tokens.of_rows(table.shape, numbers)
    if rows and left_out is not None and rows.total == len(left_out) and table.numbers is None:
        kept = ~left_out[rows.numbers]
        sums, share = sums * kept[:, None], float(kept.mean())
    if len(table.contenders) and not sums[:, ENERGY].any():
        sums, rows = table.contenders, None
    errors = RowErrors(nonfinite=table.nonfinite, masked=table.masked, share=share)
    errors = _with_figures(errors, table, sums, rows)
    energy, error = table.apart
    of_fills = math.sqrt(error / energy) if 0 < energy < math.inf else 0.0
    return errors._replace(median=max(errors.median, of_fills), worst=max(errors.worst, of_fills))


def _with_figures(
    errors: RowErrors, table: RowTable, sums: Array, rows: TokenRows | None
) -> RowErrors:
    """Adds the median, the worst row and the gain; and where rows are tokens, their errors."""
    energy, product, is_long = sums[:, ENERGY], sums[:, PRODUCT], table.length >= FEW_VALUES
    live = energy > 0
    if not live.any():
        worst = math.inf if sums[:, ERROR].any() else 0.0
        return errors._replace(median=worst, worst=worst)
    with np.errstate(all="ignore"):
        # A near-zero row carries the rounding noise of its neighbours, a short row more so.
        typical = _quantile(energy[live], 0.5)
        floor = typical / 4 if is_long else max(typical, energy[live].mean())
        relative = _relative_errors(sums, floor)
        strong = energy >= typical
        errors = errors._replace(
            median=_quantile(relative[live], 0.5),
            worst=float(_relative_errors(table.contenders, floor).max(initial=relative.max())),
            # The gain of a few values is only their error again.
            gain=_quantile(product[strong] / energy[strong], 0.5) if is_long else 1.0,
            size=math.sqrt(typical / table.length),
            is_spiky=bool(2 * table.peak * table.peak > typical),
            are_probabilities=_are_probabilities(table, sums, live),
        )
    if rows is None:
        return errors
    if table.numbers is None:
        errors = errors._replace(by_token=_largest(rows.numbers, relative))
    if rows.is_certain and rows.positions.max() < 1 << 22:
        errors = errors._replace(by_position=_largest(rows.positions, relative))
    # The later rows of attention weights are longer, and noisier for that alone.
    if is_long and len(table.shape) <= 3:
        errors = errors._replace(tail=_tail(rows.positions[live], relative[live]))
    return errors


def _largest(groups: Array, values: Array) -> Array:
    """For each group number, the largest of its values."""
    found = np.zeros(int(groups.max()) + 1)
    np.maximum.at(found, groups, values)
    return found


def _tail(positions: Array, errors: Array) -> Tail:
    """Tries several cuts, since a wrong window or cache spoils all tokens after some position."""
    step = -(-len(errors) // 4096)  # quartiles need no more
    order = np.argsort(positions, kind="stable")[::step]
    positions, errors = positions[order], errors[order]
    length = int(positions[-1]) + 1
    # Where more than three quarters are off, so is the median.
    first, last = max(length // 4, _SHORTEST_TAIL), length - _SHORTEST_TAIL
    if first > last:
        return Tail()
    cuts = np.searchsorted(positions, length - np.geomspace(length - first, length - last, _CUTS))
    tails = [
        Tail(_quantile(errors[:cut], 0.75), _quantile(errors[cut:], 0.25))
        for cut in set(cuts.tolist())
        if min(cut, len(errors) - cut) * step >= _SHORTEST_TAIL and 0 < cut < len(errors)
    ]
    return max(tails, key=lambda tail: tail.after / (tail.before + 1e-30), default=Tail())


def _relative_errors(sums: Array, floor: float) -> Array:
    relative = np.sqrt(sums[:, ERROR] / np.maximum(sums[:, ENERGY], floor))
    return np.where(np.isnan(relative), np.inf, relative)


def _quantile(values: Array, share: float) -> float:
    # np.quantile takes several times as long, and imports numpy.ma.
    ordered, place = np.sort(values), (len(values) - 1) * share
    if not len(values) or math.isnan(ordered[-1]):
        return math.nan
    return float(ordered[math.floor(place)] / 2 + ordered[math.ceil(place)] / 2)


def _are_probabilities(table: RowTable, sums: Array, live: Array) -> bool:
    """Short rows are measured several at a time, and then sum to their number."""
    count = table.length // table.shape[-1] if table.shape else 1
    rows = np.flatnonzero(live)
    sample = sums[rows[:: -(-len(rows) // 1024)]]
    return bool(are_probabilities(sample, max(count, 1)).mean() > 0.5)

"""Finds the format that printed some numbers, from their text."""

from __future__ import annotations

import numpy as np

from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.printed import EXACT, Digits

_NONE = 1 << 14  # more decimals than any number has
_MOST_DECIMALS = 300  # a smaller unit is no float
# A column shows a format of its own only with so many numbers. `%g` could give fewer by chance.
_FEWEST_IN_A_COLUMN = 4


class DigitCount:
    """It is shown rows of numbers in any number of parts, each with its text."""

    def __init__(self, columns: int = 1) -> None:
        self._most, self._fewest = np.full(columns, -_NONE), np.full(columns, _NONE)  # decimals
        self._low, self._high = np.full(columns, np.inf), np.full(columns, -np.inf)
        self._significant = self._rows = 0
        self._is_padded = False  # the shortest text of a number would have no `0.50` and no `-0.0`

    def add(self, text: str, values: Array) -> None:
        """`text` holds the finite `values` in order, and no other digits."""
        values = values.reshape(-1, len(self._most))
        is_finite = np.isfinite(values)
        finite = values.reshape(-1) if is_finite.all() else values[is_finite]
        if not len(finite):
            return
        digits, decimals, has_exponent, ends_in_zero = _mantissas(text)
        if len(digits) != len(finite):
            raise ValueError("a number is too large for float64")
        is_zero = finite == 0
        first = np.floor(np.log10(np.abs(np.where(is_zero, 1.0, finite)))).astype(np.int32)
        decimals = np.where(has_exponent, digits - 1 - first, decimals)
        significant = (decimals + first + 1).max(where=~is_zero, initial=0)
        self._significant = max(self._significant, int(significant))
        self._is_padded = self._is_padded or bool(
            (ends_in_zero & (decimals > 1) & ~has_exponent).any()
            or np.signbit(finite[is_zero]).any()
        )
        decimals[is_zero & has_exponent] = _MOST_DECIMALS  # `0.000e+00` is nothing but zero
        self._add_by_column(values, is_finite, decimals)

    def _add_by_column(self, values: Array, is_finite: Array, decimals: Array) -> None:
        if decimals.size == values.size:
            most = fewest = decimals.reshape(values.shape)
        else:
            most, fewest = np.full(values.shape, -_NONE), np.full(values.shape, _NONE)
            most[is_finite] = fewest[is_finite] = decimals
        self._most = np.maximum(self._most, most.max(axis=0))
        self._fewest = np.minimum(self._fewest, fewest.min(axis=0))
        if not (self._low < self._high).all():
            self._low = np.fmin(self._low, np.fmin.reduce(values))
            self._high = np.fmax(self._high, np.fmax.reduce(values))
        self._rows += len(values)

    def of_all(self, is_shortest: bool = False) -> Digits:
        """`is_shortest` says that the writer is known to drop zeros at the end."""
        most, fewest = int(self._most.max()), int(self._fewest.min())
        if most == -_NONE or fewest >= _MOST_DECIMALS:
            return EXACT
        significant = None if most == fewest else self._significant or None
        return Digits(min(most, _MOST_DECIMALS), significant, is_shortest or not self._is_padded)

    def by_column(self) -> Digits | list[Digits]:
        """A column keeps its own digits where it plainly has a format, such as `%.2f`.

        One that is constant or whole does not, or a fault that zeroed it would widen its limit.
        """
        common = self.of_all()
        has_own = (self._most == self._fewest) & (self._most > 0) & (self._low < self._high)
        if self._rows < _FEWEST_IN_A_COLUMN or common.significant is None or not has_own.any():
            return common
        columns = zip(has_own.tolist(), self._most.tolist(), strict=True)
        return [Digits(decimals) if own else common for own, decimals in columns]


def _mantissas(text: str) -> tuple[Array, Array, Array, Array]:
    """Of each number: its digits, its decimals, if it has an exponent, and if it ends in 0."""
    chars = np.frombuffer(f"  {text} ".encode("ascii"), np.uint8)
    is_point = chars == ord(".")
    is_inside = (chars - np.uint8(ord("0")) < 10) | is_point
    edges = np.flatnonzero(is_inside[1:] != is_inside[:-1]) + 1
    starts, ends = edges[::2], edges[1::2]
    has_exponent = chars[ends] | 0x20 == ord("e")
    if has_exponent.any():  # the run of digits after such a one is its exponent
        is_mantissa = np.concatenate([[True], ~has_exponent[:-1]])
        starts, ends, has_exponent = (each[is_mantissa] for each in (starts, ends, has_exponent))
    digits, points = (ends - starts).astype(np.int32), np.flatnonzero(is_point)
    ends_in_zero = chars[ends - 1] == ord("0")
    if len(points) == len(starts):
        return digits - 1, (ends - points - 1).astype(np.int32), has_exponent, ends_in_zero
    owners, decimals = np.searchsorted(ends, points), np.zeros(len(starts), np.int32)
    decimals[owners] = ends[owners] - points - 1
    digits[owners] -= 1
    return digits, decimals, has_exponent, ends_in_zero


def digits_of(text: str, values: Array, is_shortest: bool = False) -> Digits:
    count = DigitCount()
    count.add(text, values)
    return count.of_all(is_shortest)

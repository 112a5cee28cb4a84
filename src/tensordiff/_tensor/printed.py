"""Numbers that were read from text: how far each may be from its true value, and which are absent.

A reader makes a `PrintedTensor`, and does nothing more. `_compare/criteria/printed.py` judges it.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from tensordiff._base.errors import FormatError
from tensordiff._base.records import NamedTuple

from . import dtypes, lineage, views
from .boxes import Shape
from .dtypes import AnyType, Array
from .tensor import Tensor

_FLOAT64 = dtypes.named("float64")


class Digits(NamedTuple):
    """The format that printed a tensor: `%.4f` is Digits(4), and `%.6g` is Digits(significant=6).

    With both, the coarser holds for each number. With neither, the numbers are exact. It is the
    whole tensor's, since `%g` drops zeros: its `0` or `0.5` is as exact as its `0.123457`.
    """

    decimals: int | None = None
    significant: int | None = None
    is_shortest: bool = False  # its writer drops zeros at the end, so `0.5` may be all there is

    def rounding(self, values: Array) -> Array:
        """Half a unit of each number's last digit."""
        half = np.full(values.shape, 0.0 if self.decimals is None else 0.5 * 10.0**-self.decimals)
        if self.significant is not None:
            with np.errstate(all="ignore"):
                first = np.floor(np.log10(np.abs(values) * 1.0))
                half = np.fmax(half, 0.5 * 10.0 ** (first + 1 - self.significant))
        return np.where(np.isfinite(values), half, 0.0)


EXACT = Digits()


class Gap(NamedTuple):
    """The `...` of one axis."""

    after: int  # so many entries were printed before it; the others are the axis's last
    extent: int | None = None  # of the whole axis, if the text says
    is_a_guess: bool = False  # the extent is that of a partner which does not know its own


class PrintedTensor(Tensor):
    """Its elements are float64, int64, bool or complex128, unless the text names a dtype.

    values: the numbers that were printed, with nothing in place of a `...`.
    digits: their format, or one format for each index of the last axis.
    dtype: the one that the text names. Without one, it fits a partner of any dtype.
    gaps: by axis. An element in a gap reads as NaN (as 0 if it is whole), and is never judged.
    blank: flags of the same shape as `values`, for cells that were left empty. They are gaps too.
    is_table: rows and columns are all that the text shows of the shape.

    So the corners of a [1, 20, 64] activation, three at each end with four decimals, are
    `PrintedTensor(corners, Digits(4), "float32", {1: Gap(3, 20), 2: Gap(3, 64)})`.
    """

    is_printed = True
    header: tuple[str, ...] = ()  # the names of a table's columns

    def __init__(
        self,
        values: Array,
        digits: Digits | Sequence[Digits] = EXACT,
        dtype: AnyType | None = None,
        gaps: dict[int, Gap] | None = None,
        blank: Array | None = None,
        is_table: bool = False,
    ) -> None:
        self.gaps, self.blank, self.is_table = gaps or {}, blank, is_table
        self.printed, self.digits = values, digits
        self.has_dtype = dtype is not None
        shape = list(values.shape)
        for axis, gap in self.gaps.items():
            if gap.extent is not None and gap.extent < shape[axis]:
                raise FormatError("a printed tensor has more elements than its shape holds")
            # Until a partner gives the extent, one element stands for all that were left out.
            shape[axis] = shape[axis] + 1 if gap.extent is None else gap.extent
        super().__init__(shape, values.dtype if dtype is None else dtype)

    @property
    def open_axes(self) -> list[int]:
        """Those whose extent the text does not give."""
        return [axis for axis, gap in self.gaps.items() if gap.extent is None or gap.is_a_guess]

    def with_extents(self, shape: Shape, is_known: bool = True) -> PrintedTensor:
        """With its open axes as long as they are in `shape`, where what was printed fits in."""
        gaps = dict(self.gaps)
        for axis in self.open_axes:
            if shape[axis] > self.printed.shape[axis]:
                gaps[axis] = Gap(gaps[axis].after, shape[axis], not is_known)
        dtype = self.element_type if self.has_dtype else None
        return PrintedTensor(self.printed, self.digits, dtype, gaps, self.blank, self.is_table)

    @property
    def is_partial(self) -> bool:
        return bool(self.gaps) or self.blank is not None

    def without_gaps(self) -> PrintedTensor:
        """The elements that were printed, for figures that do not depend on their places."""
        if not self.is_partial:
            return self
        shown = self.printed if self.blank is None else self.printed[~self.blank]
        return PrintedTensor(shown, dtype=self.element_type)

    def shown_along(self, axis: int) -> Array:
        """The indices of that axis that were printed."""
        indices = np.arange(self.printed.shape[axis])
        if gap := self.gaps.get(axis):
            indices[gap.after :] += self.shape[axis] - len(indices)
        return indices

    @property
    def widest_rounding(self) -> tuple[float, float]:
        """An rtol and an atol that cover the rounding of every element."""
        formats = [self.digits] if isinstance(self.digits, Digits) else self.digits
        relative = [5 * 10.0**-d.significant for d in formats if d.significant is not None]
        absolute = [0.5 * 10.0**-d.decimals for d in formats if d.decimals is not None]
        return max(relative, default=0.0), max(absolute, default=0.0)

    @property
    def may_be_exact(self) -> bool:
        digits = self.digits
        return isinstance(digits, Digits) and (digits.is_shortest or digits == EXACT)

    def read(self, start: int, stop: int) -> Array:
        return self._stored(*self._at(slice(start, stop))[:2])

    def take(self, positions: Array) -> Array:
        return self._stored(*self._at(positions)[:2])

    def _stored(self, values: Array, is_absent: Array | None) -> Array:
        if is_absent is not None:
            values = np.where(is_absent, np.nan if self.element_type.inexact else 0, values)
        if self.element_type.kind == "float" and self.element_type != _FLOAT64:
            return dtypes.encoded(values, self.element_type)
        return np.ascontiguousarray(values, self.element_type.storage)

    def _at(self, where: slice | Array) -> tuple[Array, Array | None, slice | Array]:
        """The numbers at flat positions, which are absent, and where in `printed` they are."""
        is_absent = None
        if self.gaps:
            where, is_absent = self._among_printed(_positions(where))
        if self.blank is not None:
            blank = self.blank.reshape(-1)[where]
            is_absent = blank if is_absent is None else is_absent | blank
        return self.printed.reshape(-1)[where], is_absent, where

    def _among_printed(self, positions: Array) -> tuple[Array, Array]:
        index = list(np.unravel_index(positions, self.shape))
        is_absent = np.zeros(len(positions), bool)
        for axis, gap in self.gaps.items():
            along, left_out = index[axis], self.shape[axis] - self.printed.shape[axis]
            is_absent |= (along >= gap.after) & (along < gap.after + left_out)
            index[axis] = np.where(along < gap.after, along, along - left_out)
        return np.ravel_multi_index(index, self.printed.shape, mode="clip"), is_absent

    def rounding_at(self, where: slice | Array) -> Array:
        """How far each element may be from the value that was printed. It is infinite in a gap."""
        values, is_absent, among = self._at(where)
        if isinstance(self.digits, Digits):
            half = self._rounding(values, self.digits)
        else:
            half, columns = np.zeros(len(values)), _positions(among) % len(self.digits)
            for digits, has_them in self._columns_by_digits.items():
                are_so = has_them[columns]
                half[are_so] = self._rounding(values[are_so], digits)
        return half if is_absent is None else np.where(is_absent, np.inf, half)

    @cached_property
    def _is_all_zeros(self) -> bool:
        return not self.printed.any()

    @cached_property
    def _columns_by_digits(self) -> dict[Any, Array]:
        return {d: np.array([each == d for each in self.digits]) for d in set(self.digits)}

    def _rounding(self, values: Array, digits: Digits) -> Array:
        half = digits.rounding(values)
        if values.dtype.kind == "i" and digits.is_shortest and self._is_all_zeros:
            return half * 0  # a buffer that was never filled, far more likely than `%.0f`
        if self.has_dtype and self.element_type.kind == "float":
            # It reads as the nearest value of its dtype, which may lie further from the true one.
            with np.errstate(invalid="ignore"):
                moved = np.abs(self.element_type.decode(self._stored(values, None)) - values)
            half = half + np.where(np.isfinite(moved), moved, 0.0)
        return half


class ListedTensor(PrintedTensor):
    """A list of numbers in JSON. Against a plain list, it is a plain list again.

    as_written: the list itself, if it is short.
    is_setting: it looks typed and not computed, as `"betas": [0.9, 0.999]` does.
    """

    def __init__(
        self, values: Array, digits: Digits, as_written: list[Any] | None, is_setting: bool
    ) -> None:
        super().__init__(values, digits)
        self.as_written, self.is_setting = as_written, is_setting


def _positions(where: slice | Array) -> Array:
    return np.arange(where.start, where.stop) if isinstance(where, slice) else where


class _Rounding(Tensor):
    def __init__(self, printed: PrintedTensor) -> None:
        super().__init__(printed.shape, _FLOAT64)
        self._printed = printed

    def read(self, start: int, stop: int) -> Array:
        return self._printed.rounding_at(slice(start, stop))

    def take(self, positions: Array) -> Array:
        return self._printed.rounding_at(positions)


def printed_sources(tensor: Tensor) -> list[PrintedTensor]:
    """The printed tensors that it is, or is a view of."""
    if not tensor.is_printed:
        return []
    return [each for each, _ in lineage.sources_of(tensor) if isinstance(each, PrintedTensor)]


def lacks_a_dtype(tensor: Tensor) -> bool:
    return any(not source.has_dtype for source in printed_sources(tensor))


def rounding_of(tensor: Tensor) -> Tensor:
    """For each element, how far it may be from its true value: 0 if it is exact, inf in a gap.

    It follows views, so a transposed or sliced tensor keeps its roundings and its gaps.
    """

    def of_source(source: Tensor) -> Tensor:
        if isinstance(source, PrintedTensor):
            return _Rounding(source)
        return lineage.constant(source.shape, np.zeros(1))

    if not tensor.is_printed:
        return lineage.constant(tensor.shape, np.zeros(1))
    rounding = lineage.rebuilt(tensor, of_source, only_moves=True)
    gain = max(gain for _, gain in lineage.sources_of(tensor))
    return rounding if gain in (0, 1) else views.recast(rounding, _FLOAT64, gain)

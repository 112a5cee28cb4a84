"""The tensors that stand for a pair with printed numbers while it is judged."""

from __future__ import annotations

from functools import cached_property, partial, reduce

import numpy as np

from tensordiff._kernel.reference import widened
from tensordiff._kernel.tally import Bounds, Witness
from tensordiff._tensor import dtypes, views
from tensordiff._tensor.boxes import c_strides, ravel, unravel
from tensordiff._tensor.dtypes import Array, DType
from tensordiff._tensor.printed import (
    ListedTensor,
    PrintedTensor,
    lacks_a_dtype,
    printed_sources,
    rounding_of,
)
from tensordiff._tensor.tensor import Tensor, value_chunks

_FLOAT32, _FLOAT64 = dtypes.named("float32"), dtypes.named("float64")
_TEN_DIGITS = 4e-10  # a rounding below this share has more digits than a float32 is printed with
_ELEMENTS_AT_ONCE = 1 << 16
ALMOST_ALL = 0.999  # of a rounding; two numbers that are a whole unit apart need more


class PrintedPair:
    """Of two tensors of one shape.

    shown: both sides, less the rows and columns that were not printed.
    rounding: for each element of those, the roundings of both sides together.
    judged: the same, with the printed side moved towards the other by up to that much.
    """

    def __init__(self, expected: Tensor, actual: Tensor, is_exact: bool = False) -> None:
        """`is_exact` says that the user allows no difference."""
        self.is_exact = is_exact
        self.shape = expected.shape
        sources = [*printed_sources(expected), *printed_sources(actual)]
        self.has_extents = not any(source.open_axes for source in sources)
        self.may_be_exact = all(source.may_be_exact for source in sources)
        self.are_both_printed = expected.is_printed and actual.is_printed
        # Whole numbers are rounded floats only to a partner that holds floats.
        are_whole = not (expected.element_type.inexact or actual.element_type.inexact)
        roundings = rounding_of(expected), rounding_of(actual)
        rounding: Tensor = views.Mapped(_gaps_only if are_whole else np.add, *roundings)
        self._indices = _shown_indices(expected, actual, rounding)
        if self._indices:
            expected, actual, rounding = map(self._cut, (expected, actual, rounding))
        self.shown, self.rounding = (expected, actual), rounding
        self._is_actual_moved = actual.is_printed

    @property
    def is_cut(self) -> bool:
        return self._indices is not None

    def _cut(self, tensor: Tensor) -> Tensor:
        assert self._indices
        steps = zip(self._indices, c_strides(self.shape), strict=True)
        return _Picked(tensor, reduce(np.add.outer, [along * step for along, step in steps]))

    @cached_property
    def judged(self) -> tuple[Tensor, Tensor]:
        expected, actual = self.shown
        rounding = self.rounding
        if self.is_exact and self.are_both_printed:  # 0.12 and 0.13 are not the same number
            rounding = views.recast(rounding, _FLOAT64, ALMOST_ALL)
        if self._is_actual_moved:
            return expected, _moved(actual, expected, rounding)
        return _moved(expected, actual, rounding), actual

    @cached_property
    def types(self) -> tuple[DType, DType]:
        """Those that set the tolerance. A side without a dtype is held to its partner's."""
        expected, actual = self.shown
        if expected.element_type == actual.element_type == _FLOAT64:
            if all(map(lacks_a_dtype, map(_uncut, self.shown))) and _could_be_float32(expected):
                return _FLOAT32, _FLOAT32
        return expected.element_type, actual.element_type

    def has_other_ids(self) -> bool:
        """Whether a column that both sides fill with whole numbers differs.

        Among floats, such a column gets their tolerance and their digits. It may as well hold ids.
        """
        expected, actual = map(_columns_of, self.shown)
        if expected is None or actual is None or expected.shape != actual.shape:
            return False
        are_whole = np.ones(expected.shape[1], bool)
        differ = ~are_whole
        step = max(_ELEMENTS_AT_ONCE // expected.shape[1], 1)
        for start in range(0, len(expected), step):
            e, a = expected[start : start + step], actual[start : start + step]
            are_whole &= ((e == np.rint(e)) & (a == np.rint(a))).all(axis=0)
            differ |= (e != a).any(axis=0)
            if not are_whole.any():
                return False
        # `1.235e+09` is whole only for want of digits.
        has_units = self.rounding.values(0, len(differ)) <= 1
        return bool((are_whole & differ & has_units).any())

    def place(self, position: int) -> int:
        """From a position among the shown elements, to the one in the whole tensor."""
        if not self._indices:
            return position
        index = unravel(position, self.rounding.shape)
        return ravel([int(at[i]) for at, i in zip(self._indices, index, strict=True)], self.shape)

    def as_printed(self, witness: Witness) -> Witness:
        at = witness.position
        return Witness(at, *(side.values(at, at + 1)[0].item() for side in self.shown))


def widest_rounding(expected: Tensor, actual: Tensor) -> Bounds:
    """Bounds that cover the digits of an element wherever it is moved to, as a cause needs."""
    sources = [*printed_sources(expected), *printed_sources(actual)]
    if not (expected.element_type.inexact or actual.element_type.inexact):
        sources = []
    each = [source.widest_rounding for source in sources]
    return Bounds(sum(rtol for rtol, _ in each), sum(atol for _, atol in each))


class _Picked(Tensor):
    """The elements of `whole` at these flat positions, in their shape."""

    def __init__(self, whole: Tensor, positions: Array) -> None:
        super().__init__(positions.shape, whole.element_type)
        self.whole, self._positions = whole, positions.reshape(-1)
        self.is_printed = whole.is_printed

    def read(self, start: int, stop: int) -> Array:
        if stop <= start:
            return np.empty(0, self.element_type.storage)
        return self.whole.take(self._positions[start:stop])


def _columns_of(tensor: Tensor) -> Array | None:
    """The floats of a table or of a JSON list, in rows."""
    if isinstance(tensor, views.Reordered) and (columns := _columns_of(tensor.base)) is not None:
        return tensor.numpy().reshape(columns.shape)
    if not isinstance(tensor, PrintedTensor) or tensor.printed.dtype.kind != "f":
        return None
    if not (tensor.size and (tensor.is_table or isinstance(tensor, ListedTensor))):
        return None
    return tensor.printed.reshape(-1, tensor.shape[-1] if tensor.shape[1:] else 1)


def _uncut(tensor: Tensor) -> Tensor:
    return tensor.whole if isinstance(tensor, _Picked) else tensor


def _gaps_only(expected: Array, actual: Array) -> Array:
    return np.where(np.isinf(expected + actual), np.inf, 0.0)


def _shown_indices(expected: Tensor, actual: Tensor, rounding: Tensor) -> list[Array] | None:
    """For each axis, the indices that both sides have printed. None if there is nothing to cut."""
    with_gaps = [t for t in (expected, actual) if any(s.gaps for s in printed_sources(t))]
    if not with_gaps:
        return None
    if all(isinstance(tensor, PrintedTensor) for tensor in with_gaps):
        sources = [source for tensor in with_gaps for source in printed_sources(tensor)]
        axes = range(len(expected.shape))
        return [reduce(np.intersect1d, [s.shown_along(axis) for s in sources]) for axis in axes]
    # A view has moved the gaps, so they have to be looked for.
    marks, start = [np.zeros(extent, bool) for extent in rounding.shape], 0
    for half in value_chunks(rounding):
        index = np.unravel_index(start + np.flatnonzero(np.isfinite(half)), rounding.shape or (1,))
        for along, shown in zip(marks, index, strict=False):
            along[shown] = True
        start += len(half)
    return [np.flatnonzero(along) for along in marks] or None


def _moved(printed: Tensor, partner: Tensor, rounding: Tensor) -> Tensor:
    element = printed.element_type
    if element.inexact or partner.element_type.inexact:
        is_complex = "complex" in (element.kind, partner.element_type.kind)
        element = dtypes.named("complex128") if is_complex else _FLOAT64
    function = partial(_towards, printed.element_type, partner.element_type, element)
    return views.Mapped(function, printed, partner, rounding, element=element)


def _towards(
    own: DType, other: DType, result: DType, stored: Array, partner: Array, half: Array
) -> Array:
    """In a gap, that is the partner itself."""
    values, goal = own.decode(stored), other.decode(partner)
    if result.inexact:
        values, goal = widened(values), widened(goal)
        with np.errstate(all="ignore"):
            moved = _clipped(goal.real, values.real, half)
            if result.kind == "complex":
                moved = moved + 1j * _clipped(goal.imag, values.imag, half)
            if other == _FLOAT32 and own == _FLOAT64:  # the shortest text that gives it back
                moved = np.where(values.astype(np.float32) == goal, goal, moved)
        values = np.where(np.isfinite(values) & np.isfinite(goal), moved, values)
    return np.where(np.isinf(half), goal.astype(result.storage), values).astype(result.storage)


def _clipped(goal: Array, centre: Array, half: Array) -> Array:
    return np.minimum(np.maximum(goal, centre - half), centre + half)


def _could_be_float32(tensor: Tensor) -> bool:
    """Whether each number is a float32 value, as far as its digits go."""
    whole = _uncut(tensor)
    if isinstance(tensor, _Picked):
        rounding: Tensor = _Picked(rounding_of(whole), tensor._positions)
    else:
        rounding = rounding_of(whole)
    for values, half in zip(value_chunks(tensor), value_chunks(rounding), strict=True):
        with np.errstate(all="ignore"):
            size, off = np.abs(values), np.abs(values.astype(np.float32) - values)
            if ((off > half + np.spacing(size)) & (half < _TEN_DIGITS * size)).any():
                return False
    return True

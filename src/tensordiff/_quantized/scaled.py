"""A matrix of codes with a scale for each block: the form that every scheme comes down to."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tensordiff._base.errors import FormatError
from tensordiff._kernel.groups import dequantize
from tensordiff._tensor import dtypes, views
from tensordiff._tensor.boxes import Shape
from tensordiff._tensor.cells import HALF_OF_LEAST_FLOAT16, CellsByBox, Coding, edges_of
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.grid import Grid
from tensordiff._tensor.source import SLOW_SEEK
from tensordiff._tensor.strides import in_c_order
from tensordiff._tensor.tensor import Tensor

from .packed import AWQ_ORDER, HIGH_FIRST, OTHER_ORDERS, Unpacked

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


@dataclass(frozen=True, eq=False)
class Recipe:
    """A weight is `(table[code] - zero - shift) * scale + offset`."""

    codes: Tensor
    scales: Tensor
    block: tuple[int, int]  # the rows and columns that share a scale
    table: Array | None = None
    zeros: Tensor | None = None
    offsets: Tensor | None = None
    shift: float = 0.0
    groups: Array | None = None  # for each column, that of its scale, where they are not in order


class Scaled(views.BoxedTensor):
    def __init__(self, recipe: Recipe, grid: Grid) -> None:
        codes, block = recipe.codes, recipe.block
        if len(codes.shape) != 2 or min(block) < 1 or not codes.size:
            raise FormatError(f"codes of shape {list(codes.shape)} in blocks of {list(block)}")
        cells = tuple(-(-extent // size) for extent, size in zip(codes.shape, block, strict=True))
        for part in (recipe.scales, recipe.zeros, recipe.offsets):
            if part is not None and (part.shape != cells or not part.element_type.numeric):
                raise FormatError(
                    f"blocks of {list(block)} in {list(codes.shape)} need scales and zero points"
                    f" of shape {list(cells)}, not {list(part.shape)}"
                )
        super().__init__(codes.shape, "float32")
        self.encoding, self.grid = grid.name, grid
        self.seek_cost, self.scattered = codes.seek_cost, codes.scattered
        self._recipe, self._table = recipe, _table_for(recipe)

    def read_box(self, first: Shape, extents: Shape) -> Array:
        terms = self._terms(*self._places_of_terms(first, extents))
        return dequantize(self._codes(first, extents), self._table, terms).reshape(extents)

    def read_pieces(self, start: int, lengths: Sequence[int]) -> Iterator[Array]:
        """Pieces of whole rows share one read of their scales."""
        width, recipe = self.shape[1], self._recipe
        is_plain = (
            self.seek_cost < SLOW_SEEK
            and recipe.groups is None
            and recipe.block[1] % 16 == 0 == width % 16
        )
        if not is_plain or self.scattered or any(n % width for n in (start, *lengths)):
            yield from super().read_pieces(start, lengths)
            return
        top, row = start // width, 0
        terms = self._terms(*self._places_of_terms((top, 0), (sum(lengths) // width, width)))
        for rows in (length // width for length in lengths):
            codes = self._codes((top + row, 0), (rows, width))
            yield dequantize(codes, self._table, terms[:, row : row + rows].copy()).reshape(-1)
            row += rows

    def _places_of_terms(self, first: Shape, extents: Shape) -> tuple[Array, Array]:
        """Among the scales, for each row of a box and each run of its columns within a block."""
        recipe, (height, width) = self._recipe, self._recipe.block
        rows = np.arange(first[0], first[0] + extents[0]) // height
        start, stop = first[1], first[1] + extents[1]
        if recipe.groups is not None:
            return rows, recipe.groups[start:stop]
        is_in_one_block = start // width == (stop - 1) // width
        run = extents[1] if is_in_one_block else np.gcd.reduce([start, stop, width])
        return rows, np.arange(start, stop, run) // width

    def _terms(self, rows: Array, columns: Array) -> Array:
        """The zero points, scales and offsets at those places."""
        recipe, terms = self._recipe, np.zeros((3, len(rows), len(columns)), np.float32)
        for term, part in zip(terms, (recipe.zeros, recipe.scales, recipe.offsets), strict=True):
            if part is not None:
                term[:] = _picked(part, rows, columns)
        terms[0] += recipe.shift
        return terms

    def _codes(self, first: Shape, extents: Shape) -> Array:
        codes = in_c_order(self._recipe.codes.read_box(first, extents))
        return codes.view(np.uint8) if codes.itemsize == 1 else codes

    def cells(self) -> Tensor:
        return CellsByBox(self, self._coding)

    def _coding(self, first: Shape, extents: Shape) -> Coding:
        recipe, places = self._recipe, self._places_of_terms(first, extents)
        zeros, scales, offsets = self._terms(*places)
        codes = self._codes(first, extents)
        numbers = codes.astype(np.float64) if self._table is None else self._table.take(codes)
        # Only a zero point that is stored takes part in the quantizer's arithmetic.
        centre = recipe.shift if recipe.zeros is None else 0.0
        with np.errstate(all="ignore"):
            origins = offsets - (zeros - centre) * scales
            scale_errors = _errors_of(recipe.scales, scales, places)
        origin_errors = np.abs(origins) * _half_eps(recipe.offsets or recipe.scales)
        by_run = np.stack([scales, origins, scale_errors, origin_errors]).reshape(4, -1)
        scales, origins, *errors = by_run.repeat(numbers.size // scales.size, axis=1)
        levels = None if self._levels is None else self._levels - centre
        return Coding(numbers.reshape(-1) - centre, scales, origins, levels, *errors)

    @cached_property
    def _levels(self) -> Array | None:
        """Every number that a code can stand for."""
        element, bits = self._recipe.codes.element_type, self.grid and self.grid.bits
        if self._table is not None and (self._recipe.table is not None or element.inexact):
            return np.unique(self._table[np.isfinite(self._table)])
        if not bits or bits > 16:
            return None
        lowest = 0 if element.name.startswith("u") else -(1 << bits - 1)
        levels = np.arange(lowest, lowest + (1 << bits), dtype=np.float64)
        # A symmetric quantizer may leave the lowest code unused, and clip at the next.
        is_symmetric = self._recipe.zeros is None and self._recipe.offsets is None
        return levels[1:] if is_symmetric and bits > 3 else levels

    def misreadings(self) -> Iterator[tuple[str, Tensor]]:
        recipe = self._recipe
        for text, order in OTHER_ORDERS.items():
            if codes := _in_order(recipe.codes, order):
                yield text, self._with(replace(recipe, codes=codes))
                if recipe.zeros and (zeros := _in_order(recipe.zeros, order)):
                    yield text, self._with(replace(recipe, codes=codes, zeros=zeros))
        if recipe.table is None and not recipe.codes.element_type.inexact:
            for change, word in ((-1, "high"), (1, "low")):
                text = (
                    f"zero points that are one too {word}, as if the writer used another convention"
                )
                yield text, self._with(replace(recipe, shift=recipe.shift + change))
        if isinstance(recipe.codes, Unpacked) and recipe.table is None:
            signed = np.arange(256, dtype=np.uint8) ^ 1 << recipe.codes.bits - 1
            text = "codes in two's complement, not with an offset"
            yield text, self._with(replace(recipe, table=signed.astype(np.float32)))

    def _with(self, recipe: Recipe) -> Tensor:
        assert self.grid
        return Scaled(recipe, self.grid)


def _table_for(recipe: Recipe) -> Array | None:
    """A number for each of the 256 bytes; None where the code is its own number."""
    element = recipe.codes.element_type
    if recipe.table is not None:
        return np.resize(recipe.table.astype(np.float32), 256)
    if element.storage.itemsize > 1 or element.name == "uint8":
        return None
    return element.decode(np.arange(256, dtype=np.uint8).view(element.storage)).astype(np.float32)


def _errors_of(stored: Tensor, scales: Array, places: tuple[Array, Array]) -> Array:
    """How far the scales that the quantizer used may have been from these, which it stored."""
    if not (cells := stored.cells()):
        return np.abs(scales) * _half_eps(stored) + (
            HALF_OF_LEAST_FLOAT16 * (stored.dtype == "float16")
        )
    # They were quantized in their turn. The outermost codes hold their scales exactly.
    reaches = np.abs(np.stack(edges_of(_picked(cells, *places))) - scales)
    return np.where(np.isfinite(reaches), reaches, 0).max(axis=0)


def _half_eps(stored: Tensor) -> float:
    """Scales of one byte are too coarse to be rounded afterwards, so the codes are made by them."""
    return stored.element_type.eps / 2 if stored.element_type.bits > 8 else 0.0


def _picked(matrix: Tensor, rows: Array, columns: Array) -> Array:
    top, left = int(rows[0]), int(columns.min())
    extents = int(rows[-1]) - top + 1, int(columns.max()) - left + 1
    values = matrix.element_type.decode(matrix.read_box((top, left), extents))
    if len(rows) != extents[0]:
        values = values[rows - top]
    return (
        values
        if np.array_equal(columns - left, np.arange(extents[1]))
        else values[:, columns - left]
    )


def _in_order(codes: Tensor, order: Shape) -> Tensor | None:
    """Packed 4-bit codes, or a view of such, as if their fields lay in another order."""
    if isinstance(codes, views.View) and (base := _in_order(codes.base, order)):
        view = copy.copy(codes)
        view.base = base
        return view
    if isinstance(codes, Unpacked) and codes.bits == 4 and codes.order != order:
        if (codes.order, order) == (AWQ_ORDER, HIGH_FIRST):
            order = tuple(field ^ 1 for field in AWQ_ORDER)
        return Unpacked(codes.words, 4, codes.shape[1], order)
    return None


def as_matrix(tensor: Tensor) -> Tensor:
    """All leading axes as one. A vector is a column, and a scalar one cell."""
    if len(tensor.shape) == 2:
        return tensor
    columns = tensor.shape[-1] if len(tensor.shape) > 2 else 1
    return views.reshape(tensor, (tensor.size // max(columns, 1), columns))


def in_shape(matrix: Tensor, shape: Shape) -> Tensor:
    return matrix if matrix.shape == shape else views.reshape(matrix, shape)


def even_block(codes: Tensor, scales: Tensor) -> tuple[int, int]:
    """The block of two matrices, where the scales divide the codes evenly."""
    (rows, columns), (down, across) = codes.shape, scales.shape
    if not scales.size or rows % down or columns % across:
        raise FormatError(f"scales of shape {list(scales.shape)} do not divide {list(codes.shape)}")
    return rows // down, columns // across


def group_of(block: tuple[int, int]) -> int | None:
    return block[1] if block[0] == 1 else None


def times(tensor: Tensor, factor: float) -> Tensor:
    return views.recast(tensor, _FLOAT32, scale=factor)


def as_powers_of_two(exponents: Tensor) -> Tensor:
    """E8M0 scales, which writers often save as plain bytes."""
    if exponents.dtype not in ("uint8", "float8_e8m0fnu"):
        raise FormatError(f"its scales are {exponents.dtype}, not exponents of one byte")
    return views.Mapped(np.asarray, exponents, element=dtypes.named("float8_e8m0fnu"))


_FLOAT32 = dtypes.named("float32")

"""GGUF's quantized types. The `gguf` package dequantizes their blocks."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tensordiff._base.errors import FormatError, require
from tensordiff._tensor.cells import CELL, HALF_OF_LEAST_FLOAT16, Coding, cells_of
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.grid import Codes, Grid, float4_grid, integer_grid
from tensordiff._tensor.tensor import Tensor

_HALF_EPS_OF_SCALES = 2.0**-11  # they are float16
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_E2M1 = (-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6)


class _Place(NamedTuple):
    """Where a block holds its codes, and the numbers that they stand for."""

    octets: slice
    levels: range | tuple[float, ...]
    lowest: int = 0x00  # a byte in which every code has the lowest level
    highest: int = 0xFF


# The other types code several weights together, so a single one has no nearest code.
_PLACES = {
    "Q4_0": _Place(slice(2, 18), range(-8, 8)),
    "Q4_1": _Place(slice(4, 20), range(16)),
    "Q5_0": _Place(slice(2, 22), range(-16, 16)),
    "Q5_1": _Place(slice(4, 24), range(32)),
    "Q8_0": _Place(slice(2, 34), range(-127, 128), 0x81, 0x7F),
    "Q2_K": _Place(slice(16, 80), range(4)),
    "Q3_K": _Place(slice(0, 96), range(-4, 4)),
    "Q4_K": _Place(slice(16, 144), range(16)),
    "Q5_K": _Place(slice(16, 176), range(32)),
    "Q6_K": _Place(slice(0, 192), range(-32, 32)),
    "IQ4_NL": _Place(slice(2, 18), _IQ4),
    "IQ4_XS": _Place(slice(8, 136), _IQ4),
    "TQ2_0": _Place(slice(0, 64), range(-1, 2), 0x00, 0xAA),
    "MXFP4": _Place(slice(1, 17), _E2M1, 0xFF, 0x77),
    "NVFP4": _Place(slice(4, 36), _E2M1, 0xFF, 0x77),
}
# With an importance matrix, a group's unimportant outlier may be clipped to a fraction of its size.
_REACH_WITH_IMPORTANCES = 2.5


def _grid(name: str, has_importances: bool) -> Grid | None:
    """A type's name has its bits. All give 32 weights or fewer a scale of their own."""
    if "FP4" in name:
        return replace(float4_grid(name, 32), codes=Codes.NEAREST)
    if not (found := re.search(r"Q(\d)", name)):
        return None
    bits = int(found[1])
    grid = replace(integer_grid(name, bits, 32), least=2.0 ** (bits - 24))  # scales are float16
    if name == "Q8_0":  # which ignores an importance matrix
        return replace(grid, codes=Codes.NEAREST)
    if has_importances:
        grid = replace(grid, is_calibrated=True, reach=_REACH_WITH_IMPORTANCES)
    if re.fullmatch(r"Q[45]_[01]", name):
        return replace(grid, codes=Codes.REFITTED)
    # In blocks of 256, the scales are multiples of a 15th or a 63rd of the largest.
    codes = Codes.NEAREST if name in _PLACES else Codes.JOINT
    return replace(grid, of_line=grid.of_group / 8, codes=codes)


class _InBlocks(Tensor):
    def __init__(self, blocks: Tensor, shape: list[int], kind: Any, dtype: str) -> None:
        super().__init__(shape, dtype)
        self.seek_cost, self._blocks, self._kind = blocks.seek_cost, blocks, kind

    def read(self, start: int, stop: int) -> Array:
        if start == stop:
            return np.empty(0, self.element_type.storage)
        length, size = require("gguf", "gguf").GGML_QUANT_SIZES[self._kind]
        first, last = start // length, -(-stop // length)
        blocks = self._blocks.read(first * size, last * size).reshape(-1, size)
        return self._decoded(blocks)[start - first * length :][: stop - start]

    def _decoded(self, blocks: Array) -> Array:
        try:
            with np.errstate(all="ignore"):
                # As one row, which is one call.
                values = require("gguf", "gguf").dequantize(blocks.reshape(1, -1), self._kind)
        except NotImplementedError:
            raise FormatError(f"the gguf package cannot dequantize {self._kind.name}") from None
        return np.asarray(values, np.float32).reshape(-1)


class Quantized(_InBlocks):
    def __init__(self, blocks: Tensor, shape: list[int], kind: Any, has_importances: bool) -> None:
        super().__init__(blocks, shape, kind, "float32")
        self.encoding, self.grid = kind.name, _grid(kind.name, has_importances)

    def cells(self) -> Tensor | None:
        if self._kind.name not in _PLACES:
            return None
        return _Cells(self._blocks, list(self.shape), self._kind, CELL)


class _Cells(_InBlocks):
    def _decoded(self, blocks: Array) -> Array:
        """A weight's scale and origin show when its code is set to the lowest and the highest."""
        codes = _PLACES[self._kind.name]
        probes = np.stack([blocks] * 3)
        probes[1, :, codes.octets], probes[2, :, codes.octets] = codes.lowest, codes.highest
        values, lowest, highest = super()._decoded(probes).reshape(3, -1).astype(np.float64)
        levels = np.array(codes.levels, np.float64)
        with np.errstate(all="ignore"):
            scales = (highest - lowest) / (levels[-1] - levels[0])
            origins = lowest - levels[0] * scales
            numbers = np.nan_to_num((values - origins) / scales)
        scale_errors = np.abs(scales) * _HALF_EPS_OF_SCALES + HALF_OF_LEAST_FLOAT16
        origin_errors = np.abs(origins) * _HALF_EPS_OF_SCALES
        return cells_of(Coding(numbers, scales, origins, levels, scale_errors, origin_errors))

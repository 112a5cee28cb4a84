"""bitsandbytes: NF4 and FP4, whose scales may be quantized again, and int8."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from tensordiff._base.errors import FormatError
from tensordiff._formats.interface import parse_json
from tensordiff._tensor import views
from tensordiff._tensor.grid import WHOLE_LINE, Codes, Grid, integer_grid
from tensordiff._tensor.tensor import ArrayTensor, Tensor, checked_shape

from .packed import HIGH_FIRST, Unpacked
from .scaled import Recipe, Scaled, as_matrix, in_shape, times
from .scheme import Parts, Scheme, small_values

_STATE = "weight.quant_state.bitsandbytes__"
# The gaps of each code book near 0, and how they widen with the value.
_GAPS = {"nf4": (0.085, 0.25), "fp4": (1 / 6, 0.35)}


def _decode(parts: Parts) -> Tensor:
    is_8_bit = parts.has("SCB")
    parts.expect("load_in_8bit", parts.config.flag("load_in_8bit"), is_8_bit)
    return _int8(parts) if is_8_bit else _four_bits(parts)


def _int8(parts: Parts) -> Tensor:
    codes, layout = parts["weight"], parts.get("weight_format")
    if codes.dtype != "int8" or (layout and small_values(layout).any()):
        raise FormatError("its weights are not int8 in rows")
    recipe = Recipe(codes, times(as_matrix(parts["SCB"]), 1 / 127), (1, codes.shape[1]))
    return Scaled(recipe, integer_grid("int8", 8, WHOLE_LINE))


def _four_bits(parts: Parts) -> Tensor:
    kind = "nf4" if parts.has(f"{_STATE}nf4") else "fp4"
    parts.expect("bnb_4bit_quant_type", parts.config.text("bnb_4bit_quant_type"), kind)
    state = parse_json(small_values(parts[_STATE + kind]).tobytes())
    shape, size = checked_shape(state["shape"]), state["blocksize"]
    # Blocks run through the weights in C order, so all of them are one row here.
    scales, is_nested = _one_row(parts["weight.absmax"]), "nested_blocksize" in state
    parts.expect(
        "bnb_4bit_use_double_quant", parts.config.flag("bnb_4bit_use_double_quant"), is_nested
    )
    grid = grid_of_4_bits(kind, size)
    if is_nested:
        outer = _one_row(parts["weight.nested_absmax"])
        offsets = ArrayTensor(np.full(outer.shape, state["nested_offset"], np.float32))
        table = small_values(parts["weight.nested_quant_map"])
        scales = Scaled(
            Recipe(scales, outer, (1, state["nested_blocksize"]), table, offsets=offsets), grid
        )
        grid = replace(grid, of_tensor=2.0**-7)  # the widest gap between the scales' own codes
    codes = Unpacked(_one_row(parts["weight"]), 4, math.prod(shape), HIGH_FIRST)
    table = small_values(parts["weight.quant_map"])
    return in_shape(Scaled(Recipe(codes, scales, (1, size), table), grid), shape)


def grid_of_4_bits(kind: str, size: int) -> Grid:
    return Grid(kind, *_GAPS[kind], group=size, is_flat=True, bits=4, codes=Codes.NEAREST)


def _one_row(tensor: Tensor) -> Tensor:
    return views.reshape(tensor, (1, tensor.size))


SCHEME = Scheme("bitsandbytes", ("bitsandbytes",), (f"{_STATE}nf4", f"{_STATE}fp4", "SCB"), _decode)

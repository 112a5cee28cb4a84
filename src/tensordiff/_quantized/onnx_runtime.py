"""ONNX Runtime's quantized weights. The graph says which tensors go together."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from tensordiff._base.errors import FormatError
from tensordiff._model.dump import Node
from tensordiff._tensor import views
from tensordiff._tensor.grid import Codes, Grid, float8_grid, integer_grid
from tensordiff._tensor.tensor import Tensor, value_chunks

from . import bitsandbytes
from .along_axis import by_channel, in_blocks
from .onnx_operators import Use
from .packed import HIGH_FIRST, Unpacked
from .scaled import Recipe, Scaled, as_matrix, in_shape, times
from .scheme import Parts, small_values

# With reduce_range, the codes span just these. Nothing else in the file tells of it.
_REDUCED_RANGES = {"int8": (-64, 64), "uint8": (0, 127)}
_TRANSPOSED = "_Transposed"  # ends the name of a Gemm's weight, once that has become a MatMul
# MatMulBnb4 does not store bitsandbytes' code books.
_FP4 = np.array([0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4])
_NF4_BELOW_0 = (1, 0.6961928, 0.52507305, 0.39491749, 0.28444138, 0.18477343, 0.09105004)
_NF4_ABOVE_0 = (0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1)
_CODE_BOOKS = {
    "fp4": np.concatenate([_FP4, -_FP4]),
    "nf4": np.concatenate([np.negative(_NF4_BELOW_0), [0], _NF4_ABOVE_0]),
}


def decode(use: Use, parts: Parts) -> Tensor:
    parts.key = parts.stem + use.name
    weight, original = _weight(use, parts), use.name.removesuffix(_TRANSPOSED)
    if original != use.name and not (parts.has(original) or parts.has(f"{original}_quantized")):
        parts.key = parts.stem + original
        return views.transpose(weight)
    return weight


def _weight(use: Use, parts: Parts) -> Tensor:
    node, codes, scales = use.node, parts[use.codes], parts[use.scales]
    zeros = parts[use.zeros] if use.zeros else None
    if use.scale_of_input:  # it stays in the dump, as the scale of an activation
        if (factor := parts.look_at(use.scale_of_input)) is None:
            raise FormatError(f"it lacks the tensor {parts.stem}{use.scale_of_input}")
        scales = times(scales, small_values(factor).item())
    match node.operator:
        case "MatMulNBits":
            return _n_bits(node, codes, scales, zeros)
        case "MatMulBnb4":
            return _bnb4(node, codes, scales)
        case "DynamicQuantizeLSTM":
            return _lstm(codes, scales, zeros)
        case "GatherBlockQuantized" if codes.dtype == "uint8":
            return _packed_embedding(node, codes, scales, zeros)
    is_blocked = node.operator == "GatherBlockQuantized"
    if size := node.numbers.get("block_size", 128 if is_blocked else 0):
        return in_blocks(codes, scales, zeros, use.axis, size, _grid(codes, scales, size))
    return by_channel(codes, scales, zeros, use.axis, partial(_grid, codes, scales))


def _grid(codes: Tensor, scales: Tensor, group: int | None) -> Grid:
    element = codes.element_type
    if element.inexact:
        return float8_grid(f"fp{element.bits}", element.eps)
    if element.bits == 32:  # a bias, on the steps of its layer's inputs times those of its weights
        return Grid("int32", least=float(np.abs(small_values(scales)).max()))
    bits = 7 if _has_a_reduced_range(codes) else element.bits
    grid = integer_grid(f"int{bits}", bits, group)
    return replace(grid, codes=Codes.NEAREST) if bits > 4 else grid  # its GPTQ has 4 bits


def _has_a_reduced_range(codes: Tensor) -> bool:
    """Whether all codes lie in that range and reach an end of it. Most others show it at once."""
    if codes.dtype not in _REDUCED_RANGES:
        return False
    (low, high), is_reached = _REDUCED_RANGES[codes.dtype], False
    for chunk in value_chunks(codes):
        least, most = chunk.min(), chunk.max()
        if least < low or most > high:
            return False
        is_reached |= bool(least == low or most == high)
    return is_reached


def _lstm(codes: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    """Each direction's matrix is transposed. It has one scale, or one for each output."""
    turned = views.transpose(codes)
    rows = views.reshape(turned, (scales.size, codes.size // scales.size))
    if scales.size == turned.shape[0] * turned.shape[1]:
        weight = by_channel(rows, scales, zeros, 0, partial(_grid, codes, scales))
    else:
        weight = by_channel(rows, scales, zeros, 0, lambda _: _grid(codes, scales, None))
    return views.reshape(weight, turned.shape)


def _packed_embedding(node: Node, words: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    """GatherBlockQuantized on bytes, which are packed along the last axis as MatMulNBits' are."""
    bits, size = node.numbers.get("bits", 4), node.numbers.get("block_size", 128)
    shape = (*words.shape[:-1], words.shape[-1] * 8 // bits)
    codes, scales = Unpacked(as_matrix(words), bits, shape[-1]), as_matrix(scales)
    zeros = zeros and Unpacked(as_matrix(zeros), bits, scales.shape[1])
    recipe = Recipe(codes, scales, (1, size), zeros=zeros, shift=0 if zeros else 1 << bits - 1)
    return in_shape(Scaled(recipe, integer_grid(f"int{bits}", bits, size)), shape)


def _bnb4(node: Node, pairs: Tensor, peaks: Tensor) -> Tensor:
    inputs, outputs, size = (node.numbers[name] for name in ("K", "N", "block_size"))
    kind = ("fp4", "nf4")[node.numbers["quant_type"]]
    codes = Unpacked(_in_rows(1, pairs), 4, inputs * outputs, HIGH_FIRST)
    recipe = Recipe(codes, _in_rows(1, peaks), (1, size), _CODE_BOOKS[kind])
    grid = bitsandbytes.grid_of_4_bits(kind, size)
    return views.transpose(views.reshape(Scaled(recipe, grid), (outputs, inputs)))


def _n_bits(node: Node, words: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    inputs, outputs, size = (node.numbers[name] for name in ("K", "N", "block_size"))
    bits, blocks = node.numbers.get("bits", 4), -(-inputs // size)
    if any(node.inputs[4:5]):
        raise FormatError("MatMulNBits with a g_idx is not known")
    by_row = partial(_in_rows, outputs)
    codes = views.narrow(Unpacked(by_row(words), bits, blocks * size), 1, 0, inputs)
    if zeros is not None:
        zeros = Unpacked(by_row(zeros), bits, blocks) if zeros.dtype == "uint8" else by_row(zeros)
    shift = 1 << bits - 1 if zeros is None else 0
    recipe = Recipe(codes, by_row(scales), (1, size), zeros=zeros, shift=shift)
    return views.transpose(Scaled(recipe, integer_grid(f"int{bits}", bits, size)))


def _in_rows(rows: int, tensor: Tensor) -> Tensor:
    if tensor.size % rows:
        raise FormatError(f"a part of shape {list(tensor.shape)} does not have {rows} rows")
    return views.reshape(tensor, (rows, tensor.size // rows))

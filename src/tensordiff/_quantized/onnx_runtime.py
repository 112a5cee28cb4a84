"""ONNX Runtime's dynamic, QDQ and MatMulNBits weights. The graph says which tensors go together."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tensordiff._base.errors import FormatError
from tensordiff._model.dump import Node
from tensordiff._tensor import views
from tensordiff._tensor.grid import Grid, float8_grid, integer_grid
from tensordiff._tensor.tensor import Tensor

from .packed import Unpacked
from .scaled import Recipe, Scaled, group_of, in_shape
from .scheme import Parts, small_values

# Where an operator takes its weights, their scales and their zero points, and the scales' axis.
_INPUTS: dict[str, tuple[int, int | None, int, int]] = {
    "DequantizeLinear": (0, 1, 2, 1),
    "MatMulNBits": (1, 2, 3, 0),
    "MatMulInteger": (1, None, 3, -1),
    "ConvInteger": (1, None, 3, 0),
    "DynamicQuantizeMatMul": (1, 2, 3, -1),
    "MatMulIntegerToFloat": (1, 3, 5, -1),
    "QLinearMatMul": (3, 4, 5, -1),
    "QLinearConv": (3, 4, 5, 0),
}
_ADDED_ENDING = re.compile(r"_(quantized|Q\d|DQ_Q\d)$")


class Use(NamedTuple):
    """A weight as one operator takes it."""

    node: Node
    codes: str
    scales: str
    zeros: str
    axis: int

    @property
    def name(self) -> str:
        return _ADDED_ENDING.sub("", self.codes)


def uses(nodes: Sequence[Node], names: Sequence[str]) -> Iterator[Use]:
    """One for each of the file's tensors that holds codes."""
    left = dict.fromkeys(names)
    for node in nodes:
        if node.operator in _INPUTS:
            codes, scales, zeros, axis = _INPUTS[node.operator]
            inputs = [*node.inputs, *[""] * 6]
            if inputs[codes] in left:
                del left[inputs[codes]]
                by_name = f"{_ADDED_ENDING.sub('', inputs[codes])}_scale"
                scale = by_name if scales is None else inputs[scales]
                yield Use(node, inputs[codes], scale, inputs[zeros], node.numbers.get("axis", axis))
    for name in left:  # such as an embedding, which is gathered first and decoded after
        if nodes and (stem := name.removesuffix("_quantized")) != name and f"{stem}_scale" in left:
            yield Use(Node("", (), {}), name, f"{stem}_scale", f"{stem}_zero_point", 0)


def decode(use: Use, parts: Parts) -> Tensor:
    codes, scales, zeros = (
        parts[use.codes],
        parts[use.scales],
        parts[use.zeros] if use.zeros else None,
    )
    if use.node.operator == "MatMulNBits":
        return _n_bits(use.node, codes, scales, zeros)
    size, dimensions = use.node.numbers.get("block_size"), len(codes.shape)
    # The weights that share a scale are brought into one row.
    if size:
        is_turned = use.axis % dimensions == 0
    else:
        is_turned = scales.size > 1 and dimensions > 1 and use.axis % dimensions != 0
    if (size or is_turned) and dimensions != 2:
        raise FormatError(f"scales along axis {use.axis} of {dimensions} axes are not known")
    turned = views.transpose(codes) if is_turned else codes
    rows = turned.shape[0] if size or scales.size > 1 or dimensions > 1 else 1
    matrix = in_shape(turned, (rows, codes.size // rows))
    block = (1, size) if size else (rows // scales.size, matrix.shape[1])

    def as_cells(part: Tensor) -> Tensor:
        if not size:
            return views.reshape(part, (part.size, 1))
        return views.transpose(part) if is_turned else part

    recipe = Recipe(matrix, as_cells(scales), block, zeros=zeros and as_cells(zeros))
    weight = in_shape(Scaled(recipe, _grid(codes, scales, block)), turned.shape)
    return views.transpose(weight) if is_turned else weight


def _grid(codes: Tensor, scales: Tensor, block: tuple[int, int]) -> Grid:
    element = codes.element_type
    if element.inexact:
        return float8_grid(f"fp{element.bits}", element.eps)
    if element.bits == 32:  # a bias, on the steps of its layer's inputs times those of its weights
        return Grid("int32", least=float(np.abs(small_values(scales)).max()))
    grid = integer_grid(f"int{element.bits}", element.bits, group_of(block))
    # With reduce_range, it leaves one bit unused. Nothing in the file says so.
    return replace(grid, of_group=1.5 * grid.of_group) if element.bits == 8 else grid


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

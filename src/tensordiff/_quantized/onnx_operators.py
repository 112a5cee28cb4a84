"""Which inputs of ONNX Runtime's quantized operators are codes, scales and zero points."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from tensordiff._model.dump import Addition, Node


class _Operand(NamedTuple):
    """Places among a node's inputs. An output has no codes there."""

    codes: int | None
    scales: int | None
    zeros: int | None
    axis: int = -1  # along which the scales lie, unless the node says


_FIRST, _SECOND = _Operand(0, 1, 2), _Operand(3, 4, 5)
_UNARY = (_FIRST, _Operand(None, 3, 4))
_BINARY = (_FIRST, _SECOND, _Operand(None, 6, 7))
_OPERANDS: dict[str, tuple[_Operand, ...]] = {
    "QuantizeLinear": (_Operand(None, 1, 2),),
    "DequantizeLinear": (_Operand(0, 1, 2, axis=1),),
    "MatMulNBits": (_Operand(1, 2, 3),),
    "MatMulBnb4": (_Operand(1, 2, None),),
    "GatherBlockQuantized": (_Operand(0, 2, 3, axis=1),),
    "MatMulInteger": (_Operand(0, None, 2, axis=0), _Operand(1, None, 3)),
    "ConvInteger": (_Operand(0, None, 2), _Operand(1, None, 3, axis=0)),
    "DynamicQuantizeMatMul": (_Operand(1, 2, 3),),
    "DynamicQuantizeLSTM": (_Operand(1, 8, 9), _Operand(2, 10, 11)),
    "MatMulIntegerToFloat": (_Operand(0, 2, 4), _Operand(1, 3, 5)),
    "QAttention": (_Operand(0, 3, 6), _Operand(1, 4, 7)),
    "QEmbedLayerNormalization": tuple(_Operand(at, at + 6, at + 11) for at in range(2, 7)),
    "QGemm": (_FIRST, _SECOND, _Operand(None, 7, 8)),
    "QLinearConv": (_FIRST, _SECOND._replace(axis=0), _Operand(None, 6, 7)),
    "QLinearWhere": (_Operand(1, 2, 3), _Operand(4, 5, 6), _Operand(None, 7, 8)),
    **dict.fromkeys(("QLinearMatMul", "QLinearAdd", "QLinearMul"), _BINARY),
    **dict.fromkeys(("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax"), _UNARY),
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool"), _UNARY),
    "QLinearReduceMean": _UNARY,
}
# Where a bias is. It has no scales of its own, and lies on those of the first two operands.
_BIASES = {"QLinearConv": 8, "QGemm": 6}
_ADDED_ENDING = re.compile(r"_(quantized|Q\d|DQ_Q\d|Bnb4)$")
_SHAPE_OF_A_BIAS = "_bias_reshape_shape"  # for the Add that follows a ConvInteger


class Use(NamedTuple):
    """A weight as one operator takes it."""

    node: Node
    codes: str
    scales: str
    zeros: str
    axis: int
    scale_of_input: str = ""  # of a bias: it multiplies the scales

    @property
    def name(self) -> str:
        return _ADDED_ENDING.sub("", self.codes)


def uses(nodes: Sequence[Node], names: Collection[str]) -> Iterator[Use]:
    """One for each of the file's tensors that holds codes."""
    left, of_nodes = dict.fromkeys(names), [use for node in nodes for use in _uses_of(node)]
    for use in of_nodes:
        if use.codes in left:
            del left[use.codes]
            yield use
    # Some codes, such as an embedding's, are gathered or reshaped before a node decodes them.
    by_scales = {use.scales: use for use in of_nodes}
    for name in left:
        stem = name.removesuffix("_quantized")
        if stem != name and (later := by_scales.get(f"{stem}_scale")) and later.scales in names:
            yield Use(Node("", (), {}), name, later.scales, later.zeros, axis=0)


def additions(nodes: Sequence[Node], names: Collection[str]) -> dict[str, Addition]:
    """The file's tensors that a quantizing node takes for a scale or a zero point."""
    found = {}
    for node in nodes:
        for operand in _operands_of(node):
            found[_input(node, operand.scales)] = Addition.SCALE
            found[_input(node, operand.zeros)] = Addition.ZERO_POINT
    if any(node.operator == "ConvInteger" for node in nodes):
        found |= {name: Addition.SHAPE for name in names if name.endswith(_SHAPE_OF_A_BIAS)}
    return {name: kind for name, kind in found.items() if name and name in names}


def _operands_of(node: Node) -> Sequence[_Operand]:
    if node.operator == "QLinearConcat":
        joined = (_Operand(at, at + 1, at + 2) for at in range(2, len(node.inputs), 3))
        return _Operand(None, 0, 1), *joined
    return _OPERANDS.get(node.operator, ())


def _input(node: Node, place: int | None) -> str:
    return "" if place is None or place >= len(node.inputs) else node.inputs[place]


def _uses_of(node: Node) -> Iterator[Use]:
    for operand in _operands_of(node):
        if codes := _input(node, operand.codes):
            # The integer operators leave the scale to a Mul that follows.
            scales = _input(node, operand.scales) or f"{_ADDED_ENDING.sub('', codes)}_scale"
            yield Use(node, codes, scales, _input(node, operand.zeros), _axis(node, operand))
    if bias := _input(node, _BIASES.get(node.operator)):
        yield Use(node, bias, _input(node, _SECOND.scales), "", -1, _input(node, _FIRST.scales))


def _axis(node: Node, operand: _Operand) -> int:
    if node.operator == "QGemm" and node.numbers.get("transB"):
        return 0
    name = "axis" if node.operator == "DequantizeLinear" else "quantize_axis"
    return node.numbers.get(name, operand.axis)

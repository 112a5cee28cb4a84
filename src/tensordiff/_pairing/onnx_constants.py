"""The scalars and shapes that an ONNX graph holds as constants are code, not weights."""

from __future__ import annotations

from dataclasses import replace

from tensordiff._model.dump import Dump, Item
from tensordiff._outcome.notices import LeftOut, Staged
from tensordiff._tensor.tensor import Tensor

from .members import Member, Sides
from .request import Request

_LONGEST_SHAPE = 8


def leave_out_constants(sides: Sides, request: Request) -> Staged[Sides]:
    """Only against another format, and only those that nothing has paired with."""
    graphs = [_graphs_of(dump) for dump in request[:2]]
    if not (request.options.auto_pair or request.options.dequantize) or bool(graphs[0]) == bool(
        graphs[1]
    ):
        return Staged(sides)
    name, own, other = (
        ("expected", sides.expected, sides.actual)
        if graphs[0]
        else ("actual", sides.actual, sides.expected)
    )
    files = graphs[0] or graphs[1]
    kept = {
        key: member
        for key, member in own.items()
        if key in other or not _is_constant(member, files)
    }
    count = len(own) - len(kept)
    sides = replace(sides, expected=kept) if name == "expected" else replace(sides, actual=kept)
    return Staged(
        sides, [LeftOut("scalar and shape constants of the ONNX graph", count)] if count else []
    )


def _graphs_of(dump: Dump) -> set[str]:
    return {name for name, file in dump.files.items() if file.format == "ONNX model"}


def _is_constant(member: Member, files: set[str]) -> bool:
    if not (isinstance(member, Item) and member.file in files and isinstance(member.leaf, Tensor)):
        return False
    tensor = member.leaf
    is_shape = tensor.element_type.kind == "int" and len(tensor.shape) == 1
    return tensor.size <= (_LONGEST_SHAPE if is_shape else 1)

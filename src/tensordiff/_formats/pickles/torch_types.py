"""torch's element types and compound tensors, described the same from a file or from memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensordiff._model.dump import Annotated, Symbol
from tensordiff._tensor import dtypes
from tensordiff._tensor.dtypes import DType
from tensordiff._tensor.tensor import HollowTensor

PACKED_FLOAT4 = "float4_e2m1fn_x2"
# Types whose elements are opaque or quantized are compared as the integers that hold them.
_AS_INTEGERS = {
    "qint8": "int8",
    "quint8": "uint8",
    "qint32": "int32",
    "bits16": "uint16",
    **dict.fromkeys(("bits8", "bits1x8", "bits2x4", "bits4x2", "quint4x2", "quint2x4"), "uint8"),
    **{f"{sign}int{bits}": f"{sign}int8" for sign in ("", "u") for bits in range(1, 8)},
}


def element_type(name: str) -> DType:
    name = name.removeprefix("torch.")
    return dtypes.named("uint8" if name == PACKED_FLOAT4 else _AS_INTEGERS.get(name, name))


def meta_tensor(shape: Sequence[int], dtype: str) -> HollowTensor:
    why = "a meta tensor holds no data; --structure-only compares shapes and dtypes alone"
    return HollowTensor(shape, element_type(dtype), why)


class ShardedTensor(HollowTensor):
    """One rank's pieces, each with its first index."""

    def __init__(self, shape: Sequence[int], element: DType, pieces: list[Any], world: int) -> None:
        super().__init__(shape, element, "a ShardedTensor is one rank's part; give --consolidate")
        self.pieces, self.world = pieces, world


def sparse_parts(layout: str, size: Any, *arrays: Any) -> Annotated:
    names = ("indices",) if len(arrays) == 2 else ("compressed_indices", "plain_indices")
    parts = dict(zip((*names, "values"), arrays, strict=True))
    return Annotated({"layout": Symbol(layout), "size": size, **parts}, {}, "sparse tensor")


def quantized_parts(codes: Any, scale: Any, zero_point: Any, axis: Any = None) -> Annotated:
    parts = {"int_repr": codes, "scale": scale, "zero_point": zero_point}
    return Annotated(parts if axis is None else parts | {"axis": axis}, {}, "quantized tensor")


def nested_parts(*arrays: Any) -> Annotated:
    names = ("values", "sizes", "strides", "offsets")
    return Annotated(dict(zip(names, arrays, strict=True)), {}, "nested tensor")


def jagged_parts(values: Any, offsets: Any, lengths: Any, ragged_axis: Any) -> Annotated:
    parts = {"values": values, "offsets": offsets, "lengths": lengths, "ragged_axis": ragged_axis}
    return Annotated(parts, {}, "jagged tensor")


def wrapper_parts(kind: str, size: Any, dtype: Any, fields: dict[Any, Any]) -> Annotated:
    """A tensor subclass that keeps all its data in attributes."""
    parts = {"size": size, "dtype": dtype} | fields
    return Annotated(parts, {"__class__": Symbol(kind)}, kind.rpartition(".")[2])

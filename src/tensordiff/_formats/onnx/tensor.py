"""One ONNX TensorProto. Raw and external data stay lazy; onnx decodes the varint fields."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from tensordiff._base.errors import DetachedFileError, FormatError, cause_of
from tensordiff._model.dump import Fault, Leaf, Symbol
from tensordiff._tensor import dtypes
from tensordiff._tensor.boxes import Shape
from tensordiff._tensor.dtypes import Array, DType
from tensordiff._tensor.source import Source, Window
from tensordiff._tensor.tensor import StoredTensor, Tensor

from .protobuf import BYTES, VARINT, Field, Wire

_STRING = 8
_TYPE_NAMES = """
    float32 uint8 int8 uint16 int16 int32 int64 object bool float16 float64 uint32 uint64
    complex64 complex128 bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz
    uint4 int4 float4_e2m1fn float8_e8m0fnu uint2 int2 float6_e2m3fn float6_e3m2fn
"""
_TYPES = dict(enumerate(_TYPE_NAMES.split(), start=1))
DIMS, DATA_TYPE, SEGMENT, NAME, RAW, EXTERNAL, LOCATION = 1, 2, 3, 8, 9, 13, 14
_FLOAT_FIELDS = {"float32": 4, "complex64": 4, "float64": 10, "complex128": 10}
_TYPED_FIELDS = (4, 5, 6, 7, 10, 11)


def read_tensor(wire: Wire, message: Field, claims: list[str]) -> tuple[str, Leaf]:
    """The tensor's name and data. Files of external data are added to `claims`."""
    fields = wire.grouped(message)
    name = wire.text(fields.get(NAME))
    code = fields[DATA_TYPE][-1] if DATA_TYPE in fields else None
    if name and code and code.wire_type == VARINT and code.value > len(_TYPES):
        return name, Fault(f"{name} has the element type {code.value}, which is unknown")
    if code is None or code.wire_type != VARINT or code.value not in _TYPES or SEGMENT in fields:
        raise FormatError("not an ONNX tensor: it has no known element type")
    shape = tuple(wire.integers(fields.get(DIMS)))
    is_text = code.value == _STRING
    element = dtypes.from_numpy(np.dtype("O")) if is_text else dtypes.named(_TYPES[code.value])
    if not is_text and LOCATION in fields and fields[LOCATION][-1].value == 1:
        return name, _external(wire, fields.get(EXTERNAL, []), shape, element, claims)
    raw = fields.get(RAW) or fields.get(_FLOAT_FIELDS.get(element.name, 0), [])
    if not is_text and len(raw) == 1 and raw[0].wire_type == BYTES:
        payload = Window(wire.source, raw[0].start, raw[0].stop - raw[0].start)
        return name, _filling(payload, shape, element)
    tensor = _Decoded(
        Window(wire.source, message.start, message.stop - message.start), shape, element
    )
    held = sum(f.stop - f.start + 1 for number in _TYPED_FIELDS for f in fields.get(number, ()))
    if tensor.size * min(element.bits, 8) > 8 * held:
        raise FormatError(
            f"cut short or damaged: tensor {name!r} has too little data for its shape"
        )
    return name, tensor


def _filling(payload: Source, shape: Shape, element: DType) -> Tensor:
    tensor = StoredTensor(payload, 0, shape, element)
    if tensor.nbytes != payload.size:
        raise FormatError(f"{payload.size:,} bytes do not fit {element.name} {list(shape)}")
    return tensor


def _external(
    wire: Wire, entries: list[Field], shape: Shape, element: DType, claims: list[str]
) -> Tensor | Symbol:
    pairs = (wire.grouped(entry) for entry in entries)
    given = {wire.text(pair.get(1)): wire.text(pair.get(2)) for pair in pairs}
    try:
        data = wire.source.sibling(given.get("location", ""))
    except DetachedFileError:
        return Symbol(f"<{element.name} {list(shape)} in {given['location']}>")
    claims.append(given["location"])
    offset = int(given.get("offset") or 0)
    try:
        if not given.get("length"):
            return StoredTensor(data, offset, shape, element)
        return _filling(Window(data, offset, int(given["length"])), shape, element)
    except FormatError as error:
        raise FormatError(f"its data file {given['location']}: {error}") from None


class _Decoded(Tensor):
    """Varints have no fixed width, so such a tensor is decoded whole."""

    def __init__(self, message: Source, shape: Shape, element: DType) -> None:
        super().__init__(shape, element)
        self._message = message

    def read(self, start: int, stop: int) -> Array:
        if not self.size:
            return np.empty(0, self.element_type.storage)
        return _decode(self._message, self.element_type)[start:stop]


@lru_cache(maxsize=2)
def _decode(message: Source, element: DType) -> Array:
    import onnx

    try:
        proto = onnx.TensorProto.FromString(message.read(0, message.size))
        if proto.data_type == _STRING:
            texts = [text.decode(errors="surrogateescape") for text in proto.string_data]
            return np.array(texts, object).reshape(tuple(proto.dims)).ravel()
        return onnx.numpy_helper.to_array(proto).ravel().view(element.storage)
    except Exception as error:
        raise FormatError(f"{message.name}: a tensor is damaged: {cause_of(error)}") from None

"""NumPy arrays and scalars inside pickles. Their data is inline, so they are not lazy."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np

from tensordiff._base import limits
from tensordiff._base.errors import FormatError
from tensordiff._model.dump import Annotated
from tensordiff._model.nest import empty_objects, plain_scalar
from tensordiff._tensor import dtypes, views
from tensordiff._tensor.source import Source
from tensordiff._tensor.tensor import ArrayTensor, StoredTensor, checked_shape

from .interpreter import Builder, Interpreter
from .machine import JOBLIB_ARRAY, Call, Global, load


def _dtype(pickled: Any, depth: int = 0) -> np.dtype[Any]:
    if isinstance(pickled, Call) and pickled.name.endswith("._convert_to_stringdtype_kwargs"):
        return np.dtype("T")
    if not isinstance(pickled, Call) or pickled.name != "numpy.dtype" or depth > 8:
        raise FormatError("a pickled array has no usable dtype")
    code, (_, order, subarray, names, fields, itemsize, *rest) = pickled.args[0], pickled.state
    if isinstance(code, Global) and code.name.startswith("ml_dtypes."):
        element = dtypes.named(code.name.partition(".")[2])
        return element.typed(np.empty(0, element.storage)).dtype
    if code == Global("numpy.record"):
        code = "V"
    if not isinstance(code, str) or not re.fullmatch(r"[a-zA-Z]\d*", code):
        raise FormatError("a pickled array has an unknown dtype")
    if subarray:
        return np.dtype((_dtype(subarray[0], depth + 1), checked_shape(subarray[1])))
    if names:
        if len(names) ** (depth + 1) > limits.SHARING_FREE_NODES:
            raise FormatError("a pickled dtype has too many fields")
        formats = [_dtype(fields[name][0], depth + 1) for name in names]
        offsets = [fields[name][1] for name in names]
        layout = {"names": names, "formats": formats, "offsets": offsets, "itemsize": itemsize}
        return np.dtype(layout)  # type: ignore[call-overload]
    if code[0] in "mM":
        unit, count = rest[-1][1][:2]
        unit = unit.args[0] if isinstance(unit, Call) else unit
        unit = unit.decode() if isinstance(unit, bytes) else unit
        code += "" if unit == "generic" else f"[{count:d}{unit:s}]"
    return np.dtype("O" if code[0] == "O" else f"{order:s}{code}")


def _array(pickle: Interpreter, shape: Any, dtype: Any, fortran: Any, data: Any) -> Any:
    shape, dtype = checked_shape(shape), _dtype(dtype)
    if not dtype.hasobject:
        flat = np.frombuffer(pickle.octets(data), dtype) if dtype.itemsize else np.empty(0, dtype)
        return ArrayTensor(flat.reshape(shape, order="F" if fortran else "C"))
    if not isinstance(data, list) or len(data) != math.prod(shape):
        raise FormatError("a pickled object array does not fit its shape")
    if dtype.kind == "T" and all(type(text) is str for text in data):
        return ArrayTensor(np.array(data, dtype).reshape(shape))
    if not data:
        return empty_objects(shape)
    for extent in reversed(shape):
        data = [data[start : start + extent] for start in range(0, len(data), extent)]
    return pickle.simplify(data[0])


def _reconstruct(pickle: Interpreter, call: Call) -> Any:
    return _array(pickle, *call.state[-4:])


def _masked(pickle: Interpreter, call: Call) -> Any:
    """As one in memory is taken: its values with the masked ones filled, and its mask."""
    _, shape, dtype, fortran, raw, raw_mask, fill = call.state
    data, element = _array(pickle, shape, dtype, fortran, raw), _dtype(dtype)
    mask = np.frombuffer(pickle.octets(raw_mask), np.ma.make_mask_descr(element))
    mask = mask.reshape(shape, order="F" if fortran else "C")
    if isinstance(data, ArrayTensor):
        given: Any = pickle.simplify(fill)
        fill_value: Any = given.numpy() if isinstance(given, ArrayTensor) else given
        data = ArrayTensor(np.ma.array(data.numpy(), mask=mask, fill_value=fill_value).filled())
    return {"data": data, "mask": ArrayTensor(mask)}


def _from_dill(pickle: Interpreter, call: Call) -> Any:
    _, _, state, *rest = call.args
    array = _array(pickle, *state[-4:])
    return Annotated(array, pickle.mapping(rest[0]), "array") if rest and rest[0] else array


def _from_buffer(pickle: Interpreter, call: Call) -> Any:
    data, dtype, shape, order, *axes = call.args
    if order != "K":
        return _array(pickle, shape, dtype, order == "F", data)
    stored = _array(pickle, shape, dtype, False, data)
    return ArrayTensor(stored.numpy().transpose(axes[0]))


def _scalar(pickle: Interpreter, call: Call) -> Any:
    dtype = _dtype(call.args[0])
    if dtype.hasobject:
        return pickle.simplify(call.args[1])
    data = pickle.octets(call.args[1])
    return plain_scalar(np.frombuffer(data, dtype)[0]) if dtype.itemsize else ""


def take_joblib_array(source: Source, call: Call, offset: int) -> int:
    """Makes the array that starts there the call's argument."""
    fields = call.state
    shape, dtype = checked_shape(fields["shape"]), _dtype(fields["dtype"])
    if dtype.hasobject:
        array, end = load(source, offset)
    else:
        if fields.get("numpy_array_alignment_bytes") is not None:
            offset += 1 + source.read(offset, 1)[0]
        is_fortran = fields["order"] == "F"
        stored = StoredTensor(
            source,
            offset,
            shape[::-1] if is_fortran else shape,
            dtype,
            big_endian=not dtype.isnative,
        )
        array, end = views.reverse_axes(stored) if is_fortran else stored, offset + stored.nbytes
    call.args = (array,)
    return end


BUILDERS: dict[str, Builder] = {
    JOBLIB_ARRAY: lambda pickle, call: pickle.simplify(call.args[0]),
    "numpy.core.multiarray._reconstruct": _reconstruct,
    "numpy.core._internal._reconstruct": _reconstruct,
    "numpy.ma.core._mareconstruct": _masked,
    "dill._dill._create_array": _from_dill,
    "dill.dill._create_array": _from_dill,
    "numpy.core.numeric._frombuffer": _from_buffer,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.dtype": lambda pickle, call: dtypes.from_numpy(_dtype(call)).name,
}

"""torch's storages and `_rebuild_*` functions, as lazy tensors."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tensordiff._base.errors import FormatError
from tensordiff._base.records import NamedTuple
from tensordiff._model.dump import Annotated
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._tensor.dtypes import Array, DType
from tensordiff._tensor.source import BytesSource, Source, Window
from tensordiff._tensor.tensor import HollowTensor, StoredTensor, Tensor, checked_shape
from tensordiff._tensor.views import Mapped, View

from . import machine, torch_types
from .interpreter import Builder, Interpreter
from .machine import PERSISTENT_ID, Call, Global, fields_of

_STORAGE_TYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Untyped": "uint8",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}


class Storage(NamedTuple):
    source: Source
    dtype: str
    big_endian: bool = False

    def elements(self, dtype: str | None = None) -> Tensor:
        element = torch_types.element_type(dtype or self.dtype)
        count = self.source.size * 8 // element.bits
        return StoredTensor(self.source, 0, (count,), element, big_endian=self.big_endian)


def describe_storage(identity: Any) -> tuple[str, str, int]:
    """The key, dtype and size in bytes that a persistent id gives."""
    match identity:
        case ("storage", Global(name), str(key) | int(key), _, int(count), *_):
            kind = name.rpartition(".")[2].removesuffix("Storage")
            dtype = _STORAGE_TYPES.get(kind, kind.lower())
            return str(key), dtype, count * torch_types.element_type(dtype).bits // 8
    raise FormatError("it refers to an object that is not a tensor's storage")


def read_legacy(source: Source) -> tuple[Any, Callable[[Any], Storage]]:
    """The object in a stream of five pickles, and a resolver for the storages that follow."""
    offset, parts = 0, []
    identities: list[Any] = []
    for _ in range(5):
        part, offset = machine.load(source, offset, identities)
        parts.append(part)
    sizes = {}
    for identity in identities:
        if identity[0] != "module":
            key, _, sizes[key] = describe_storage(identity)
    windows = {}
    for key in parts[4]:
        windows[key] = Window(source, offset + 8, sizes[key])  # after its element count
        offset += 8 + sizes[key]
    if offset < source.size:
        raise FormatError(
            f"{source.size - offset:,} bytes follow it (several objects saved to one file?)"
        )

    def resolve(identity: Any) -> Storage:
        key, dtype, _ = describe_storage(identity)
        window = windows[key]
        if len(identity) > 5 and identity[5]:
            _, start, count = identity[5]
            width = torch_types.element_type(dtype).bits // 8
            window = Window(window, _whole(start) * width, _whole(count) * width)
        return Storage(window, dtype)

    return parts[3], resolve


def _whole(number: Any) -> int:
    if type(number) is not int:
        raise FormatError("an offset is not a whole number")
    return number


def _storage(pickle: Interpreter, reference: Any) -> Storage:
    match reference:
        case Call(name="torch.storage._load_from_bytes", args=(data,)):
            # Plain `pickle.dump` writes a storage as a legacy file of its own.
            inner, resolve = read_legacy(BytesSource(pickle.octets(data)))
            return resolve(inner.args[0])
        case Call(name="<persistent id>", args=(identity,)) if pickle.resolve:
            return pickle.resolve(identity)
    raise FormatError("it refers to tensor data that is not in the file")


def _bare_storage(pickle: Interpreter, call: Call) -> Any:
    match call.args:
        case (
            ("reduce_package", _, Global(function), tuple(args)),
        ):  # an object of a torch.package
            return pickle.simplify(Call(function, args))
    return _storage(pickle, call).elements()


def _view(storage: Storage, offset: Any, size: Any, stride: Any, dtype: str | None = None) -> View:
    return View(storage.elements(dtype), checked_shape(_extents(size)), _extents(stride), offset)


def _extents(value: Any) -> Any:
    return value.args[0] if isinstance(value, Call) and value.name == "torch.Size" else value


def _tensor(pickle: Interpreter, call: Call) -> Tensor:
    reference, offset, size, stride, *rest = call.args
    storage = _storage(pickle, reference)
    dtype = rest.pop(2).name if call.name.endswith("v3") else None
    tensor: Tensor = _view(storage, offset, size, stride, dtype)
    if dtype == f"torch.{torch_types.PACKED_FLOAT4}":
        return Float4Pairs(tensor)
    for flag, is_set in ((rest[2] or {}) if len(rest) > 2 else {}).items():
        if flag not in ("conj", "neg"):
            raise FormatError("a tensor has an unknown flag")
        if is_set:
            tensor = Mapped(partial(_flip_signs, tensor.element_type, flag == "conj"), tensor)
    return tensor


def _flip_signs(element: DType, imaginary_only: bool, stored: Array) -> Array:
    if element.storage.kind != "u" or not element.inexact:
        return np.conjugate(stored) if imaginary_only else np.negative(stored)
    both_parts = element.kind == "complex" and not imaginary_only
    return stored ^ stored.dtype.type(1 << (element.bits - 1) | both_parts << 15)


class Float4Pairs(Tensor):
    """Two values a byte, counted singly as safetensors does."""

    def __init__(self, packed: Tensor) -> None:
        *outer, last = packed.shape or (1,)
        super().__init__((*outer, 2 * last), "float4_e2m1fn")
        self._packed = packed

    def read(self, start: int, stop: int) -> Array:
        pairs = self._packed.read(start // 2, (stop + 1) // 2)
        return np.stack([pairs & 15, pairs >> 4], axis=1).ravel()[start % 2 :][: stop - start]


def _with_attributes(pickle: Interpreter, tensor: Any, state: Any) -> Any:
    attributes = pickle.mapping(fields_of(state))
    return Annotated(tensor, attributes, "tensor") if attributes else tensor


def _parameter(pickle: Interpreter, call: Call) -> Any:
    state = call.args[3] if len(call.args) > 3 else None
    return _with_attributes(pickle, pickle.simplify(call.args[0]), state)


def _subclass(pickle: Interpreter, call: Call) -> Any:
    function, kind, args, state = call.args
    if not function.name.endswith("_rebuild_wrapper_subclass"):
        return _with_attributes(pickle, pickle.simplify(Call(function.name, args)), state)
    if kind.name.endswith(".ShardedTensor"):
        return _sharded(pickle, args, state)
    # A wrapper has no data of its own: its attributes are all there is.
    label, fields = kind.name.rpartition(".")[2], pickle.mapping(fields_of(state))
    if not any(isinstance(field, Tensor | Annotated) for field in fields.values()):
        return _wrapper(pickle, Call(function.name, args))
    if label == "DTensor":
        pickle.notices.append(
            Notice(Code.ONE_SHARD, "a DTensor holds one rank's shard; only that shard is compared")
        )
    size, dtype = pickle.simplify(args[2]), pickle.simplify(args[1])
    return torch_types.wrapper_parts(kind.name, size, dtype, fields)


def _sharded(pickle: Interpreter, args: Any, state: Any) -> Tensor:
    shards, _, group, *_ = state
    pieces = []
    for fields in (fields_of(shard.state) for shard in shards):
        corner = fields_of(fields["metadata"].state)["shard_offsets"]
        pieces.append((checked_shape(corner), pickle.simplify(fields["tensor"])))
    pickle.notices.append(Notice(Code.ONE_SHARD, "a ShardedTensor holds one rank's shard"))
    element, world = (
        torch_types.element_type(args[1].name),
        fields_of(group.state)["local_world_size"],
    )
    return torch_types.ShardedTensor(_extents(args[2]), element, pieces, world)


def _wrapper(pickle: Interpreter, call: Call) -> Tensor:
    kind, dtype, size = call.args[:3]
    element = torch_types.element_type(dtype.name)
    return HollowTensor(_extents(size), element, f"a {kind.name} was saved without its data")


def _sparse(pickle: Interpreter, call: Call) -> Any:
    layout, data = call.args
    name = layout.name if isinstance(layout, Global) else f"{layout.args[0]:s}"
    count = 2 if name.endswith("coo") else 3
    parts = [pickle.simplify(part) for part in data]
    return torch_types.sparse_parts(name, parts[count], *parts[:count])


def _quantized(pickle: Interpreter, call: Call) -> Any:
    reference, offset, size, stride, (_, *parameters) = call.args[:5]
    storage = _storage(pickle, reference)
    codes: Any
    if storage.dtype in ("quint4x2", "quint2x4"):
        codes = {"packed": storage.elements(), "size": pickle.simplify(size)}
    else:
        codes = _view(storage, offset, size, stride)
    return torch_types.quantized_parts(codes, *map(pickle.simplify, parameters))


def _jagged(pickle: Interpreter, call: Call) -> Any:
    given = call.args[0]
    names = ("values", "offsets", "lengths", "_ragged_idx")
    return torch_types.jagged_parts(*(pickle.simplify(given.get(name)) for name in names))


def _device_tensor(pickle: Interpreter, call: Call) -> Any:
    tensor, dtype = pickle.simplify(call.args[0]), call.args[1].name.removeprefix("torch.")
    if tensor.dtype != dtype:
        pickle.notices.append(
            Notice(Code.NOTE, f"a {dtype} device tensor is read as saved, in {tensor.dtype}")
        )
    return tensor


_REBUILDERS: dict[str, Builder] = {
    "tensor": _tensor,
    "tensor_v2": _tensor,
    "tensor_v3": _tensor,
    "parameter": _parameter,
    "parameter_with_state": _parameter,
    "wrapper_subclass": _wrapper,
    "sparse_tensor": _sparse,
    "qtensor": _quantized,
    "nested_tensor": lambda pickle, call: torch_types.nested_parts(*pickle.sequence(call.args)),
    "meta_tensor_no_storage": lambda pickle, call: torch_types.meta_tensor(
        _extents(call.args[1]), call.args[0].name
    ),
    "device_tensor_from_cpu_tensor": _device_tensor,
    "device_tensor_from_numpy": _device_tensor,
    "xla_tensor": _device_tensor,
}
BUILDERS: dict[str, Builder] = {
    PERSISTENT_ID: _bare_storage,
    "torch.storage._load_from_bytes": _bare_storage,
    **{f"torch._utils._rebuild_{name}": build for name, build in _REBUILDERS.items()},
    "torch._tensor._rebuild_from_type": _subclass,
    "torch._tensor._rebuild_from_type_v2": _subclass,
    "torch.nested._internal.nested_tensor._rebuild_njt": _jagged,
}

"""Tensors, arrays and nests of them that are already in memory."""

from __future__ import annotations

import copyreg
import hashlib
import sys
import threading
import weakref
from collections.abc import Mapping
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from tensordiff._base.errors import TensorDiffError, cause_of
from tensordiff._base.phrases import some
from tensordiff._conventions import harmless
from tensordiff._conventions.modules import MANGLING, SCRIPTED_CLASS
from tensordiff._model.dump import Annotated, Fault, Symbol
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.source import SLOW_SEEK
from tensordiff._tensor.tensor import ArrayTensor, Tensor

from . import torch_types
from .interpreter import Interpreter
from .machine import Call, Global
from .reading import BUILDERS
from .torch_tensors import Float4Pairs

# Pickle refuses these, and they say nothing of what a model computes.
_WITHOUT_CONTENTS = (type(threading.Lock()), type(threading.RLock()), weakref.ref)
_OF_A_WRAPPER = ("data", "value", "values", "array")  # where it holds the array that it stands for


class LiveObjects(Interpreter):
    """An object without a meaning of its own here is taken as pickle would save it."""

    def __init__(self, with_attributes: bool = True) -> None:
        super().__init__(BUILDERS)
        self._with_attributes = with_attributes
        self._is_inside_a_module = False

    def foreign(self, value: Any) -> Any:
        if isinstance(value, Call | Global):
            return super().foreign(value)
        try:
            return self._live(value)
        except TensorDiffError:
            raise
        except Exception as error:  # anything, from the object's own methods
            return Fault(f"cannot compare a {type(value).__name__}: {cause_of(error)}")

    def _live(self, value: Any) -> Any:
        # A torch object can only exist if its owner has imported torch.
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):
            return self._tensor(torch, value)
        if torch and isinstance(value, torch.nn.Module):
            return self._live_module(torch, value)
        if isinstance(value, Mapping):
            fields = (
                getattr(value, "__dict__", {}) if isinstance(value, dict) else _arrays_on(value)
            )
            extra = {
                name: field
                for name, field in fields.items()
                if name not in value and name != "_metadata" and field is not None
            }
            return self._described(self.mapping(value), extra, "dict")
        if isinstance(value, list | tuple):
            return self._described(self.sequence(value), _arrays_on(value), "list")
        if np.ma.isMaskedArray(value):
            return self.mapping({"data": value.filled(), "mask": np.ma.getmaskarray(value)})
        if hasattr(value, "__array__"):
            return self._described(self.simplify(np.asarray(value)), _arrays_on(value), "array")
        if isinstance(value, FunctionType) and value.__module__ == harmless.OBSERVING_HOOKS:
            return None
        if isinstance(value, FunctionType) and _is_anonymous(value):
            return self._function(value)
        if isinstance(value, _WITHOUT_CONTENTS):
            return Symbol(_name_of(type(value)))
        if hasattr(value, "__dlpack__"):
            return self.simplify(np.from_dlpack(value))
        return self.simplify(_as_pickled(value))

    def _live_module(self, torch: Any, module: Any) -> Any:
        """Its `state_dict()`, with the settings and other buffers that `torch.save` would keep."""
        if not self._with_attributes:
            state = module.state_dict()
            buffers = [name for name, _ in module.named_buffers() if name not in state]
            self._leave_out("buffers outside state_dict()", buffers)
            return self.mapping(state)
        if self._is_inside_a_module:
            return self._as_saved(torch, module)
        self._is_inside_a_module = True
        try:
            saved = self._as_saved(torch, module)
        finally:
            self._is_inside_a_module = False
        state = self.mapping(module.state_dict(keep_vars=True))
        if not isinstance(saved, Annotated):
            return Annotated(state, {"__class__": saved}, type(module).__name__)
        # A module may keep some of its tensors out of its state_dict, or put settings into it.
        held = set(map(id, state.values()))
        attributes = {key: leaf for key, leaf in saved.data.items() if id(leaf) not in held}
        attributes = {k: v for k, v in (saved.attributes | attributes).items() if k not in state}
        return Annotated(state, attributes, saved.label)

    def _as_saved(self, torch: Any, module: Any) -> Any:
        if isinstance(module, torch.jit.ScriptModule):
            return self._module(
                SCRIPTED_CLASS + module.original_name, _fields_of_scripted(torch, module)
            )
        kind = torch.nn.utils.parametrize.type_before_parametrizations(module)
        if kind is not type(module):  # with parametrizations, it refuses to be pickled
            return self._module(_name_of(kind), vars(module))
        return self.foreign(_as_pickled(module))

    def _function(self, function: FunctionType) -> Annotated:
        """A lambda or a closure has no name that says what it does, so its code stands for it."""
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        parts = {
            "code": Symbol(hashlib.sha256(_code_of(function.__code__).encode()).hexdigest()[:16]),
            **dict(zip(function.__code__.co_freevars, cells, strict=True)),
            "defaults": [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()],
        }
        return Annotated(self.mapping(parts), {}, "function")

    def _described(self, data: Any, fields: Mapping[str, Any], label: str) -> Any:
        if not self._with_attributes:
            self._leave_out(f"attributes of {label}s", list(fields))
            return data
        return Annotated(data, self.mapping(fields), label) if fields else data

    def _tensor(self, torch: Any, tensor: Any) -> Any:
        """With its attributes, as `torch.save` would keep them."""
        if tensor.is_nested or hasattr(tensor, "full_tensor"):  # their attributes are their parts
            return self.simplify(_from_torch(torch, tensor))
        if hasattr(tensor, "__tensor_flatten__"):
            size, dtype = self.sequence(tensor.shape), Symbol(tensor.dtype)
            return torch_types.wrapper_parts(
                _name_of(type(tensor)), size, dtype, self.mapping(vars(tensor))
            )
        # An engine hangs its loaders on each weight, and they lead to the whole engine.
        attributes = vars(tensor).items()
        fields = {k: v for k, v in attributes if not callable(v) or isinstance(v, torch.nn.Module)}
        self._leave_out(
            "methods of tensors", [name for name, _ in attributes if name not in fields]
        )
        return self._described(self.simplify(_from_torch(torch, tensor)), fields, "tensor")

    def _leave_out(self, what: str, names: list[str]) -> None:
        if names:
            text = f"{what} are left out: {some(names)}"
            self.notices.append(Notice(Code.ATTRIBUTES_LEFT_OUT, text))


def _arrays_on(value: Any) -> dict[str, Any]:
    """Those that were set on a container. Its private attributes are how it keeps its items."""
    return {
        name: held
        for name, held in getattr(value, "__dict__", {}).items()
        if hasattr(held, "__array__") and not name.startswith("_") and name not in _OF_A_WRAPPER
    }


def _fields_of_scripted(torch: Any, module: Any) -> dict[str, Any]:
    """Its settings live in C++, or are constants of its code."""
    settings = torch._C._jit_debug_module_iterators(module._c)["named_attributes"]
    children = dict(module.named_children())
    fields = {name: value for name, value in settings if name not in children}
    methods = (module._c._get_method(name) for name in module._c._method_names())
    code = "".join(method.code for method in methods)
    return fields | {"code": MANGLING.sub("", code), "_modules": children}


def _is_anonymous(function: Any) -> bool:
    return "<" in function.__qualname__ or bool(getattr(function, "__closure__", None))


def _code_of(code: CodeType) -> str:
    constants = (_code_of(c) if isinstance(c, CodeType) else repr(c) for c in code.co_consts)
    return repr((code.co_code, code.co_names, *constants))


def _as_pickled(value: Any) -> Any:
    if isinstance(value, type | FunctionType | BuiltinFunctionType):
        return Global(_name_of(value))
    if isinstance(value, ModuleType):
        return Global(value.__name__)
    reduce = copyreg.dispatch_table.get(type(value))
    reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return Symbol(value if type(value).__module__ == "torch" else reduced)
    parts: list[Any] = [*reduced, None, None, None]
    function, args, state, appended, items = parts[:5]
    if function.__name__ == "__newobj__":
        function, *args = args
    call = Call(_name_of(function), tuple(args))
    call.state, call.appended, call.items = state, list(appended or ()), dict(items or ())
    return call


def _name_of(function: Any) -> str:
    return f"{function.__module__}.{function.__qualname__}"


def _from_torch(torch: Any, tensor: Any) -> Any:
    tensor = tensor.detach()
    if tensor.is_meta:
        return torch_types.meta_tensor(tuple(tensor.shape), str(tensor.dtype))
    if tensor.layout == torch.jagged:
        parts = tensor.values(), tensor.offsets(), tensor.lengths(), tensor._ragged_idx
        return torch_types.jagged_parts(*parts)
    if tensor.is_nested:
        layout = tensor._nested_tensor_size(), tensor._nested_tensor_strides()
        offsets = tensor._nested_tensor_storage_offsets()
        return torch_types.nested_parts(tensor.values(), *layout, offsets)
    if tensor.layout != torch.strided:
        return _sparse(tensor)
    if tensor.is_quantized:
        if tensor.qscheme() == torch.per_tensor_affine:
            return torch_types.quantized_parts(
                tensor.int_repr(), tensor.q_scale(), tensor.q_zero_point()
            )
        scales, zeros = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        return torch_types.quantized_parts(
            tensor.int_repr(), scales, zeros, tensor.q_per_channel_axis()
        )
    if hasattr(tensor, "full_tensor"):
        return Fault("a DTensor holds one rank's shard; pass its full_tensor() or to_local()")
    if tensor.device.type != "cpu" and tensor.is_contiguous() and not tensor.is_complex():
        if not str(tensor.dtype).endswith(torch_types.PACKED_FLOAT4):
            return _OnDevice(tensor.resolve_neg())
    return _dense(torch, tensor.cpu().resolve_conj().resolve_neg())


class _OnDevice(Tensor):
    """Copied to the host a range at a time."""

    seek_cost = SLOW_SEEK

    def __init__(self, tensor: Any) -> None:
        super().__init__(tuple(tensor.shape), torch_types.element_type(str(tensor.dtype)))
        self._flat = tensor.view(-1)
        if tensor.is_cuda:  # other threads will read it, and on other streams
            sys.modules["torch"].cuda.current_stream(tensor.device).synchronize()

    def read(self, start: int, stop: int) -> Array:
        return _dense(sys.modules["torch"], self._flat[start:stop].cpu()).read(0, stop - start)


def _sparse(tensor: Any) -> Any:
    layout = str(tensor.layout)
    if layout.endswith("coo"):
        arrays = [tensor._indices(), tensor._values()]
    elif layout.endswith("r"):
        arrays = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    else:
        arrays = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return torch_types.sparse_parts(layout, list(tensor.shape), *arrays)


def _dense(torch: Any, tensor: Any) -> Tensor:
    element = torch_types.element_type(str(tensor.dtype))
    stored = ArrayTensor(tensor.view(getattr(torch, element.storage.name)).numpy(), element)
    return Float4Pairs(stored) if str(tensor.dtype).endswith(torch_types.PACKED_FLOAT4) else stored

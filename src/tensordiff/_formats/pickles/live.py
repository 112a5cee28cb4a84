"""Tensors, arrays and nests of them that are already in memory."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np

from tensordiff._base.errors import TensorDiffError, cause_of
from tensordiff._base.phrases import some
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


class LiveObjects(Interpreter):
    """An object without a meaning of its own here is taken as pickle would save it."""

    def __init__(self, with_attributes: bool = True) -> None:
        super().__init__(BUILDERS)
        self._with_attributes = with_attributes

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
            state = value.state_dict()
            buffers = (name for name, _ in value.named_buffers() if name not in state)
            self._leave_out("buffers outside state_dict()", buffers)
            self._leave_out("tensors that are plain attributes", _plain_tensors(torch, value))
            return self.mapping(state)
        if isinstance(value, Mapping):
            fields = getattr(value, "__dict__", {}) if isinstance(value, dict) else {}
            extra = (
                name
                for name, field in fields.items()
                if name not in value and name != "_metadata" and field is not None
            )
            self._leave_out("attributes of dicts", extra)
            return self.mapping(value)
        if isinstance(value, list | tuple):
            return self.sequence(value)
        if np.ma.isMaskedArray(value):
            return self.mapping({"data": value.filled(), "mask": np.ma.getmaskarray(value)})
        if isinstance(value, np.ndarray):
            names = getattr(value, "__dict__", {}) if type(value).__module__ != "numpy" else {}
            self._leave_out("attributes of arrays", names)
        if hasattr(value, "__array__"):
            return self.simplify(np.asarray(value))
        if hasattr(value, "__dlpack__"):
            return self.simplify(np.from_dlpack(value))
        return self.simplify(_as_pickled(value))

    def _tensor(self, torch: Any, tensor: Any) -> Any:
        """With its attributes, as `torch.save` would keep them."""
        if tensor.is_nested or hasattr(tensor, "full_tensor"):  # their attributes are their parts
            return self.simplify(_from_torch(torch, tensor))
        if hasattr(tensor, "__tensor_flatten__"):
            size, dtype = self.sequence(tensor.shape), Symbol(tensor.dtype)
            return torch_types.wrapper_parts(
                _name_of(type(tensor)), size, dtype, self.mapping(vars(tensor))
            )
        given = vars(tensor) if self._with_attributes else {}
        attributes = self.mapping({name: v for name, v in given.items() if not callable(v)})
        attributes = {name: v for name, v in attributes.items() if not isinstance(v, Fault)}
        others = [name for name in vars(tensor) if name not in attributes]
        self._leave_out("attributes of tensors", others, Code.ATTRIBUTES_LEFT_OUT)
        data = self.simplify(_from_torch(torch, tensor))
        return Annotated(data, attributes, "tensor") if attributes else data

    def _leave_out(self, what: str, names: Iterable[str], code: Code = Code.PARTLY_READ) -> None:
        if names := list(names):
            self.notices.append(Notice(code, f"{what} are left out: {some(names)}"))


def _plain_tensors(torch: Any, model: Any) -> Iterator[str]:
    """Those on a module or a parameter that `state_dict()` does not know of."""
    known = set(map(id, (*model.parameters(), *model.buffers())))
    for path, owner in (*model.named_modules(), *model.named_parameters()):
        for name, field in vars(owner).items():
            parts = field if isinstance(field, list | tuple) else [field]
            if any(isinstance(p, torch.Tensor | np.ndarray) and id(p) not in known for p in parts):
                yield f"{path}.{name}".removeprefix(".")


def _as_pickled(value: Any) -> Any:
    if isinstance(value, type | FunctionType | BuiltinFunctionType):
        return Global(_name_of(value))
    reduced = value.__reduce_ex__(4)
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
    if function.__name__ == "<lambda>" or getattr(function, "__closure__", None):
        raise TypeError("its name does not say what it does")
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
        arrays = [tensor._indices(), tensor.values()]
    elif layout.endswith("r"):
        arrays = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    else:
        arrays = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return torch_types.sparse_parts(layout, list(tensor.shape), *arrays)


def _dense(torch: Any, tensor: Any) -> Tensor:
    element = torch_types.element_type(str(tensor.dtype))
    stored = ArrayTensor(tensor.view(getattr(torch, element.storage.name)).numpy(), element)
    return Float4Pairs(stored) if str(tensor.dtype).endswith(torch_types.PACKED_FLOAT4) else stored

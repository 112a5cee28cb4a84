"""Tensors, arrays and nests of them that are already in memory."""

from __future__ import annotations

import dataclasses
import enum
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._core.dump import Annotated, Fault, Symbol
from .._core.errors import cause_of
from .._core.tensor import ArrayTensor, Tensor
from . import torch_types
from .nest import Simplifier
from .pickled_torch import Float4Pairs


class LiveObjects(Simplifier):
    def foreign(self, value: Any) -> Any:
        # A torch object can only exist if its owner has imported torch.
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):
            return self.simplify(_from_torch(torch, value))
        if torch and isinstance(value, torch.nn.Module):
            return self.mapping(value.state_dict())
        if isinstance(value, Mapping | list | tuple):
            return super().foreign(value)
        if isinstance(value, set | frozenset):
            return self.unordered(value)
        if np.ma.isMaskedArray(value):
            return self.mapping({"data": value.filled(), "mask": np.ma.getmaskarray(value)})
        if hasattr(value, "__array__") or hasattr(value, "__dlpack__"):
            return self._array(value)
        return self._object(value)

    def _array(self, value: Any) -> Any:
        try:
            if hasattr(value, "__array__"):
                return self.simplify(np.asarray(value))
            return self.simplify(np.from_dlpack(value))
        except (TypeError, ValueError, RuntimeError, BufferError) as error:
            return Fault(f"cannot read a {type(value).__name__}: {cause_of(error)}")

    def _object(self, value: Any) -> Any:
        kind = type(value)
        name = f"{kind.__module__}.{kind.__qualname__}"
        if isinstance(value, enum.Enum):
            return Symbol(f"{name}({value.value!r})")
        if name == "torch.device":
            args = (value.type,) if value.index is None else (value.type, value.index)
            return Symbol(f"{name}({', '.join(map(repr, args))})")
        if name in ("torch.dtype", "torch.layout"):
            return Symbol(value)
        bases: tuple[Any, ...] = (str, int, float, bytes)
        if base := next((base for base in bases if isinstance(value, base)), None):
            return base(value)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        else:
            fields = {} if callable(value) else getattr(value, "__dict__", {})
        if not fields:
            return super().foreign(value)
        return Annotated(self.mapping(fields), {"__class__": Symbol(name)}, kind.__name__)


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
    return _dense(torch, tensor.cpu().resolve_conj().resolve_neg())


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

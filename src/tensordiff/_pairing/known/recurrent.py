"""Keras's recurrent cells against torch's RNN, GRU and LSTM."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from tensordiff._conventions import keras, kernels
from tensordiff._model.dump import Item, origins_of
from tensordiff._pairing.members import Members
from tensordiff._tensor import dtypes, views
from tensordiff._tensor.dtypes import Array, DType
from tensordiff._tensor.tensor import Tensor

from .side import Side, laid_out


def cell_in_torch_terms(
    path: str, items: Sequence[Item], tensors: Sequence[Tensor]
) -> list[Members] | None:
    """What takes the place of each variable. None unless the layer is such a cell."""
    found = keras.CELL.fullmatch(path)
    if not found or len(tensors) not in (2, 3) or any(len(t.shape) != 2 for t in tensors[:2]):
        return None
    (units, width), biases = tensors[1].shape, tensors[2:]
    if any(tensor.shape[-1:] != (width,) for tensor in tensors):
        return None
    parts = [{"weight_ih": views.transpose(tensors[0])}, {"weight_hh": views.transpose(tensors[1])}]
    for bias in biases:
        if bias.shape == (2, width):
            parts.append({"bias_ih": views.select(bias, 0, 0), "bias_hh": views.select(bias, 0, 1)})
        else:
            parts.append({"bias": bias})

    def converted(item: Item, tensor: Tensor) -> Item:
        if width != kernels.GATES_OF_A_GRU * units or tensor.shape[0] != width:
            return laid_out(item, "as in torch's cell", tensor)
        order = views.block_order(width, keras.GRU_GATES_IN_TORCH_ORDER)
        return laid_out(item, "gates in torch's order", views.Reordered(tensor, 0, order))

    ending = "_l0_reverse" if found["direction"] == "backward" else "_l0"
    return [
        {found["module"] + name + ending: converted(item, tensor) for name, tensor in part.items()}
        for item, part in zip(items, parts, strict=True)
    ]


def as_single_cells(side: Side) -> None:
    """Gives torch's side a module for each layer, and one bias where Keras has only their sum."""
    tensors = side.tensors()
    named = {key: found for key in tensors if (found := kernels.TORCH_RECURRENT.fullmatch(key))}
    deep = {found["module"] for found in named.values() if found["layer"] not in (None, "0")}
    changes: dict[str, Members] = {}
    for key, found in named.items():
        module, name, item = found["module"], found["name"], side.item(key)
        input_bias, hidden_bias, hidden_weight = (
            module + each + key[found.end("name") :] for each in ("bias_ih", "bias_hh", "weight_hh")
        )
        if name.startswith("bias") and _are_summed(tensors, input_bias, hidden_bias, hidden_weight):
            if key == hidden_bias:
                changes[key] = {}
                continue
            both = [item, side.item(hidden_bias)]
            add = partial(_sum, tensors[key].element_type)
            item = item._replace(key=f"{item.key} + {both[1].key}", made_from=origins_of(both))
            total = views.Mapped(add, tensors[key], tensors[hidden_bias])
            name, item = "bias", laid_out(item, "summed, as Keras has them", total)
        if module in deep:
            module += f"{found['layer']}."
        changes[key] = {f"{module}{name}_l0{found['direction']}": item}
    side.rewrite(changes)


def _are_summed(tensors: dict[str, Tensor], *keys: str) -> bool:
    """A GRU's two biases act apart, so they cannot be."""
    first, second, weight = map(tensors.get, keys)
    if not (first and second and weight and len(weight.shape) == 2):
        return False
    is_a_gru = weight.shape[0] == kernels.GATES_OF_A_GRU * weight.shape[1]
    are_alike = (first.shape, first.dtype) == (second.shape, second.dtype)
    return are_alike and first.element_type.kind == "float" and not is_a_gru


def _sum(element: DType, first: Array, second: Array) -> Array:
    with np.errstate(all="ignore"):
        total = element.decode(first).astype(np.float64) + element.decode(second)
        return dtypes.encoded(total, element)

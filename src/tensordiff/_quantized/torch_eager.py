"""torch's own quantized tensors, as `quantize_dynamic` and `convert` leave them in a state dict."""

from __future__ import annotations

import re
from functools import partial

import numpy as np

from tensordiff._base.errors import FormatError
from tensordiff._model.dump import Addition
from tensordiff._tensor import dtypes, views
from tensordiff._tensor.grid import integer_grid
from tensordiff._tensor.tensor import ArrayTensor, Tensor

from .along_axis import by_channel
from .scheme import Parts, Scheme

_LINEAR = "_packed_params._packed_params/"  # then 0 for the weight, and 1 for the bias
_EMBEDDING = "_packed_params._packed_weight/"
_RECURRENT = re.compile(
    r"(?P<module>.*)_all_weight_values\.(?P<cell>\d+)\.param/__state__/0/4/(?P<half>[01])/"
    r"__state__/0/0/"
)


def _decode(parts: Parts) -> Tensor | None:
    place = parts.stem + "/" if parts.has("/int_repr") else parts.stem + f"{_LINEAR}0/"
    if parts.has("/int_repr"):
        weight = _quantized_tensor(parts)
    else:  # `dtype=torch.float16` saves the rounded weights as float32
        weight = views.recast(parts[f"{_LINEAR}0"], dtypes.named("float16"))
    parts.key = parts.stem
    if place.endswith(f"{_LINEAR}0/"):
        _unpack(parts, place.removesuffix(f"{_LINEAR}0/"), bias=f"{_LINEAR}1")
    elif place.endswith(_EMBEDDING):
        _unpack(parts, place.removesuffix(_EMBEDDING))
    elif found := _RECURRENT.fullmatch(place):
        _unpack_cell(parts, found["module"], int(found["cell"]), int(found["half"]))
    elif place.endswith(("/weight/", ".weight/")) or place == "weight/":
        _note_scales_of_outputs(parts, place.removesuffix("weight/"))
    return weight


def _quantized_tensor(parts: Parts) -> Tensor:
    codes, axis = parts["/int_repr"], parts.value("/axis") or 0
    scales, zeros = (_as_tensor(parts, name) for name in ("/scale", "/zero_point"))
    bits = codes.element_type.bits
    return by_channel(codes, scales, zeros, axis, partial(integer_grid, f"int{bits}", bits))


def _as_tensor(parts: Parts, ending: str) -> Tensor:
    value = parts.value(ending)
    return ArrayTensor(np.array([value])) if isinstance(value, int | float) else parts[ending]


def _unpack(parts: Parts, module: str, bias: str | None = None) -> None:
    """From here on, the parts are those of the whole module."""
    parts.stem, parts.key = module, f"{module}weight"
    parts.value("_packed_params.dtype")
    if bias:
        _rename_bias(parts, bias, "bias")
        _note_scales_of_outputs(parts, module)


def _rename_bias(parts: Parts, ending: str, name: str) -> None:
    if parts.value(ending) is not None:
        parts.renamed[parts.stem + ending] = parts.stem + name


def _note_scales_of_outputs(parts: Parts, module: str) -> None:
    parts.added[f"{module}scale"] = Addition.SCALE
    parts.added[f"{module}zero_point"] = Addition.ZERO_POINT


def _unpack_cell(parts: Parts, module: str, cell: int, half: int) -> None:
    """An LSTM or a GRU has a cell for each layer and direction, with two packed linear layers."""
    parts.stem = module
    layer, is_reverse = divmod(cell, _directions(parts))
    name = f"{('ih', 'hh')[half]}_l{layer}{'_reverse' * is_reverse}"
    start = f"_all_weight_values.{cell}.param/"
    packed = f"{start}__state__/0/4/{half}/"
    parts.key = f"{module}weight_{name}"
    _rename_bias(parts, f"{packed}__state__/0/1", f"bias_{name}")
    parts.take_all(packed)
    # The rest are the names of classes, flags, and copies of the biases that are never used.
    for ending in ("__class__", "__state__/1", *(f"__state__/0/{at}" for at in "0123")):
        parts.take_all(start + ending)


def _directions(parts: Parts) -> int:
    """The state dict does not say, but the widths of the cells' inputs mostly do."""

    def width(cell: int, half: int = 0) -> int | None:
        ending = f"_all_weight_values.{cell}.param/__state__/0/4/{half}/__state__/0/0/int_repr"
        codes = parts.look_at(ending)
        return None if codes is None else codes.shape[1]

    hidden = width(0, half=1)
    if hidden is None:
        raise FormatError("it lacks the weights of its first layer")
    if width(1) is None:
        return 1
    if width(2) is not None:
        return 1 if width(2) == hidden else 2
    if width(0) == hidden:
        parts.guesses.append("two cells of one width are taken as two layers, not two directions")
    return 1 if width(1) == hidden else 2


SCHEME = Scheme("torch", (), ("/int_repr", f"{_LINEAR}0"), _decode)

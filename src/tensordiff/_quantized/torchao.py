"""torchao's integer and FP8 tensors, flattened into safetensors or pickled as they are."""

from __future__ import annotations

import re
from typing import Any

from tensordiff._base.errors import FormatError
from tensordiff._formats.interface import parse_json
from tensordiff._model.dump import Addition
from tensordiff._tensor import views
from tensordiff._tensor.grid import float8_grid, integer_grid
from tensordiff._tensor.tensor import Tensor

from .packed import SIGNED_4_BITS, Unpacked
from .scaled import Recipe, Scaled, as_matrix, even_block, group_of, in_shape
from .scheme import Parts, Scheme

_FLATTENED, _PICKLED = "_weight_", "weight/"  # what stands before the name of a part
_OF_ACTIVATIONS = {"act_quant_scale": Addition.SCALE, "act_quant_zero_point": Addition.ZERO_POINT}


def _decode(parts: Parts) -> Tensor:
    start = _FLATTENED if parts.has(f"{_FLATTENED}qdata") else _PICKLED
    codes, zeros = parts[f"{start}qdata"], parts.get(f"{start}zero_point")
    kind, attributes = _described(parts, start)
    if start == _PICKLED:
        parts.take_settings(start)  # those of the tensor subclass
    for name, addition in _OF_ACTIVATIONS.items():
        parts.added[parts.stem + start + name] = addition
    if parts.get(f"{start}act_pre_scale"):
        raise FormatError("it has an act_pre_scale, which is not known")
    if kind == "Int4Tensor":
        return _packed_int4(codes, parts[f"{start}scale"], parts[f"{start}zero_point"])
    is_plain = codes.dtype == "int8" or codes.dtype.startswith("float8")
    if not is_plain or kind == "MXTensor":
        raise FormatError(
            f"{kind or 'a tensor'} with {codes.dtype} codes is not known; there are Int8Tensor,"
            " Float8Tensor, Int4Tensor and IntxUnpackedToInt8Tensor"
        )
    matrix, scales = as_matrix(codes), as_matrix(parts[f"{start}scale"])
    block = even_block(matrix, scales)
    if codes.dtype == "int8":
        bits = _bits(attributes)
        grid = integer_grid(f"int{bits}", bits, group_of(block))
    else:
        grid = float8_grid("fp8", codes.element_type.eps)
    return in_shape(
        Scaled(Recipe(matrix, scales, block, zeros=zeros and as_matrix(zeros)), grid), codes.shape
    )


def _described(parts: Parts, start: str) -> tuple[str, dict[str, Any]]:
    """The name of the tensor's class, and its attributes."""
    if start == _PICKLED:
        kind = str(parts.value(f"{start}__class__") or "").rpartition(".")[2]
        return kind, {name: parts.value(start + name) for name in ("target_dtype", "reduce_range")}
    about = parse_json(parts.metadata.get(f"{parts.stem}weight", "{}"))
    return about.get("_type", ""), about.get("_data", {})


def _bits(attributes: dict[str, Any]) -> int:
    """Codes of fewer bits also lie one to a byte."""
    target = attributes.get("target_dtype")
    if target is None:
        return 7 if attributes.get("reduce_range") is True else 8
    name = str(target["_data"] if isinstance(target, dict) else target)
    if not re.fullmatch(r"(torch\.)?int[1-8]", name):
        raise FormatError(f"the target_dtype {name!r} is not known")
    return int(name[-1])


def _packed_int4(pairs: Tensor, scales: Tensor, offsets: Tensor) -> Tensor:
    """Its scales are [groups, rows], and what it calls a zero point is added after the scale."""
    shape = (*pairs.shape[:-1], 2 * pairs.shape[-1])
    codes = Unpacked(as_matrix(pairs), 4, shape[-1])
    scales, offsets = (as_matrix(views.transpose(part)) for part in (scales, offsets))
    block = even_block(codes, scales)
    recipe = Recipe(codes, scales, block, SIGNED_4_BITS, offsets=offsets)
    return in_shape(Scaled(recipe, integer_grid("int4", 4, group_of(block))), shape)


SCHEME = Scheme("torchao", ("torchao",), ("_weight_qdata", "weight/qdata"), _decode)

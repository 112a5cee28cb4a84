"""torchao's int8 and FP8 tensors, flattened into safetensors or pickled as they are."""

from __future__ import annotations

from tensordiff._base.errors import FormatError
from tensordiff._tensor.grid import float8_grid, integer_grid
from tensordiff._tensor.tensor import Tensor

from .scaled import Recipe, Scaled, as_matrix, even_block, group_of, in_shape
from .scheme import Parts, Scheme


def _decode(parts: Parts) -> Tensor:
    start = "_weight_" if parts.has("_weight_qdata") else "weight/"
    codes, zeros = parts[f"{start}qdata"], parts.get(f"{start}zero_point")
    if codes.dtype != "int8" and not codes.dtype.startswith("float8"):
        raise FormatError(f"its codes are {codes.dtype}; only int8 and FP8 are known")
    if parts.get(f"{start}act_pre_scale"):
        raise FormatError("it has an act_pre_scale, which is not known")
    matrix, scales = as_matrix(codes), as_matrix(parts[f"{start}scale"])
    block = even_block(matrix, scales)
    if start == "weight/":
        parts.take_all(start)  # the settings of the tensor subclass
    if codes.dtype == "int8":
        grid = integer_grid("int8", 8, group_of(block))
    else:
        grid = float8_grid("fp8", codes.element_type.eps)
    return in_shape(
        Scaled(Recipe(matrix, scales, block, zeros=zeros and as_matrix(zeros)), grid), codes.shape
    )


SCHEME = Scheme("torchao", ("torchao",), ("_weight_qdata", "weight/qdata"), _decode)

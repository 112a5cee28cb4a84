"""FP8 weights with a scale for each block, row or tensor, as transformers saves them."""

from __future__ import annotations

from tensordiff._base.errors import FormatError
from tensordiff._tensor.grid import float8_grid
from tensordiff._tensor.tensor import Tensor

from .compressed_tensors import inferred_block
from .scaled import Recipe, Scaled, as_matrix, as_powers_of_two, in_shape
from .scheme import Parts, Scheme


def _decode(parts: Parts) -> Tensor | None:
    codes = parts.get("")
    if codes is None or not codes.dtype.startswith("float8"):
        if parts.has("_scale_inv"):
            raise FormatError(
                f"it has scales, but {parts.stem} is {codes.dtype if codes else 'absent'}"
            )
        return None
    if parts.config.text("activation_scheme") == "static" and parts.stem.endswith(".weight"):
        if not any(map(parts.has_beside, ("input_scale", "activation_scale"))):
            raise FormatError(
                f"its config has static activations, but {parts.layer} has no scale for them"
            )
    # Despite its name, the codes are multiplied by it.
    scales, matrix = as_matrix(parts.get("_scale_inv") or parts["_scale"]), as_matrix(codes)
    if scales.dtype == "uint8":
        scales = as_powers_of_two(scales)
    if size := parts.config.block("weight_block_size"):
        height, width = size
    else:
        height, width = inferred_block(parts, matrix, scales)
    if len(codes.shape) > 2 and codes.shape[-2] % height:
        raise FormatError("its stacked matrices end in partial blocks, which is not known")
    grid = float8_grid("fp8", codes.element_type.eps)
    return in_shape(Scaled(Recipe(matrix, scales, (height, width)), grid), codes.shape)


SCHEME = Scheme("FP8", ("fp8", "fbgemm_fp8"), ("_scale_inv", "_scale"), _decode, ending="")

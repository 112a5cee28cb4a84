"""NVIDIA's ModelOpt: NVFP4, FP8, the MX formats, int8 and the int4 of its AWQ."""

from __future__ import annotations

import math
from dataclasses import replace

from tensordiff._base.errors import FormatError
from tensordiff._tensor import views
from tensordiff._tensor.grid import Grid, float4_grid, float8_grid, integer_grid
from tensordiff._tensor.tensor import Tensor

from .compressed_tensors import inferred_block
from .declared import MODELOPT, Declared
from .factors import WithFactors
from .packed import SIGNED_4_BITS, Unpacked
from .scaled import (
    E2M1,
    Recipe,
    Scaled,
    as_matrix,
    as_powers_of_two,
    even_block,
    group_of,
    in_shape,
    times,
)
from .scheme import Parts, Scheme, small_values
from .settings import Settings

# By `quant_algo`, what the weights are. Several differ only in their activations.
_KINDS = {
    **dict.fromkeys(("NVFP4", "NVFP4_AWQ", "W4A16_NVFP4", "W4A8_NVFP4_FP8"), "nvfp4"),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), "mxfp4"),
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"), "fp8"),
    **dict.fromkeys(("W8A16", "W8A8_SQ_PER_CHANNEL"), "int8"),
    "MXFP8": "mxfp8",
    "W4A16_AWQ": "int4",
}
_DTYPES = {"fp8": "float8_e4m3fn", "mxfp8": "float8_e4m3fn", "int8": "int8"}  # others are packed
_STATIC_ACTIVATIONS = ("FP8", "NVFP4", "NVFP4_AWQ", "W4A8_NVFP4_FP8", "W8A8_SQ_PER_CHANNEL")


def has_static_activations(declared: Declared) -> bool:
    """Whether a loader looks for an `input_scale` beside each quantized weight."""
    algorithm = str(declared.settings.get("quant_algo")).upper()
    return declared.method == MODELOPT and algorithm in _STATIC_ACTIVATIONS


def _decode(parts: Parts) -> Tensor | None:
    if parts.config:
        settings = parts.groups()[0]
    elif parts.has("weight_scale_2"):
        settings = Settings({"quant_algo": "NVFP4"})
    else:
        return None
    algorithm, stored = (settings.text("quant_algo") or "").upper(), parts["weight"]
    if (kind := _KINDS.get(algorithm)) is None:
        raise FormatError(f"the quant_algo {algorithm!r} is not known")
    if stored.dtype != _DTYPES.get(kind, "uint8"):
        raise FormatError(f"its config says {algorithm}, but its codes are {stored.dtype}")
    recipe, grid = _recipe(parts, kind, as_matrix(stored))
    if recipe.block[0] == 1 and recipe.block[1] < recipe.codes.shape[1]:
        parts.expect("group_size", settings.whole("group_size"), recipe.block[1])
    if factors := parts.get("pre_quant_scale"):
        # The layer multiplies its inputs by these, which is the same as its columns.
        scales = WithFactors(recipe.scales, small_values(factors)[None, :])
        recipe = replace(recipe, scales=scales, block=(recipe.block[0], 1))
    weight = Scaled(recipe, replace(grid, is_calibrated="AWQ" in algorithm))
    *experts, _, _ = stored.shape
    return in_shape(weight, (*experts, weight.shape[0] // math.prod(experts), weight.shape[1]))


def _recipe(parts: Parts, kind: str, stored: Tensor) -> tuple[Recipe, Grid]:
    scales = parts.get("weight_scale_inv") or parts["weight_scale"]
    if len(scales.shape) == 4:  # blocks, as [rows, 1, columns, 1]
        scales = views.reshape(scales, scales.shape[::2])
    scales = as_matrix(scales)
    if kind.startswith("mx"):
        scales = as_powers_of_two(scales)
    if kind == "nvfp4":
        scales = times(scales, small_values(parts["weight_scale_2"]).item())
    if kind.endswith("fp8"):
        block = even_block(stored, scales) if kind == "mxfp8" else _fp8_block(parts, stored, scales)
        return Recipe(stored, scales, block), float8_grid(kind, stored.element_type.eps)
    codes, table = stored, None
    if kind.endswith("fp4"):
        codes, table = Unpacked(stored, 4, 2 * stored.shape[1]), E2M1
    elif kind == "int4":  # a byte holds two rows
        pairs = Unpacked(views.transpose(stored), 4, 2 * stored.shape[0])
        codes, table = views.transpose(pairs), SIGNED_4_BITS
    block = even_block(codes, scales)
    if kind.endswith("fp4"):
        return Recipe(codes, scales, block, table), float4_grid(kind, block[1])
    return Recipe(codes, scales, block, table), integer_grid(kind, int(kind[-1]), group_of(block))


def _fp8_block(parts: Parts, codes: Tensor, scales: Tensor) -> tuple[int, int]:
    size = parts.groups()[0].whole("group_size")
    return (size, size) if size and scales.size > 1 else inferred_block(parts, codes, scales)


SCHEME = Scheme(
    "ModelOpt", (MODELOPT,), ("weight_scale", "weight_scale_2", "weight_scale_inv"), _decode
)

"""MLX: affine codes of 2 to 8 bits, MXFP4, MXFP8 and NVFP4."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tensordiff._base.errors import FormatError
from tensordiff._tensor import dtypes, views
from tensordiff._tensor.grid import float4_grid, float8_grid, integer_grid
from tensordiff._tensor.tensor import Tensor

from .declared import MLX
from .factors import WithFactors
from .packed import Unpacked
from .scaled import E2M1, Recipe, Scaled, as_matrix, as_powers_of_two, in_shape
from .scheme import Parts, Scheme, small_values
from .settings import Settings

_GROUP_SIZES = {"affine": 64, "mxfp4": 32, "mxfp8": 32, "nvfp4": 16}  # each mode's default
_E4M3 = dtypes.named("float8_e4m3fn")
_LEAST_E4M3 = 2.0**-9
_LARGEST_NVFP4 = 6 * 448  # the largest code times the largest scale


def _decode(parts: Parts) -> Tensor | None:
    words, scales = parts.get("weight"), as_matrix(parts["scales"])
    if words is None or words.dtype != "uint32":
        return None
    settings = _settings_of_layer(parts)
    mode = settings.text("mode") or "affine"
    if mode not in _GROUP_SIZES:
        raise FormatError(f"the mode {mode!r} is not known")
    size = settings.whole("group_size") or _GROUP_SIZES[mode]
    if not parts.config:
        parts.guesses.append(f"no config gives MLX's group size, so it is taken as {size}")
    columns = scales.shape[1] * size
    bits = 32 * words.shape[-1] // columns
    parts.expect("bits", settings.whole("bits"), bits)
    if mode != "affine" and bits != int(mode[-1]):
        raise FormatError(f"its config says {mode}, but its codes have {bits} bits")
    codes = Unpacked(as_matrix(words), bits, columns)
    return in_shape(_in_mode(parts, mode, codes, scales, size), (*words.shape[:-1], columns))


def _settings_of_layer(parts: Parts) -> Settings:
    """A layer's own settings replace the model's whole, so without a mode they mean affine."""
    own = parts.config.get(parts.layer, True)
    if own is False:
        raise FormatError(f"{parts.layer} is quantized, but its config says that it is not")
    return parts.config if own is True else parts.config.table(parts.layer)


def _in_mode(parts: Parts, mode: str, codes: Unpacked, scales: Tensor, size: int) -> Tensor:
    if mode == "affine":
        recipe = Recipe(codes, scales, (1, size), offsets=as_matrix(parts["biases"]))
        return Scaled(recipe, integer_grid(f"mlx int{codes.bits}", codes.bits, size))
    if mode == "mxfp8":
        recipe = Recipe(_as_e4m3(codes), as_powers_of_two(scales), (1, size))
        return Scaled(recipe, float8_grid(mode, _E4M3.eps))
    grid = float4_grid(mode, size)
    if mode == "mxfp4":
        scales = as_powers_of_two(scales)
    elif peaks := parts.get("global_scale"):  # the largest weight of each expert
        scales = WithFactors(_as_e4m3(scales), small_values(peaks)[:, None] / _LARGEST_NVFP4)
    else:  # with nothing to lift them, the scales of small weights are subnormal
        scales, grid = _as_e4m3(scales), replace(grid, least=_LEAST_E4M3)
    return Scaled(Recipe(codes, scales, (1, size), E2M1), grid)


def _as_e4m3(octets: Tensor) -> Tensor:
    if octets.dtype != "uint8":
        raise FormatError(f"its scales are {octets.dtype}, not floats of one byte")
    return views.Mapped(np.asarray, octets, element=_E4M3)


SCHEME = Scheme("MLX", (MLX,), ("scales",), _decode)

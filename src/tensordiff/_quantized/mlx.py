"""MLX: affine codes of 2 to 8 bits, and MXFP4."""

from __future__ import annotations

from tensordiff._base.errors import FormatError
from tensordiff._tensor.grid import float4_grid, integer_grid
from tensordiff._tensor.tensor import Tensor

from .packed import Unpacked
from .scaled import E2M1, Recipe, Scaled, as_matrix, as_powers_of_two, in_shape
from .scheme import Parts, Scheme

METHOD = "mlx"  # its config has no quant_method of its own


def _decode(parts: Parts) -> Tensor | None:
    words, scales = parts.get("weight"), as_matrix(parts["scales"])
    if words is None or words.dtype != "uint32":
        return None
    own = parts.config.get(parts.stem.rpartition("/")[2].removesuffix("."))
    settings = {**parts.config, **own} if isinstance(own, dict) else parts.config
    mode, size = settings.get("mode", "affine"), settings.get("group_size")
    if size is None:
        size = 64
        parts.guesses.append("no config gives MLX's group size, so it is taken as 64")
    columns = scales.shape[1] * size
    bits = 32 * words.shape[-1] // columns
    parts.expect("bits", settings.get("bits"), bits)
    codes = Unpacked(as_matrix(words), bits, columns)
    if mode == "affine":
        recipe = Recipe(codes, scales, (1, size), offsets=as_matrix(parts["biases"]))
        grid = integer_grid(f"mlx int{bits}", bits, size)
    elif mode == "mxfp4":
        recipe, grid = (
            Recipe(codes, as_powers_of_two(scales), (1, size), E2M1),
            float4_grid(mode, size),
        )
    else:
        raise FormatError(f"the mode {mode!r} is not known")
    return in_shape(Scaled(recipe, grid), (*words.shape[:-1], columns))


SCHEME = Scheme("MLX", (METHOD,), ("scales",), _decode)

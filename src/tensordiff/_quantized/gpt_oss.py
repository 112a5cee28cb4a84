"""The MXFP4 experts of gpt-oss."""

from __future__ import annotations

from tensordiff._base.errors import FormatError
from tensordiff._tensor import views
from tensordiff._tensor.grid import float4_grid
from tensordiff._tensor.tensor import Tensor

from .packed import Unpacked
from .scaled import E2M1, Recipe, Scaled, as_powers_of_two
from .scheme import Parts, Scheme


def _decode(parts: Parts) -> Tensor | None:
    blocks = parts.get("_blocks") or parts.get(".blocks")
    scales = parts.get("_scales") or parts.get(".scales")
    if blocks is None or blocks.dtype != "uint8" or len(blocks.shape) < 3 or blocks.shape[-1] != 16:
        return None
    if scales is None or scales.shape != blocks.shape[:-1]:
        raise FormatError("it lacks one scale for each block")
    *leading, groups, _ = blocks.shape
    rows = scales.size // groups
    codes = Unpacked(views.reshape(blocks, (rows, groups * 16)), 4, groups * 32)
    exponents = as_powers_of_two(views.reshape(scales, (rows, groups)))
    matrix = Scaled(Recipe(codes, exponents, (1, 32), E2M1), float4_grid("mxfp4", 32))
    weight = views.reshape(matrix, (*leading, groups * 32))
    # transformers holds each expert as [in, out]; the original checkpoint, with dots, does not.
    return views.transpose(weight) if parts.has("_blocks") else weight


SCHEME = Scheme("gpt-oss MXFP4", ("mxfp4",), ("_blocks", ".blocks"), _decode, ending="")

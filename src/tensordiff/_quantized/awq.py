"""AWQ's `gemm` layout: codes and zero points packed along the outputs, in an order of its own."""

from __future__ import annotations

from dataclasses import replace

from tensordiff._base.errors import FormatError
from tensordiff._tensor import views
from tensordiff._tensor.grid import integer_grid
from tensordiff._tensor.tensor import Tensor

from .gptq import group_size, settings_of_layer
from .packed import AWQ_ORDER, Unpacked
from .scaled import Recipe, Scaled
from .scheme import Parts, Scheme


def _decode(parts: Parts) -> Tensor | None:
    layout = (parts.config.text("version") or parts.config.text("format") or "gemm").lower()
    if layout != "gemm":
        raise FormatError(f"the layout {layout!r} is not known")
    words, scales = parts["qweight"], views.transpose(parts["scales"])
    outputs = scales.shape[0]
    if words.shape[1] * 8 != outputs:
        return None
    settings = settings_of_layer(parts)
    parts.expect("bits", settings.whole("bits"), 4)
    codes, zeros = (
        views.transpose(Unpacked(part, 4, outputs, AWQ_ORDER)) for part in (words, parts["qzeros"])
    )
    size = group_size(parts, settings, codes, scales)
    grid = replace(
        integer_grid("awq int4", 4, size), is_calibrated=parts.declared.method_calibrates
    )
    return Scaled(Recipe(codes, scales, (1, size), zeros=zeros), grid)


SCHEME = Scheme("AWQ", ("awq", "auto_round:auto_awq"), ("qweight",), _decode)

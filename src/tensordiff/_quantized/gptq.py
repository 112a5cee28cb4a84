"""GPTQ: codes packed along the inputs, and zero points along the outputs."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from tensordiff._base.errors import FormatError
from tensordiff._model.dump import Addition
from tensordiff._tensor import views
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.grid import integer_grid
from tensordiff._tensor.tensor import Tensor

from .compressed_tensors import column_groups, inferred_block
from .layers import starts_like
from .packed import Unpacked
from .scaled import Recipe, Scaled
from .scheme import Parts, Scheme
from .settings import Settings


def _decode(parts: Parts) -> Tensor | None:
    words, scales, zero_words = parts["qweight"], parts["scales"], parts["qzeros"]
    outputs = scales.shape[1]
    if words.shape[1] != outputs:
        return None
    settings, bits = settings_of_layer(parts), round(32 * zero_words.shape[1] / outputs)
    parts.expect("bits", settings.whole("bits"), bits)
    indices = parts.get("g_idx")
    if settings.flag("desc_act") and not settings.flag("static_groups") and indices is None:
        raise FormatError("its config says desc_act, but it has no g_idx")
    codes = Unpacked(
        views.transpose(words), bits, indices.size if indices else words.shape[0] * 32 // bits
    )
    size = group_size(parts, settings, codes, views.transpose(scales))
    zeros = _zero_points(parts, zero_words, bits, outputs)
    groups, grid = column_groups(indices, codes, size), integer_grid(f"gptq int{bits}", bits, size)
    grid = replace(grid, is_calibrated=parts.declared.method_calibrates)
    if groups is not None:
        if settings.flag("desc_act") is False:  # vLLM then ignores g_idx
            raise FormatError("its config says desc_act = false, but its g_idx is out of order")
        grid = replace(grid, order=np.argsort(groups, kind="stable"))
    if parts.has("bias"):  # AutoGPTQ gives each layer one
        parts.added[f"{parts.stem}bias"] = Addition.ZERO_BIAS
    scales, zeros = views.transpose(scales), views.transpose(zeros)
    return Scaled(Recipe(codes, scales, (1, size), zeros=zeros, groups=groups), grid)


def settings_of_layer(parts: Parts) -> Settings:
    """The config's, and over them the layer's own: GPTQModel's `dynamic`, or auto-round's."""
    config, layer = parts.config, parts.layer
    dynamic = config.table("dynamic")
    for pattern in dynamic:
        if starts_like(layer, pattern.removeprefix("+:").removeprefix("-:")):
            if pattern.startswith("-:"):
                raise FormatError(
                    f"{layer} is quantized, but its config's `dynamic` has {pattern!r}"
                )
            return Settings({**config, **dynamic.table(pattern)})
    own = parts.targets.groups_of(layer)
    return Settings({**config, **own[0]}) if own else config


def group_size(parts: Parts, settings: Settings, codes: Tensor, scales: Tensor) -> int:
    size = settings.whole("group_size")
    if size is None:
        return inferred_block(parts, codes, scales)[1]
    return codes.shape[1] if size == -1 else min(size, codes.shape[1])


def _zero_points(parts: Parts, words: Tensor, bits: int, outputs: int) -> Tensor:
    zeros = Unpacked(words, bits, outputs)
    if not _stores_one_less(parts, zeros, bits):
        return zeros
    if 32 % bits:  # its fields straddle words, so each has had its own 1 taken
        return views.Mapped(partial(_one_more, bits), zeros)
    return Unpacked(views.Mapped(partial(_ones_added, bits), words), bits, outputs)


def _stores_one_less(parts: Parts, zeros: Tensor, bits: int) -> bool:
    config = parts.config
    if not config:
        first_row = zeros.read(0, zeros.shape[1])
        version = 2 if (first_row == 1 << bits - 1).all() else 1
        parts.guesses.append(
            f"no config gives GPTQ's zero-point convention; version {version} is assumed"
        )
        return version == 1
    layout = config.text("checkpoint_format") or config.text("format") or "gptq"
    if layout not in ("gptq", "gptq_v2") or config.flag("is_marlin_format"):
        raise FormatError(f"the checkpoint format {layout!r} is not known")
    return layout == "gptq"


def _one_more(bits: int, zeros: Array) -> Array:
    return (zeros + 1) & (2**bits - 1)  # a zero point of 0 is stored as all ones


def _ones_added(bits: int, words: Array) -> Array:
    """The ones were taken from each word as a whole, so a 0 has borrowed from its neighbour."""
    ones = np.uint32(0xFFFFFFFF // (2**bits - 1))
    return (words.view(np.uint32) + ones).view(words.dtype)


SCHEME = Scheme("GPTQ", ("gptq", "auto_round:auto_gptq"), ("qweight",), _decode)

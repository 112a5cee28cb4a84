"""GPTQ: codes packed along the inputs, and zero points along the outputs."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from tensordiff._base.errors import FormatError
from tensordiff._tensor import views
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.grid import integer_grid
from tensordiff._tensor.tensor import Tensor

from .compressed_tensors import column_groups, inferred_block
from .packed import Unpacked
from .scaled import Recipe, Scaled
from .scheme import Parts, Scheme


def _decode(parts: Parts) -> Tensor | None:
    words, scales, zero_words = parts["qweight"], parts["scales"], parts["qzeros"]
    config, outputs = parts.config, scales.shape[1]
    if words.shape[1] != outputs:
        return None
    bits = round(32 * zero_words.shape[1] / outputs)
    if not config.get("dynamic") and not config.get("extra_config"):  # which vary it by layer
        parts.expect("bits", config.get("bits"), bits)
    indices = parts.get("g_idx")
    if config.get("desc_act") and not config.get("static_groups") and indices is None:
        raise FormatError("its config says desc_act, but it has no g_idx")
    codes = Unpacked(
        views.transpose(words), bits, indices.size if indices else words.shape[0] * 32 // bits
    )
    size = group_size(parts, codes, views.transpose(scales))
    zeros: Tensor = Unpacked(zero_words, bits, outputs)
    if _stores_one_less(parts, zeros, bits):
        zeros = views.Mapped(partial(_one_more, bits), zeros)
    groups, grid = column_groups(indices, codes, size), integer_grid(f"gptq int{bits}", bits, size)
    grid = replace(grid, is_calibrated=True)
    if groups is not None:
        grid = replace(grid, order=np.argsort(groups, kind="stable"))
    scales, zeros = views.transpose(scales), views.transpose(zeros)
    return Scaled(Recipe(codes, scales, (1, size), zeros=zeros, groups=groups), grid)


def group_size(parts: Parts, codes: Tensor, scales: Tensor) -> int:
    config = parts.config
    size = None if config.get("dynamic") or config.get("extra_config") else config.get("group_size")
    if size is None:
        return inferred_block(parts, codes, scales)[1]
    return codes.shape[1] if size == -1 else min(size, codes.shape[1])


def _stores_one_less(parts: Parts, zeros: Tensor, bits: int) -> bool:
    config = parts.config
    if not config:
        first_row = zeros.read(0, zeros.shape[1])
        version = 2 if (first_row == 1 << bits - 1).all() else 1
        parts.guesses.append(
            f"no config gives GPTQ's zero-point convention; version {version} is assumed"
        )
        return version == 1
    layout = config.get("checkpoint_format") or config.get("format") or "gptq"
    if layout not in ("gptq", "gptq_v2") or config.get("is_marlin_format"):
        raise FormatError(f"the checkpoint format {layout!r} is not known")
    return bool(layout == "gptq")


def _one_more(bits: int, zeros: Array) -> Array:
    return (zeros + 1) & (2**bits - 1)  # a zero point of 0 is stored as all ones


SCHEME = Scheme("GPTQ", ("gptq", "auto_round:auto_gptq"), ("qweight",), _decode)

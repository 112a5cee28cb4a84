"""compressed-tensors, as llmcompressor writes it: integers, FP8, MXFP4 and NVFP4."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tensordiff._base.errors import FormatError
from tensordiff._tensor import views
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.grid import float4_grid, float8_grid, integer_grid
from tensordiff._tensor.tensor import Tensor

from .declared import COMPRESSED_TENSORS
from .packed import Unpacked
from .scaled import E2M1, Recipe, Scaled, as_matrix, as_powers_of_two, group_of, in_shape, times
from .scheme import Parts, Scheme, small_values
from .settings import Settings


def _decode(parts: Parts) -> Tensor | None:
    packed = parts.get("weight_packed")
    codes = packed or parts.get("weight")
    if codes is None or not (packed or codes.element_type.bits == 8):
        return None  # such as weights that are saved with their scales, but not compressed
    for name in ("transform_config", "sparsity_config"):
        other = parts.config.table(name)
        if other.keys() - {"format"} and other.get("format") != "dense":
            raise FormatError(f"its config has a {name}, which is not known")
    if not parts.config.table("config_groups"):
        return _by_settings(parts, codes, packed is not None, Settings())
    groups = [group for group in parts.groups() if group.table("weights")]
    if not groups:
        raise FormatError(f"{parts.layer} is quantized, but its group has no settings for weights")
    # Where several may be its own, the finest that fits decodes it, which allows the least error.
    groups.sort(key=lambda group: -(group.table("weights").whole("num_bits") or 8))
    failures = []
    for group in groups:
        try:
            weight = _by_settings(parts, codes, packed is not None, group.table("weights"))
            _require_its_format(group.text("format") or parts.config.text("format"), packed)
            _require_scales_of_inputs(parts, group.table("input_activations"))
            return weight
        except FormatError as error:
            failures.append(error)
    raise failures[0]


def _require_its_format(stated: str | None, packed: Tensor | None) -> None:
    if stated and stated.endswith("-quantized") and ("pack" in stated) != (packed is not None):
        how = "packed" if packed else "not packed"
        raise FormatError(f"its config says format = {stated}, but its codes are {how}")


def _require_scales_of_inputs(parts: Parts, settings: Settings) -> None:
    """Those that are not computed as the model runs have to be in the file."""
    ending = {"False": "input_scale", "local": "input_global_scale"}.get(
        str(settings.get("dynamic"))
    )
    if ending and not parts.has(ending):
        raise FormatError(f"its config has static activations, but it lacks {parts.stem}{ending}")


def _is_calibrated(parts: Parts, settings: Settings) -> bool:
    declared, has_actorder = parts.declared, bool(settings.get("actorder"))  # only GPTQ sets it
    return has_actorder or declared.method_calibrates or declared.recipe_calibrates(parts.layer)


def _by_settings(parts: Parts, codes: Tensor, is_packed: bool, settings: Settings) -> Tensor:
    shape, matrix, bits, table, shift = codes.shape, as_matrix(codes), 8, None, 0
    is_float = codes.element_type.inexact or (is_packed and codes.dtype == "uint8")
    if is_packed and is_float:
        shape, bits, table = (*shape[:-1], 2 * shape[-1]), 4, E2M1
    elif is_packed:
        shape = tuple(small_values(parts["weight_shape"]).tolist())
        bits = settings.whole("num_bits") or round(32 * codes.shape[-1] / shape[-1])
        shift = 1 << bits - 1
    elif not is_float:
        bits = min(settings.whole("num_bits") or 8, 8)  # narrower integers can lie one to a byte
    if is_packed:
        matrix = Unpacked(matrix, bits, shape[-1])
    parts.expect("num_bits", settings.whole("num_bits"), bits)
    parts.expect("type", settings.text("type"), "float" if is_float else "int")
    scales = as_matrix(parts["weight_scale"])
    block = _block(parts, matrix, scales, settings)
    name = f"fp{bits}" if is_float else f"int{bits}"
    if scales.dtype in ("uint8", "float8_e8m0fnu"):
        scales, name = as_powers_of_two(scales), f"mx{name}"
    elif global_scale := parts.get("weight_global_scale"):
        scales, name = times(scales, 1 / small_values(global_scale).item()), f"nv{name}"
    elif table is not None:
        raise FormatError(f"it lacks the tensor {parts.stem}weight_global_scale")
    zeros = _zero_points(parts, scales, bits, settings)
    if zeros is not None and is_packed and not is_float:
        shift = 0 if zeros.dtype == "uint8" else shift  # packed ones have the offset of the codes
    if is_float:
        grid = (
            float4_grid(name, block[1]) if bits == 4 else float8_grid(name, codes.element_type.eps)
        )
    else:
        grid = integer_grid(name, bits, group_of(block))
    grid = replace(grid, is_calibrated=_is_calibrated(parts, settings))
    groups = column_groups(parts.get("weight_g_idx"), matrix, block[1])
    if groups is not None:
        grid = replace(grid, order=np.argsort(groups, kind="stable"))
    recipe = Recipe(matrix, scales, block, table, zeros, shift=shift, groups=groups)
    return in_shape(Scaled(recipe, grid), shape)


def _block(parts: Parts, codes: Tensor, scales: Tensor, settings: Settings) -> tuple[int, int]:
    rows, columns = codes.shape
    match settings.text("strategy"):
        case "tensor":  # a fused or stacked weight has one for each part
            if scales.size == rows > 1:
                raise FormatError("its config says one scale for the tensor, but each row has one")
            return rows // scales.size, columns
        case "channel":
            return 1, columns
        case "group" | "tensor_group":
            if size := settings.whole("group_size"):
                return 1, size
            raise FormatError("its config says groups, but has no group_size")
        case "block":
            if block := settings.block("block_structure"):
                return block
            raise FormatError("its config says blocks, but has no block_structure")
        case None:
            return inferred_block(parts, codes, scales)
    raise FormatError(f"the strategy {settings['strategy']!r} is not known")


def inferred_block(parts: Parts, codes: Tensor, scales: Tensor) -> tuple[int, int]:
    """From the shapes alone. A last block may be partial, so several sizes can fit."""
    sizes = []
    for extent, count in zip(codes.shape, scales.shape, strict=True):
        size = extent // count
        if count > 1 and (extent % count or (size > 1 and -(-extent // 128) == count)):
            size = 1 << (-(-extent // count) - 1).bit_length()
        sizes.append(size)
    if any(1 < size < extent for size, extent in zip(sizes, codes.shape, strict=True)):
        parts.guesses.append(f"no config gives the size of a block, so it is taken as {sizes}")
    return sizes[0], sizes[1]


def _zero_points(parts: Parts, scales: Tensor, bits: int, settings: Settings) -> Tensor | None:
    zeros = parts.get("weight_zero_point")
    if zeros is None:
        parts.expect("symmetric", settings.flag("symmetric"), True)
        return None
    if settings.flag("symmetric"):
        return None  # older releases saved zeros here, and no loader reads them
    zeros = as_matrix(zeros)
    if zeros.dtype == "int32":  # packed along the rows
        return views.transpose(Unpacked(views.transpose(zeros), bits, scales.shape[0]))
    return zeros


def column_groups(indices: Tensor | None, codes: Tensor, size: int) -> Array | None:
    """A `g_idx`, unless it only counts the groups in order."""
    if indices is None:
        return None
    groups, columns = small_values(indices).astype(np.int64), codes.shape[1]
    if len(groups) != columns or groups.min() < 0 or groups.max() >= -(-columns // size):
        raise FormatError("its g_idx does not give each column one of its groups")
    return None if np.array_equal(groups, np.arange(columns) // size) else groups


SCHEME = Scheme(
    "compressed-tensors", (COMPRESSED_TENSORS,), ("weight_packed", "weight_scale"), _decode
)

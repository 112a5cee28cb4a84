"""--mask: which positions are padding."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from tensordiff._base.errors import TensorDiffError
from tensordiff._base.phrases import some
from tensordiff._model.dump import Dump
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import Tensor

_LARGEST = 1 << 26


def attention_mask(dump: Dump) -> Array | None:
    """That of the model's call, if it has padding and there is no doubt whose it is."""
    key = "input/attention_mask"
    if key not in dump.items or any(name.startswith("input/decoder_") for name in dump.items):
        return None
    with suppress(TensorDiffError):
        mask = read_mask(key, [dump])
        return mask if mask.ndim == 2 and not mask.all() else None
    return None


def read_mask(key: str, dumps: Sequence[Dump]) -> Array:
    leaf = next((dump.items[key].leaf for dump in dumps if key in dump.items), None)
    if not isinstance(leaf, Tensor):
        alike = [name for name in dumps[0].items if "mask" in name]
        hint = f"; there is {some(alike)}" if alike else ""
        raise TensorDiffError(f"--mask {key} is not the key of a tensor{hint}")
    usable = leaf.element_type.numeric and leaf.shape and leaf.size <= _LARGEST
    values = leaf.values(0, leaf.size).reshape(leaf.shape) if usable else None
    if values is None or not ((values == 0) | (values == 1)).all() or not values.any():
        raise TensorDiffError(
            f"--mask {key} must hold 1 for each position to keep, and 0 for padding"
        )
    return values.astype(bool)

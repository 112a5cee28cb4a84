"""torch's nested tensors, which a recording holds padded with zeros."""

from __future__ import annotations

from typing import Any


def padded(tensor: Any) -> Any:
    """Any other tensor is returned as it is."""
    if not tensor.is_nested:
        return tensor
    rows = tensor.detach().unbind()
    if not rows:
        return tensor.values().detach()
    longest = map(max, zip(*(row.shape for row in rows), strict=True))
    whole = rows[0].new_zeros((len(rows), *longest))
    for place, row in zip(whole, rows, strict=True):
        _corner(place, row).copy_(row)
    return whole


def unpadded(whole: Any, like: Any) -> Any:
    nested = like.detach().clone()
    for place, row in zip(whole, nested.unbind(), strict=True):
        row.copy_(_corner(place, row))
    return nested


def _corner(place: Any, row: Any) -> Any:
    return place[tuple(map(slice, row.shape))]

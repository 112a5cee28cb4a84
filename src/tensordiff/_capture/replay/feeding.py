"""Hooks that overwrite the values of a model with those of another run."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from tensordiff._base.errors import TensorDiffError
from tensordiff._capture.record.call_log import CallLog
from tensordiff._capture.record.hooks import Hooks
from tensordiff._capture.record.ragged import padded, unpadded
from tensordiff._model.calls import Call
from tensordiff._tensor.tensor import Tensor

from .partners import Partner


class Feeding(Hooks):
    """Records each value as it goes on: the partner, where there is one."""

    def __init__(self, log: CallLog, cleanup: ExitStack, partners: Mapping[str, Partner]) -> None:
        super().__init__(log, cleanup)
        self.partners = partners
        # For each running call: each argument, what took its place, and the version of that.
        self._replaced: list[list[tuple[torch.Tensor, torch.Tensor, int]]] = []

    def before(self, name: str, module: Any, args: Any, kwargs: Any) -> Any:
        self._replaced.append([])
        return super().before(name, module, args, kwargs)

    def after(self, name: str, module: Any, args: Any, output: Any) -> Any:
        result = super().after(name, module, args, output)
        for original, fed, version in self._replaced.pop():
            if fed._version > version:  # the module works in place, and its caller may count on it
                original.copy_(result if output is fed else fed)
        return result

    def leaf(self, call: Call, key: str, value: Any) -> Any:
        partner = self.partners.get(key)
        if not isinstance(value, torch.Tensor):
            self.write(call, key, value, None)
            return value
        dense = padded(value)
        fed = _in_place_of(dense, partner) if partner else None
        self.write(call._replace(is_ragged=value.is_nested), key, dense, fed)
        if fed is None:
            return value
        if value.is_nested:
            fed = self._nested(call, fed, value)
        if call.role == "input":
            self._replaced[-1].append((value, fed, fed._version))
        return fed

    def _nested(self, call: Call, fed: torch.Tensor, value: torch.Tensor) -> Any:
        """An attention takes nested tensors only if query, key and value are the same object."""
        for original, earlier, _ in self._replaced[-1] if call.role == "input" else ():
            if original is value and torch.equal(padded(earlier), fed):
                return earlier
        with torch.inference_mode(False), torch.no_grad():
            return unpadded(fed, like=value)

    def write(self, call: Call, key: str, value: Any, fed: torch.Tensor | None) -> None:
        super().leaf(call, key, value if fed is None else fed)


def _in_place_of(value: torch.Tensor, partner: Partner) -> torch.Tensor | None:
    """The partner, in the value's own dtype, device and strides. None if it does not fit."""
    stored, picked = partner.item.leaf, partner.picked
    if partner.item.error:
        raise TensorDiffError(partner.item.error)
    shape = tuple(value.shape) if picked is None else picked.shape
    if not isinstance(stored, Tensor) or stored.shape != shape:
        return None
    if (
        stored.element_type.kind != _kind_of(value)
        or value.layout != torch.strided
        or value.is_meta
    ):
        return None
    values = torch.from_numpy(np.require(stored.values(0, stored.size), requirements="W"))
    with torch.inference_mode(False), torch.no_grad():
        if picked is not None:
            places = torch.from_numpy(picked.read(0, picked.size))
            whole = value.detach().cpu().flatten().clone()
            values = whole.index_copy(0, places, values.to(whole.dtype))
        return torch.empty_like(value).copy_(values.view(value.shape))


def _kind_of(tensor: torch.Tensor) -> str:
    if tensor.is_floating_point() or tensor.is_complex():
        return "complex" if tensor.is_complex() else "float"
    return "bool" if tensor.dtype == torch.bool else "int"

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
from tensordiff._model.calls import Call
from tensordiff._tensor.tensor import Tensor

from .partners import Partner


class Feeding(Hooks):
    """Records each value as it goes on: the partner, where there is one."""

    def __init__(self, log: CallLog, cleanup: ExitStack, partners: Mapping[str, Partner]) -> None:
        super().__init__(log, cleanup)
        self.partners = partners
        self._replaced: list[list[tuple[torch.Tensor, torch.Tensor]]] = []  # for each running call

    def before(self, name: str, module: Any, args: Any, kwargs: Any) -> Any:
        self._replaced.append([])
        return super().before(name, module, args, kwargs)

    def after(self, name: str, module: Any, args: Any, output: Any) -> Any:
        result = super().after(name, module, args, output)
        for original, fed in self._replaced.pop():
            if fed._version:  # the module works in place, and its caller may count on that
                original.copy_(result if output is fed else fed)
        return result

    def leaf(self, call: Call, key: str, value: Any) -> Any:
        partner = self.partners.get(key)
        fed = _in_place_of(value, partner) if partner and isinstance(value, torch.Tensor) else None
        self.write(call, key, value, fed)
        if fed is not None and call.role == "input":
            self._replaced[-1].append((value, fed))
        return value if fed is None else fed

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
        # `data` has a version of its own, which then tells of any change in place.
        return torch.empty_like(value).copy_(values.view(value.shape)).data


def _kind_of(tensor: torch.Tensor) -> str:
    if tensor.is_floating_point() or tensor.is_complex():
        return "complex" if tensor.is_complex() else "float"
    return "bool" if tensor.dtype == torch.bool else "int"

"""Finds the layers that a config says are quantized, and that are stored as they are."""

from __future__ import annotations

from collections.abc import Collection
from enum import Enum, auto

from tensordiff._conventions.files import LINEAR_LAYER

from .layers import role_of
from .targets import Targets


class Targeted(Enum):
    NO = auto()
    PERHAPS = auto()  # only its name says that it is of the class that the config targets
    SURELY = auto()


def is_targeted(layer: str, targets: Targets, quantized_roles: Collection[str]) -> Targeted:
    """Of a layer with a plain matrix. A loader would look for its codes, and find none."""
    group = targets.named_group(layer)
    if group is not None:
        found = Targeted.SURELY if group.get("weights") or "quant_algo" in group else Targeted.NO
    elif not targets.has_every_linear:
        stands_out = targets.has_every_block and role_of(layer) in quantized_roles
        is_unsure = stands_out and not targets.skipped.may_name(layer)
        found = Targeted.PERHAPS if is_unsure else Targeted.NO
    elif role_of(layer) in quantized_roles:  # it is of the same class as in the other blocks
        found = Targeted.SURELY
    else:
        found = Targeted.PERHAPS if LINEAR_LAYER.search(layer) else Targeted.NO
    return Targeted.NO if found is Targeted.NO or targets.may_be_exempt(layer) else found

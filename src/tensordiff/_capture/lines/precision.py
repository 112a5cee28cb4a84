"""The line at fault where the code is right in float32, and wrong only in half precision."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._pytree import tree_map

from tensordiff._capture.replay.precision import HALVES

from .counterparts import error
from .frames import SharedCode
from .log import Step, Value
from .mending import Trails
from .search import Lines
from .trail import lines_of, redone, steps_towards


def search_for_rounding(trails: Trails) -> Lines:
    """The first overflow; or else the cast to half precision that is enough to make the fault."""
    for step in trails.actual.steps:
        if step.stack and _overflows(step):
            return Lines(step.stack[0].source(step.name))
    shared = SharedCode(trails.expected.run.frames)
    # Not only the trail's, since a rounded value still has a twin in half precision.
    casts = list(filter(_narrows, steps_towards(trails.actual.run.steps, trails.actual.end)))
    for line in lines_of(casts):
        own = [step for step in casts if step.frame_at(line)]
        frame = own[0].frame_at(line)
        rounded = {step.results[0]: step.results[0].tensor for step in own}
        exact = {step.results[0]: step.reads[0].tensor for step in own}
        if _is_right(exact, trails) and not _is_right(rounded, trails):
            return Lines(frame.source("to")) if frame and not shared.has(frame) else Lines()
    return Lines()


def _overflows(step: Step) -> bool:
    def is_finite(value: Value) -> bool:
        return bool(value.tensor.isfinite().all())

    # A mask makes -inf on purpose.
    grew = any(each.tensor.isposinf().any() for each in step.results if each.tensor.dtype in HALVES)
    return grew and bool(step.reads) and all(map(is_finite, step.reads))


def _narrows(step: Step) -> bool:
    if step.name != "_to_copy":
        return False
    return step.results[0].tensor.dtype in HALVES and step.reads[0].tensor.dtype not in HALVES


def _is_right(patches: dict[Value, torch.Tensor], trails: Trails) -> bool:
    """With the patches in place, and float32 from there on."""
    end = trails.actual.end
    widened = {value: tensor.float() for value, tensor in patches.items()}
    steps = steps_towards(trails.actual.run.steps, end)
    found = redone(steps, widened, end, lambda x: tree_map(_widened, x))
    return found is not None and error(trails.expected.end.tensor, found) <= trails.tolerance


def _widened(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.float() if leaf.dtype in HALVES else leaf
    return torch.float32 if isinstance(leaf, torch.dtype) and leaf in HALVES else leaf

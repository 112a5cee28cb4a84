"""Leaves the user's models, inputs and random state as they were."""

from __future__ import annotations

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from tensordiff._base.errors import TensorDiffError


def check_model(model: Any, role: str) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TensorDiffError(f"{role} must be a torch.nn.Module, not a {type(model).__name__}")
    for name, module in model.named_modules():
        # A new activation that was put into a model is in training mode, and none the worse.
        traits = f"{type(module).__name__} {' '.join(vars(module))}".lower()
        if module.training and (not name or "drop" in traits or "running_stats" in traits):
            part = f"the module {name} of {role}" if name else role
            raise TensorDiffError(
                f"{part} is in training mode, so it is not repeatable; call .eval()"
            )


@contextmanager
def same_random_state() -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    in_use = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count() if in_use else 0)):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def copied(given: Any, change: Callable[[torch.Tensor], torch.Tensor] = torch.clone) -> Any:
    """A deep copy with every tensor changed, also those within a key-value cache."""
    memo: dict[int, Any] = {}
    pending, seen = [given], set()
    while pending:
        value = pending.pop()
        if id(value) in seen or isinstance(value, type):
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            memo[id(value)] = change(value.detach())
        elif isinstance(value, torch.nn.Module) or callable(value):
            memo[id(value)] = value
        elif isinstance(value, list | tuple):
            pending += value
        else:
            pending += (
                value if isinstance(value, dict) else getattr(value, "__dict__", {})
            ).values()
    return copy.deepcopy(given, memo)

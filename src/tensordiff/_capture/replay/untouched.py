"""Leaves the user's models, inputs and random state as they were."""

from __future__ import annotations

import copy
import operator
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch

from tensordiff._base.errors import TensorDiffError
from tensordiff._capture.record.torch_modules import named_modules

# Elements. A larger buffer of the state dict is taken for a packed weight, and is not copied.
_LARGEST_STATE = 2**20


def check_model(model: Any, role: str) -> None:
    if not isinstance(model, torch.nn.Module):
        kind = type(model).__name__
        raise TensorDiffError(f"{role} must be a torch.nn.Module, not an instance of {kind}")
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


def reachable(start: Any, into_modules: bool) -> Iterator[Any]:
    """Each object that the nest holds, also within a key-value cache."""
    pending, seen = [start], set()
    while pending:
        value = pending.pop()
        if id(value) in seen or isinstance(value, type | ModuleType):
            continue
        seen.add(id(value))
        yield value
        is_opened = into_modules and isinstance(value, torch.nn.Module)
        if isinstance(value, list | tuple):
            pending += value
        elif isinstance(value, dict):
            pending += (*value, *value.values())
        elif is_opened or not (isinstance(value, torch.Tensor) or callable(value)):
            pending += [vars(value)] if hasattr(value, "__dict__") else []


def copied(given: Any, change: Callable[[torch.Tensor], torch.Tensor] = torch.clone) -> Any:
    """A deep copy with every tensor changed."""
    memo: dict[int, Any] = {}
    for value in reachable(given, into_modules=False):
        if isinstance(value, torch.Tensor):
            memo[id(value)] = change(value.detach())
        elif callable(value):
            memo[id(value)] = value
    return copy.deepcopy(given, memo)


def _ids_of_weights(model: torch.nn.Module) -> set[int]:
    saved = model.state_dict(keep_vars=True).values()
    large = (t for t in saved if type(t) is torch.Tensor and t.numel() > _LARGEST_STATE)
    return set(map(id, (*model.parameters(), *large)))


def state_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """By their names without wrappers, the buffers that `same_state` puts back."""
    weights = _ids_of_weights(model)
    return {
        f"{path}.{name}".removeprefix("."): buffer
        for path, module in named_modules(model).items()
        for name, buffer in module.named_buffers(recurse=False)
        if id(buffer) not in weights and type(buffer) is torch.Tensor and not buffer.is_meta
    }


@contextmanager
def same_state(model: torch.nn.Module, with_buffers: bool = False) -> Iterator[None]:
    """Undoes what a call does to a model that keeps a cache of its own. Weights are not copied."""
    weights = set(map(id, model.parameters())) if with_buffers else _ids_of_weights(model)
    found = [each for each in reachable(model, into_modules=True) if id(each) not in weights]
    containers = [(each, copy.copy(each)) for each in found if type(each) in (list, dict)]
    with torch._C.DisableTorchFunction():
        tensors = [
            (t, t.detach().clone()) for t in found if type(t) is torch.Tensor and not t.is_meta
        ]
    try:
        yield
    finally:
        for container, before in containers:
            _refill(container, before)
        with torch._C.DisableTorchFunction(), torch.inference_mode():
            for tensor, before in tensors:
                if tensor.shape == before.shape and not torch.equal(tensor, before):
                    tensor.data.copy_(before)  # unseen by autograd, which may have saved it


def _refill(container: Any, before: Any) -> None:
    """Only if it has changed, since the model may share it with another thread."""
    now, then = (c.values() if isinstance(c, dict) else c for c in (container, before))
    if len(container) != len(before) or any(map(operator.is_not, now, then)):
        container.clear()
        (container.update if isinstance(container, dict) else container.extend)(before)

"""The modules and weights of a torch model, under the names that its plain form gives them."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from tensordiff._conventions import torch_objects
from tensordiff._conventions.modules import ROUND_ONCE, is_derived_buffer


def named_modules(model: Any) -> dict[str, Any]:
    """A wrapper gives its name to the module within it."""
    nn = sys.modules["torch"].nn
    parallel = nn.DataParallel, nn.parallel.DistributedDataParallel
    found: dict[str, Any] = {}
    plain_names: dict[str, str] = {}
    for path, module in model.named_modules():
        above, _, own = path.rpartition(".")
        name = plain_names.get(above, above)
        is_wrapped = own in torch_objects.WRAPPED or isinstance(found.get(name), parallel)
        plain_names[path] = name if is_wrapped else f"{name}.{own}".removeprefix(".")
        found[plain_names[path]] = module
    return found


def called_modules(model: Any) -> dict[str, Any]:
    """Without those that only compute another's weights, as for `weight_norm`."""
    is_parametrized = sys.modules["torch"].nn.utils.parametrize.is_parametrized
    modules = named_modules(model)
    helpers = tuple(
        f"{name}.{torch_objects.PARAMETRIZATIONS}.".removeprefix(".")
        for name, module in modules.items()
        if is_parametrized(module)
    )
    return {name: module for name, module in modules.items() if not f"{name}.".startswith(helpers)}


def own_weights(module: Any) -> dict[str, Any]:
    """Its parameters, buffers and other tensor attributes."""
    held = {**vars(module), **dict(module.named_buffers(recurse=False))}
    held = dict(module.named_parameters(recurse=False)) | held
    return {name: x for name, x in held.items() if isinstance(x, sys.modules["torch"].Tensor)}


def named_weights(model: Any) -> Iterator[tuple[str, Any]]:
    """Those of all its modules that are floats."""
    for path, module in named_modules(model).items():
        for name, weight in own_weights(module).items():
            if weight.is_floating_point():
                yield f"{path}.{name}".removeprefix("."), weight


def is_computed(module: Any, name: str, weight: Any) -> bool:
    """Whether the module's code made that weight, as against training."""
    if isinstance(weight, sys.modules["torch"].nn.Parameter):
        return False
    is_unsaved = name in vars(module) or name in module._non_persistent_buffers_set
    return is_unsaved or is_derived_buffer(name, ())


def weight_types(model: Any) -> dict[str, str]:
    types = {name: str(w.dtype).removeprefix("torch.") for name, w in named_weights(model)}
    commonest = max(sorted(set(types.values())), key=list(types.values()).count, default="float32")
    return {"": commonest} | {name: kind for name, kind in types.items() if kind != commonest}


def is_native(module: Any) -> bool:
    kind = type(module)
    is_torch_s = kind.__module__.startswith("torch.nn.") and "forward" not in vars(module)
    return is_torch_s and kind.__name__ in ROUND_ONCE


def is_operation(module: Any) -> bool:
    kind = type(module)
    return (
        kind.__module__ in torch_objects.FILES_OF_OPERATIONS
        and kind.__name__ != torch_objects.NOT_AN_OPERATION
        and "forward" not in vars(module)
        and not getattr(module, "return_indices", False)
    )

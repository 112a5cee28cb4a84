"""--adapter: merges a LoRA into expected."""

from __future__ import annotations

import re
from dataclasses import replace

from tensordiff._base.errors import FormatError, TensorDiffError, cause_of
from tensordiff._base.phrases import counted
from tensordiff._model.dump import Item, Transform, origins_of
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice, Staged
from tensordiff._tensor import views
from tensordiff._tensor.tensor import Tensor

from .members import Members, Sides, items_of
from .request import Request


def merge_adapter(sides: Sides, request: Request) -> Staged[Sides]:
    if request.adapter is None:
        return Staged(sides)
    try:
        return _merged(sides, request)
    except (
        FormatError,
        OSError,
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        re.error,
    ) as error:
        raise TensorDiffError(f"--adapter {request.adapter.name}: {cause_of(error)}") from error


def _key_in(members: Members, key: str) -> str | None:
    """A base checkpoint may lack the model's outermost name, such as `transformer.`."""
    return next((name for name in (key, key.partition(".")[2]) if name in members), None)


def _merged(sides: Sides, request: Request) -> Staged[Sides]:
    from tensordiff._training.adapter import Merged, read_adapter

    assert request.adapter
    adapter, expected = read_adapter(request.adapter), dict(sides.expected)
    for key, tensor in adapter.replacements.items():
        key = _key_in(expected, key) or key
        old = getattr(expected.get(key), "leaf", None)
        if (
            isinstance(old, Tensor)
            and old.element_type.kind == "float"
            and old.dtype != tensor.dtype
        ):
            tensor = views.recast(tensor, old.element_type)
        replaced = origins_of(items_of(expected[key])) if key in expected else ()
        how = Transform("part", "from the adapter")
        expected[key] = Item(
            key, tensor, request.adapter.name, transforms=(how,), made_from=replaced
        )
    bases: dict[str, tuple[str, Item, Tensor]] = {}
    for key in adapter.updates:
        name = _key_in(expected, key) or key
        item = expected.get(name) if name in sides.expected else None
        if not (
            isinstance(item, Item)
            and isinstance(item.leaf, Tensor)
            and item.leaf.element_type.kind == "float"
        ):
            raise FormatError(
                f"it changes {key}, and expected has no such float weight; is it tied?"
            )
        bases[key] = name, item, item.leaf
    # peft turns the flag on by itself, so the shapes of the oblong weights are surer.
    oblong = [
        bases[key][2].shape[0] != update.shape[0]
        for key, update in adapter.updates.items()
        if update.shape[0] != update.shape[1] and not update.is_embedding
    ]
    for key, update in adapter.updates.items():
        name, item, base = bases[key]
        is_transposed = base.shape[0] != update.shape[0]
        if update.shape[0] == update.shape[1]:
            is_transposed = update.is_embedding or (
                all(oblong) if oblong else adapter.fan_in_fan_out
            )
        if (base.shape[0], base.size // base.shape[0]) != (
            update.shape[::-1] if is_transposed else update.shape
        ):
            raise FormatError(f"its update of {key} does not fit the shape {list(base.shape)}")
        in_actual = getattr(sides.actual.get(name), "leaf", None)
        is_float = isinstance(in_actual, Tensor) and in_actual.element_type.kind == "float"
        element = in_actual.element_type if in_actual and is_float else base.element_type
        merged = Merged(base, update, is_transposed, element)
        expected[name] = item.after(Transform("part", "adapter merged"), merged)
    text = f"--adapter merged {counted(len(bases), 'weight')}"
    text += f" and replaced {len(adapter.replacements):,}" if adapter.replacements else ""
    return Staged(replace(sides, expected=expected), [Notice(Code.NOTE, text)])

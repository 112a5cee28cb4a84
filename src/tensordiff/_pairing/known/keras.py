"""Keras 3's numbered variables under torch's names and in torch's order.

A layer that the user has named after a module of the other side is paired with it. The others are
paired later.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensordiff._base.phrases import counted
from tensordiff._conventions import keras
from tensordiff._conventions.keras import Form
from tensordiff._conventions.kernels import Layout
from tensordiff._model.dump import Item
from tensordiff._outcome.notices import Notice
from tensordiff._pairing.members import Members
from tensordiff._tensor.tensor import Tensor

from . import recurrent
from .attention import fit_attentions
from .kernels import (
    Target,
    has_known_layouts,
    in_torch_order,
    without_batch_counters,
)
from .side import Side, told


class _Layer(NamedTuple):
    path: str  # with a slash at its end
    given_name: str
    keys: list[str]
    tensors: list[Tensor]


def recognises(side: Side) -> bool:
    return any(map(keras.VARIABLE.fullmatch, side.members))


def convert(own: Side, other: Side) -> Iterator[Notice]:
    if not has_known_layouts(other):
        return
    target, changes, has_cells = Target(other), dict[str, Members](), False
    namesakes = _modules_by_plain_name(target)
    for layer in _layers(own):
        items = [own.item(key) for key in layer.keys]
        if cell := recurrent.cell_in_torch_terms(layer.path, items, layer.tensors):
            changes.update(zip(layer.keys, cell, strict=True))
            has_cells = True
        elif form := _form_of(layer, target):
            module = _namesake(layer, form, namesakes, target) or layer.path
            for key, item, (name, layout) in zip(layer.keys, items, form, strict=True):
                changes[key] = target.converted(item, module, name, layout)
    if count := own.rewrite(changes):
        yield told(
            f"{own.name} is Keras's: {counted(count, 'tensor')} must have that framework's layout"
        )
    fit_attentions(own, target)
    if has_cells:
        recurrent.as_single_cells(other)
    names = [key for key in own.members if key.endswith(keras.GIVEN_NAME)]
    yield from own.leave_out(names, "names of Keras's layers", other)
    if not other.matching(keras.TRAINING_STATE):
        state = [key for key in own.matching(keras.TRAINING_STATE) if keras.VARIABLE.fullmatch(key)]
        yield from own.leave_out(state, "Keras's optimizer and metrics", other)
    yield from without_batch_counters(own, other)


def _layers(own: Side) -> Iterator[_Layer]:
    tensors, numbered = own.tensors(), dict[str, dict[int, str]]()
    for key in own.members:
        if (found := keras.VARIABLE.fullmatch(key)) and not keras.TRAINING_STATE.fullmatch(key):
            numbered.setdefault(found["module"], {})[int(found["number"])] = key
    for path, by_number in numbered.items():
        keys = [by_number.get(number, "") for number in range(len(by_number))]
        if all(key in tensors for key in keys):
            name = own.members.get(path + keras.GIVEN_NAME)
            given = name.leaf if isinstance(name, Item) and isinstance(name.leaf, str) else ""
            yield _Layer(path, given, keys, [tensors[key] for key in keys])


def _form_of(layer: _Layer, target: Target) -> Form | None:
    """By the layer's class where a name tells it, and else by the shapes on both sides."""
    *_, parent, attribute = ["", "", *layer.path.split("/")[:-1]]
    if parent == keras.LIST_OF_LAYERS and (forms := _forms_of_class(attribute)):
        # The class is certain, so variables that do not fit it are a fault.
        same_count = (form for form in forms if len(form) == len(layer.tensors))
        return _best(forms, layer, target) or next(same_count, None)
    for forms in (
        keras.PROJECTIONS.get(attribute.lstrip("_"), ()),
        _forms_of_class(layer.given_name),
        _forms_of_class(attribute),
    ):
        if form := _best(forms, layer, target):
            return form
    return _form_by_shapes(layer, target)


def _forms_of_class(name: str) -> Sequence[Form]:
    return keras.LAYERS.get(keras.INSTANCE_NUMBER.sub("", name), ())


def _form_by_shapes(layer: _Layer, target: Target) -> Form | None:
    first, *others = layer.tensors
    if len(first.shape) == 1:
        are_alike = all(tensor.shape == first.shape for tensor in others)
        return _best(keras.ANY_WITH_VECTORS, layer, target) if are_alike else None
    forms = keras.ANY_WITH_A_KERNEL
    if keras.LIKE_AN_EMBEDDING.search(f"{layer.path.split('/')[-2:]} {layer.given_name}"):
        forms = (*keras.EMBEDDING, *forms)
    form = _best(forms, layer, target)
    has_a_bias = [tensor.shape for tensor in others] == [first.shape[-1:]]
    # Anything else is a custom layer's, with variables in an order of its own.
    return form if form and (has_a_bias or _is_in_target(form, layer, target)) else None


def _best(forms: Sequence[Form], layer: _Layer, target: Target) -> Form | None:
    """Of those that the layer can have, the first whose shapes the other side has."""
    possible = [form for form in forms if _converted(form, layer)]
    found = (form for form in possible if _is_in_target(form, layer, target))
    return next(found, possible[0] if possible else None)


def _is_in_target(form: Form, layer: _Layer, target: Target) -> bool:
    return all(map(target.has, _converted(form, layer)))


def _converted(form: Form, layer: _Layer) -> list[Tensor]:
    """Empty unless the layer's variables can have that form."""
    if len(form) != len(layer.tensors):
        return []
    converted: list[Tensor] = []
    for (_, layout), stored in zip(form, layer.tensors, strict=True):
        if (tensor := in_torch_order(stored, layout)) is None:
            return []
        if layout is Layout.BIAS and tensor.size not in converted[-1].shape[:2]:
            return []
        converted.append(tensor)
    return converted


def _plain(name: str) -> str:
    return re.sub(r"[./_-]+", "_", name).strip("_")


def _modules_by_plain_name(target: Target) -> dict[str, set[str]]:
    modules: dict[str, set[str]] = {}
    for key in target.tensors:
        if key.endswith((".weight", "/weight")):
            module = key.removesuffix("weight")
            modules.setdefault(_plain(module), set()).add(module)
    return modules


def _namesake(
    layer: _Layer, form: Form, modules: dict[str, set[str]], target: Target
) -> str | None:
    """The other side's module of the name that the user gave the layer, if their shapes agree."""
    is_at_the_top = layer.path.split("/")[:-2] == [keras.LIST_OF_LAYERS]
    found = modules.get(_plain(layer.given_name), set())
    if not is_at_the_top or _forms_of_class(layer.given_name) or len(found) != 1:
        return None  # Keras's own numbering goes on from model to model, so it says nothing
    (module,), converted = found, _converted(form, layer)
    partner = target.tensors.get(module + form[0][0])
    return module if partner and converted and partner.shape == converted[0].shape else None

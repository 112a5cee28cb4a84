"""Which parameter an optimizer's numbered state belongs to."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping

from tensordiff._conventions.training import FIRST_MOMENTS, GROUP_MEMBERS, is_optimizer_state
from tensordiff._model.dump import Dump
from tensordiff._tensor.boxes import Shape
from tensordiff._tensor.tensor import Tensor

# Changes of shape along a group. With fewer, any order of the parameters would fit as well.
_FEWEST_TURNS = 3


def parameter_names(dump: Dump) -> dict[str, str]:
    """By keys such as `optimizer/state/9`, where the checkpoint leaves no doubt."""
    names: dict[str, str] = {}
    for key, item in dump.items.items():
        if key.endswith("/params") and (group := GROUP_MEMBERS.fullmatch(key)):
            numbers = item.leaf if isinstance(item.leaf, list) else []
            states = [f"{group[1]}state/{number}" for number in numbers]
            listed = dump.items.get(key.removesuffix("params") + "param_names")
            if listed and isinstance(listed.leaf, list) and len(listed.leaf) == len(states):
                names |= zip(states, map(str, listed.leaf), strict=True)
            else:
                names |= _by_shapes(dump, states)
    return names


def _by_shapes(dump: Dump, states: list[str]) -> dict[str, str]:
    shapes: dict[str, Shape] = {}
    for state in states:
        moments = (dump.items.get(f"{state}/{name}") for name in FIRST_MOMENTS)
        if tensor := next((m.leaf for m in moments if m and isinstance(m.leaf, Tensor)), None):
            shapes[state] = tensor.shape
    weights = {
        key: item.leaf.shape
        for key, item in dump.items.items()
        if isinstance(item.leaf, Tensor) and item.leaf.element_type.inexact
        if not is_optimizer_state(key)
    }
    files = {dump.items[key].file for key in weights}
    turns = sum(first != second for first, second in itertools.pairwise(shapes.values()))
    if len(files) > 1 or files & dump.unordered_files or turns < _FEWEST_TURNS:
        return _by_unique_shapes(shapes, weights)
    return _by_order(shapes, weights)


def _by_unique_shapes(shapes: Mapping[str, Shape], weights: Mapping[str, Shape]) -> dict[str, str]:
    counts = Counter(weights.values())
    unique = {shape: key for key, shape in weights.items() if counts[shape] == 1}
    return {state: unique[shape] for state, shape in shapes.items() if shape in unique}


def _by_order(shapes: Mapping[str, Shape], weights: Mapping[str, Shape]) -> dict[str, str]:
    """A group lists its parameters in the model's order, though not all of them.

    A name holds if the earliest and the latest way to fit the shapes in that order agree on it.
    """

    def fit(wanted: Iterable[Shape], offered: Iterable[tuple[str, Shape]]) -> list[str | None]:
        rest = iter(offered)
        return [next((key for key, its in rest if its == shape), None) for shape in wanted]

    wanted, offered = list(shapes.values()), list(weights.items())
    earliest, latest = fit(wanted, offered), fit(wanted[::-1], offered[::-1])[::-1]
    if None in earliest:
        return {}
    both = zip(shapes, earliest, latest, strict=True)
    return {state: first for state, first, last in both if first and first == last}

"""Proposes pairs from small samples of the values. The full comparison judges them."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .._core import views
from .._core.boxes import Shape
from .._core.dtypes import Array
from .._core.dump import Item
from .._core.errors import FormatError
from .._core.tensor import Tensor
from .members import Members

NEAR = 0.25  # relative L2 distance of samples; 4-bit quantization is at about 0.1
MARGIN = 3.0  # the runner-up must be this many times as far
_PATCH = 64
_PLACES = (0.0, 0.29, 0.61, 0.97)


def tensors_in(members: Members) -> dict[str, Tensor]:
    return {
        key: member.leaf
        for key, member in members.items()
        if isinstance(member, Item) and isinstance(member.leaf, Tensor)
    }


def sample(tensor: Tensor) -> Array | None:
    """Up to 256 values from a few small boxes along the diagonal; None if there are none."""
    if not tensor.element_type.numeric or not tensor.size:
        return None
    extents = list(tensor.shape)
    while np.prod(extents, dtype=np.float64) > _PATCH:
        extents[extents.index(max(extents))] //= 2
    try:
        patches = [tensor.read(0, tensor.size)] if tensor.size <= 4 * _PATCH else []
        for place in () if patches else _PLACES:
            first = (
                int((n - extent) * place) for n, extent in zip(tensor.shape, extents, strict=True)
            )
            patches.append(tensor.read_box(tuple(first), tuple(extents)).reshape(-1))
    except FormatError:
        return None  # the comparison will report it
    with np.errstate(all="ignore"):
        values = tensor.element_type.decode(np.concatenate(patches)).real.astype(np.float64)
    return np.nan_to_num(values).clip(-1e100, 1e100)


def orientations(shape: Shape) -> list[Shape]:
    """Orders of the axes to try, the stored one first."""
    axes = range(len(shape))
    if len(shape) > 4:
        return [tuple(axes), (*axes[:-2], axes[-1], axes[-2])]
    # Moving only axes of one element gives nothing new.
    distinct: dict[Any, Shape] = {}
    for order in itertools.permutations(axes):
        moved = tuple(shape[axis] for axis in order), tuple(a for a in order if shape[a] > 1)
        distinct.setdefault(moved, order)
    return list(distinct.values())


class Match(NamedTuple):
    distance: float
    expected: str
    actual: str
    axes: Shape


def _near_matches(expected: Mapping[str, Tensor], actual: Mapping[str, Tensor]) -> list[Match]:
    """For each actual tensor and orientation, its few nearest of the same shape."""
    wanted = {tuple(sorted(leaf.shape)) for leaf in actual.values()}
    groups: dict[Shape, dict[str, Array]] = {}
    for key, leaf in expected.items():
        if tuple(sorted(leaf.shape)) in wanted and (values := sample(leaf)) is not None:
            groups.setdefault(leaf.shape, {})[key] = values
    tables = {
        shape: (list(group), np.stack(list(group.values()))) for shape, group in groups.items()
    }
    energies = {shape: (table**2).sum(axis=1) for shape, (_, table) in tables.items()}
    matches = []
    for key, leaf in actual.items():
        for axes in orientations(leaf.shape):
            shape = tuple(leaf.shape[axis] for axis in axes)
            if shape not in tables or (values := sample(views.permute(leaf, axes))) is None:
                continue
            (names, table), energy = tables[shape], energies[shape] + 1e-200
            rough = (energy - 2 * table @ values + values @ values) / energy
            for row in np.argsort(rough, kind="stable")[:4]:
                distance = float(np.sqrt(((table[row] - values) ** 2).sum() / energy[row]))
                # A handful of values can be near by chance.
                if distance <= (NEAR * MARGIN if leaf.size >= 16 else 1e-2):
                    matches.append(Match(distance, names[row], key, axes))
    return sorted(matches, key=lambda match: match.distance)


def pair_by_content(expected: Members, actual: Members) -> tuple[list[Match], dict[str, list[str]]]:
    """The clear matches; and for each key left in doubt, those on the other side it resembles."""
    by_expected: dict[str, dict[str, Match]] = {}
    by_actual: dict[str, dict[str, Match]] = {}
    for match in _near_matches(tensors_in(expected), tensors_in(actual)):
        by_expected.setdefault(match.expected, {}).setdefault(match.actual, match)
        by_actual.setdefault(match.actual, {}).setdefault(match.expected, match)

    def contenders(matches: dict[str, Match]) -> list[str]:
        best = next(iter(matches.values())).distance
        return [
            key for key, m in matches.items() if best <= NEAR and m.distance <= MARGIN * best + 1e-7
        ]

    rivals = {
        key: contenders(found) for side in (by_expected, by_actual) for key, found in side.items()
    }
    clear = [
        by_actual[key][rivals[key][0]]
        for key in by_actual
        if len(rivals[key]) == 1 and rivals[rivals[key][0]] == [key]
    ]
    paired = {key for match in clear for key in (match.expected, match.actual)}
    doubts = {
        key: [r for r in found if r not in paired]
        for key, found in rivals.items()
        if key not in paired
    }
    return clear, {key: found for key, found in doubts.items() if found}

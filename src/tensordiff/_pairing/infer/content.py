"""Proposes pairs from small samples of the values. The full comparison judges them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from tensordiff._base.errors import FormatError
from tensordiff._base.records import NamedTuple
from tensordiff._model.dump import Item
from tensordiff._pairing.members import Member, Members, Pieces
from tensordiff._tensor import views
from tensordiff._tensor.boxes import Box, Shape, whole
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import Tensor

from .search import nearest_rows

NEAR = 0.25  # relative L2 distance of samples; 4-bit quantization is at about 0.1
MARGIN = 3.0  # the runner-up must be this many times as far
_RELATED = 0.7  # the correlation of two samples; unrelated ones seldom reach it
_FEWEST_TO_TELL = 16  # values
_PATCH = 64
_READ_WHOLE = 1 << 14
_PLACES = (0.0, 0.29, 0.61, 0.97)


def tensors_in(members: Members) -> dict[str, Tensor]:
    return {
        key: member.leaf
        for key, member in members.items()
        if isinstance(member, Item) and isinstance(member.leaf, Tensor)
    }


def could_pair(first: Member, second: Member) -> bool:
    if not (isinstance(first, Item) and isinstance(second, Item)):
        return True  # its shape is not known until its pieces are joined
    if isinstance(first.leaf, Tensor) and isinstance(second.leaf, Tensor):
        return sorted(first.leaf.shape) == sorted(second.leaf.shape)
    return not isinstance(first.leaf, Tensor) and not isinstance(second.leaf, Tensor)


def as_wholes(members: Members, other: Members) -> Members:
    """With each sharded tensor joined, if it then has the shape of one of the other side's."""
    shapes, wholes = {tensor.shape for tensor in tensors_in(other).values()}, dict(members)
    are_both_sharded = any(isinstance(member, Pieces) for member in other.values())
    for key, member in members.items():
        if not isinstance(member, Pieces):
            continue
        pieces = [item.leaf for item in member.items if isinstance(item.leaf, Tensor)]
        if are_both_sharded and not shapes:
            wholes[key] = member.items[0]  # the first ranks can be held against each other
        elif len(pieces) == len(member.items):
            if whole := next((way for way in _joins(pieces) if way.shape in shapes), None):
                wholes[key] = member.items[0]._replace(leaf=whole)
    return wholes


def _joins(pieces: list[Tensor]) -> Iterator[Tensor]:
    """Replicas are one of them, and have the same values."""
    first, last = sample(pieces[0]), sample(pieces[-1])
    if pieces[0].shape == pieces[-1].shape and np.array_equal(first, last):  # type: ignore[arg-type]
        yield pieces[0]
    for axis in range(len(pieces[0].shape)):
        with suppress(ValueError):
            yield views.concatenate(pieces, axis)


@lru_cache(maxsize=256)
def _patches(shape: Shape) -> list[Box]:
    if math.prod(shape) <= 4 * _PATCH:
        return [whole(shape)]
    extents = list(shape)
    while math.prod(extents) > _PATCH:
        extents[extents.index(max(extents))] //= 2
    room = [n - extent for n, extent in zip(shape, extents, strict=True)]
    return [Box(tuple(int(n * place) for n in room), tuple(extents)) for place in _PLACES]


def sample(tensor: Tensor, axes: Shape | None = None) -> Array | None:
    """Up to 256 values from a few small boxes along the diagonal; None if there are none.

    With `axes`, of the tensor with its axes in that order.
    """
    if not tensor.element_type.numeric or not tensor.size:
        return None
    try:
        if tensor.size <= _READ_WHOLE:
            array = tensor.read(0, tensor.size).reshape(tensor.shape)
            array = np.atleast_1d(array if axes is None else array.transpose(axes))
            patches = [array[box.slices] for box in _patches(array.shape)]
        else:
            turned = tensor if axes is None else views.permute(tensor, axes)
            patches = [turned.read_box(*box) for box in _patches(turned.shape)]
    except FormatError:
        return None  # the comparison will report it
    with np.errstate(all="ignore"):
        values = tensor.element_type.decode(np.concatenate(patches, axis=None)).real
        values = values.astype(np.float64)
    return values if np.abs(values).max() < 1e100 else np.nan_to_num(values).clip(-1e100, 1e100)


def distance(wanted: Array, found: Array | None) -> float:
    """Between two samples, relative to the first."""
    if found is None:
        return math.inf
    return math.sqrt(((wanted - found) ** 2).sum() / ((wanted**2).sum() + 1e-200))


def are_copies(members: list[Member]) -> bool:
    """Equal matrices that are not constant."""
    tensors = list(tensors_in({str(at): member for at, member in enumerate(members)}).values())
    samples = [sample(tensor) for tensor in tensors if len(tensor.shape) > 1]
    if len(samples) < len(members) or (first := samples[0]) is None:
        return False
    are_equal = all(other is not None and np.array_equal(first, other) for other in samples)
    return are_equal and bool(np.ptp(first))


def are_related(expected: Member, actual: Member) -> bool | None:
    """Whether the two vary together, in some order of the axes. None where that cannot be told."""
    tensors = list(tensors_in({"expected": expected, "actual": actual}).values())
    if len(tensors) < 2 or (wanted := sample(tensors[0])) is None or len(wanted) < _FEWEST_TO_TELL:
        return None
    shape = tensors[1].shape
    orders = [a for a in orientations(shape) if tuple(shape[n] for n in a) == tensors[0].shape]
    samples = [found for axes in orders if (found := sample(tensors[1], axes)) is not None]
    if not samples:
        return None
    varying = [found for found in samples if np.ptp(found)]
    if not (np.ptp(wanted) and varying):
        return None if np.array_equal(wanted, samples[0]) else False
    with np.errstate(all="ignore"):
        return any(abs(np.corrcoef(wanted, found)[0, 1]) > _RELATED for found in varying)


@lru_cache(maxsize=256)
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


class Resemblance(NamedTuple):
    distance: float
    expected: str
    actual: str
    axes: Shape


def _near_matches(
    expected: Mapping[str, Tensor], actual: Mapping[str, Tensor], turning: bool = True
) -> list[Resemblance]:
    """For each actual tensor and orientation, its few nearest of the same shape."""
    wanted = {tuple(sorted(leaf.shape)) for leaf in actual.values()}
    groups: dict[Shape, dict[str, Array]] = {}
    for key, leaf in expected.items():
        if tuple(sorted(leaf.shape)) in wanted and (values := sample(leaf)) is not None:
            groups.setdefault(leaf.shape, {})[key] = values
    askers: dict[Shape, list[tuple[str, Shape]]] = {}
    for key, leaf in actual.items():
        for axes in orientations(leaf.shape)[: None if turning else 1]:
            askers.setdefault(tuple(leaf.shape[axis] for axis in axes), []).append((key, axes))
    matches = []
    for shape, samples in groups.items():
        names, table = list(samples), np.stack(list(samples.values()))
        # A handful of values can be near by chance.
        farthest = NEAR * MARGIN if table.shape[1] >= _FEWEST_TO_TELL else 1e-2
        sampled = (((key, axes), sample(actual[key], axes)) for key, axes in askers.get(shape, ()))
        asked = ((label, values) for label, values in sampled if values is not None)
        energies = (table**2).sum(axis=1) + 1e-200
        for (key, axes), row, how_far in nearest_rows(table, energies, asked, farthest):
            matches.append(Resemblance(how_far, names[row], key, axes))
    # Of orders that fit equally well, the stored one sorts first.
    return sorted(matches, key=lambda match: (match.distance, match.axes))


def nearest(expected: Mapping[str, Tensor], actual: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """For each actual tensor, the few expected ones of its shape that it resembles, as it lies."""
    found: dict[str, list[str]] = {}
    for match in _near_matches(expected, actual, turning=False):
        found.setdefault(match.actual, []).append(match.expected)
    return found


def pair_by_content(
    expected: Members, actual: Members
) -> tuple[list[Resemblance], dict[str, list[str]]]:
    """The clear matches; and for each key left in doubt, those on the other side it resembles."""
    by_expected: dict[str, dict[str, Resemblance]] = {}
    by_actual: dict[str, dict[str, Resemblance]] = {}
    for match in _near_matches(tensors_in(expected), tensors_in(actual)):
        by_expected.setdefault(match.expected, {}).setdefault(match.actual, match)
        by_actual.setdefault(match.actual, {}).setdefault(match.expected, match)

    def contenders(matches: dict[str, Resemblance]) -> list[str]:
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

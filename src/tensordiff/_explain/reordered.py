"""Rows, columns or blocks in another order.

One pass reduces every slice along every axis to a number. Orders are tried on those numbers,
and only one that fits them is verified on the tensors.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from .._core import views
from .._core.dtypes import Array
from .._core.results import Finding
from .._core.tensor import CHUNK, Tensor
from .._metrics.regions import agree, cut_order, tiles
from .suspect import Suspect

_LONGEST_AXIS = 1 << 21
_MOST_BLOCKS = 64
_MOST_VERIFIED = 4
Candidate = tuple[Array, str, str | None]  # an order, its description and its rule


def slices_name(axis: int, dimensions: int) -> str:
    if dimensions <= 2:
        return ("elements", "rows", "columns")[dimensions - 1 + axis]
    return f"positions of axis {axis}"


def _fingerprints(tensor: Tensor) -> list[Array]:
    """For each axis, a random projection of each slice along it."""
    generator = np.random.default_rng(0)
    weights = [generator.standard_normal(extent) for extent in tensor.shape]
    prints = [np.zeros(extent) for extent in tensor.shape]
    axes = list(range(len(tensor.shape)))
    for tile in tiles(tensor.shape, 2 * CHUNK, cut_order(tensor)):
        values = tile.values(tensor).real.astype(np.float64)
        values[~(np.abs(values) < 1e100)] = 0
        for axis in axes:
            projected = values
            for other in axes[:axis:-1]:
                projected = np.einsum("...i,i", projected, weights[other][tile.slices[other]])
            for other in axes[:axis]:
                projected = np.einsum("i...,i", projected, weights[other][tile.slices[other]])
            prints[axis][tile.slices[axis]] += projected
    return prints


def _divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def _block_orders(
    expected: Array, actual: Array, name: str, fewest: int, most: int
) -> Iterator[Candidate]:
    length = len(expected)
    for count in (d for d in _divisors(length) if fewest <= d <= min(most, length // 2)):
        ours, theirs = expected.reshape(count, -1)[:, :64], actual.reshape(count, -1)[:, :64]
        blocks = ((ours[:, None] - theirs) ** 2).sum(axis=2).argmin(axis=1).tolist()
        if sorted(blocks) == list(range(count)) != blocks:
            hint = "fused QKV order" if count == 3 else "shard or fusion order"
            text = f"{count} blocks of {name} in another order, {blocks} (as in {hint})"
            yield views.block_order(length, blocks), text, f"blocks = {blocks}"


def _candidates(expected: Array, actual: Array, name: str) -> Iterator[Candidate]:
    """Orders of `actual` that might give `expected`, the simplest first."""
    length = len(expected)
    yield from _block_orders(expected, actual, name, 2, 4)
    for half in (d for d in _divisors(length // 2) if 1 < d <= 1024 and length % 2 == 0):
        text = f"{name} permuted as in rotary interleave (head size {2 * half})"
        for groups in ([-1, half, 2, 1], [-1, 2, half, 1]):
            yield views.regrouping(length, groups), text, f"regroup = {groups}"
    for parts in (3, 2):
        for count in (
            d for d in _divisors(length // parts) if 1 < d <= 256 and length % parts == 0
        ):
            text = f"{name} of {parts} fused parts interleaved by {count} heads or shards"
            for groups in ([1, count, parts, -1], [1, parts, count, -1]):
                yield views.regrouping(length, groups), text, f"regroup = {groups}"
    yield from _block_orders(expected, actual, name, 5, _MOST_BLOCKS)
    order = np.empty(length, np.intp)
    order[np.argsort(expected, kind="stable")] = np.argsort(actual, kind="stable")
    moved = np.flatnonzero(order != np.arange(length))
    text = (
        f"{name} {moved[0]} and {moved[1]} are swapped"
        if len(moved) == 2
        else f"{name} in another order"
    )
    yield order, text, None


def permuted(suspect: Suspect) -> Finding | None:
    expected, actual, bounds, _ = suspect
    if not expected.shape or max(expected.shape) > _LONGEST_AXIS or expected.shape != actual.shape:
        return None
    noise = max(suspect.eps, bounds.rtol, 1e-9)
    prints = zip(_fingerprints(expected), _fingerprints(actual), strict=True)
    for axis, (ours, theirs) in enumerate(prints):
        slack = noise * np.linalg.norm(ours) + bounds.atol * math.sqrt(expected.size)
        # Sorting gives the closest order there is; if that is far, so are all the others.
        if np.linalg.norm(np.sort(ours) - np.sort(theirs)) > 2 * slack:
            continue
        name = slices_name(axis, len(expected.shape))
        fitting = (
            c
            for c in _candidates(ours, theirs, name)
            if np.linalg.norm(ours - theirs[c[0]]) <= 2 * slack
        )
        for _, (order, text, rule) in zip(range(_MOST_VERIFIED), fitting, strict=False):
            if agree(expected, views.Reordered(actual, axis, order), bounds):
                return Finding(
                    "permuted", text, rule and rule + (f"\naxis = {axis}" if axis else "")
                )
    return None

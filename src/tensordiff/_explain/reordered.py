"""Rows, columns or blocks in another order.

The scan reduces every slice along every axis to a number. Orders are tried on those numbers,
and only one that fits them is verified on the tensors.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensordiff._model.results import Finding
from tensordiff._tensor import views
from tensordiff._tensor.dtypes import Array

from .evidence import LONGEST_PRINTED_AXIS, SlicePrints
from .suspect import Suspect

_MOST_BLOCKS = 64
_MOST_VERIFIED = 4
_MOST_LISTED = 16


class Candidate(NamedTuple):
    order: Array
    text: str
    rule: str | None


def slices_name(axis: int, dimensions: int, plural: bool = True) -> str:
    ending = "s" if plural else ""
    if dimensions <= 2:
        return ("element", "row", "column")[dimensions - 1 + axis] + ending
    return f"position{ending} of axis {axis}"


def _divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def _block_orders(
    expected: Array, actual: Array, name: str, fewest: int, most: int
) -> Iterator[Candidate]:
    length = len(expected)
    for count in (d for d in _divisors(length) if fewest <= d <= min(most, length // 2)):
        of_expected, of_actual = (
            expected.reshape(count, -1)[:, :64],
            actual.reshape(count, -1)[:, :64],
        )
        blocks = ((of_expected[:, None] - of_actual) ** 2).sum(axis=2).argmin(axis=1).tolist()
        if sorted(blocks) == list(range(count)) != blocks:
            hint = "fused QKV order" if count == 3 else "shard or fusion order"
            text = f"{count} blocks of {name} in another order, {blocks} (as in {hint})"
            yield Candidate(views.block_order(length, blocks), text, f"blocks = {blocks}")


def _regroupings(length: int, name: str) -> Iterator[tuple[str, list[int]]]:
    for half in _divisors(length // 2) if length % 2 == 0 else ():
        if 1 < half <= 1024:
            text = f"{name} permuted as in rotary interleave (head size {2 * half})"
            yield text, [-1, half, 2, 1]
            yield text, [-1, 2, half, 1]
    for parts in (3, 2):
        for count in _divisors(length // parts) if length % parts == 0 else ():
            if 1 < count <= 256:
                text = f"{name} of {parts} fused parts interleaved by {count} heads or shards"
                yield text, [1, count, parts, -1]
                yield text, [1, parts, count, -1]


def _candidates(expected: Array, actual: Array, name: str) -> Iterator[Candidate]:
    """Orders of `actual` that might give `expected`, the simplest first."""
    length = len(expected)
    yield from _block_orders(expected, actual, name, 2, 4)
    for text, groups in _regroupings(length, name):
        yield Candidate(views.regrouping(length, groups), text, f"regroup = {groups}")
    yield from _block_orders(expected, actual, name, 5, _MOST_BLOCKS)
    order = np.empty(length, np.intp)
    order[np.argsort(expected, kind="stable")] = np.argsort(actual, kind="stable")
    moved = np.flatnonzero(order != np.arange(length))
    text = (
        f"{name} {moved[0]} and {moved[1]} are swapped"
        if len(moved) == 2
        else f"{name} in another order"
    )
    if len(moved) > 2 and length <= _MOST_LISTED:
        text += f": expected's 0, 1, 2... are actual's {order.tolist()}"
    yield Candidate(order, text, None)


def _distance(first: Array, second: Array) -> float:
    gaps = first - second
    return math.sqrt(np.einsum("i,i", gaps, gaps))


def permuted(suspect: Suspect) -> Finding | None:
    shape, bounds = suspect.expected.shape, suspect.bounds
    if not (suspect.may_be_rearranged and shape and max(shape) <= LONGEST_PRINTED_AXIS):
        return None
    noise = max(suspect.eps, bounds.rtol, suspect.noise, 1e-9)
    prints = suspect.evidence(SlicePrints, always=True)
    for axis, extent in enumerate(shape):
        of_expected, of_actual = prints.along(axis, extent)
        slack = noise * np.linalg.norm(of_expected) + bounds.atol * math.sqrt(suspect.expected.size)
        # Sorting gives the closest order there is; if that is far, so are all the others.
        if _distance(np.sort(of_expected), np.sort(of_actual)) > 2 * slack:
            continue
        farthest = min(2 * slack, _distance(of_expected, of_actual) / 2)
        fitting = (
            candidate
            for candidate in _candidates(of_expected, of_actual, slices_name(axis, len(shape)))
            if _distance(of_expected, of_actual[candidate.order]) <= farthest
        )
        for order, text, rule in itertools.islice(fitting, _MOST_VERIFIED):
            if fit := suspect.fit(views.Reordered(suspect.actual, axis, order)):
                rule = f"{rule}\naxis = {axis}" if rule and axis else rule
                return suspect.found(fit, "permuted", text, rule)
    return None

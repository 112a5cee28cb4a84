"""Rows, columns or blocks in another order.

The scan reduces every slice along every axis to a number. Orders are tried on those numbers,
and only one that fits them is verified on the tensors.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from tensordiff._base.records import NamedTuple
from tensordiff._kernel.tally import Bounds
from tensordiff._model.results import Finding
from tensordiff._scan.task import agree
from tensordiff._tensor import dtypes, views
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import Tensor

from .chance import ENOUGH_BITS, Samples, bits_to_choose_an_order
from .evidence import LONGEST_PRINTED_AXIS, SlicePrints
from .suspect import Fit, Suspect

_MOST_BLOCKS = 64
_BLOCKS_AT_ONCE = 8  # among 64 unrelated blocks, about so many find the same nearest one
_MOST_VERIFIED = 4
_MOST_LISTED = 16
_SAMPLED_PLACES = 256
# Between a slice and its match, over that to the next slice. Unrelated ones have 1 or more.
_MOST_GAP = 0.25


class Candidate(NamedTuple):
    order: Array
    text: str
    rule: str | None
    bits_to_choose: float | None = 0.0  # None for an order that was read off the values


def slices_name(axis: int, dimensions: int, plural: bool = True) -> str:
    ending = "s" if plural else ""
    if dimensions <= 2:
        return ("element", "row", "column")[dimensions - 1 + axis] + ending
    return f"position{ending} of axis {axis}"


@lru_cache(maxsize=256)
def _divisors(number: int) -> tuple[int, ...]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return tuple(sorted({*small, *(number // d for d in small)}))


def _nearest_blocks(expected: Array, actual: Array) -> list[int]:
    """Actual's nearest row to each of expected's. It stops early where two have the same."""
    blocks: list[int] = []
    for start in range(0, len(expected), _BLOCKS_AT_ONCE):
        gaps = expected[start : start + _BLOCKS_AT_ONCE, None] - actual
        blocks += (gaps**2).sum(axis=2).argmin(axis=1).tolist()
        if len(set(blocks)) < len(blocks):
            break
    return blocks


def _block_orders(
    expected: Array, actual: Array, name: str, fewest: int, most: int
) -> Iterator[Candidate]:
    length = len(expected)
    for count in (d for d in _divisors(length) if fewest <= d <= min(most, length // 2)):
        of_expected, of_actual = (
            expected.reshape(count, -1)[:, :64],
            actual.reshape(count, -1)[:, :64],
        )
        blocks = _nearest_blocks(of_expected, of_actual)
        if sorted(blocks) == list(range(count)) != blocks:
            hint = "fused QKV order" if count == 3 else "shard or fusion order"
            text = f"{count} blocks of {name} in another order, {blocks} (as in {hint})"
            order, rule = views.block_order(length, blocks), f"blocks = {blocks}"
            yield Candidate(order, text, rule, bits_to_choose_an_order(count))


class _Regrouping(NamedTuple):
    text: str
    groups: list[int]


@lru_cache(maxsize=64)
def _regroupings(length: int) -> list[_Regrouping]:
    found = []
    for half in _divisors(length // 2) if length % 2 == 0 else ():
        if 1 < half <= 1024:
            text = f"permuted as in rotary interleave (head size {2 * half})"
            found += [_Regrouping(text, [-1, half, 2, 1]), _Regrouping(text, [-1, 2, half, 1])]
    for parts in (3, 2):
        for count in _divisors(length // parts) if length % parts == 0 else ():
            if 1 < count <= 256:
                text = f"of {parts} fused parts interleaved by {count} heads or shards"
                found += [_Regrouping(text, [1, count, parts, -1])]
                found += [_Regrouping(text, [1, parts, count, -1])]
    return found


@lru_cache(maxsize=16)
def _sampled_regroupings(length: int) -> tuple[Array, Array]:
    """Some places of an axis, and for each regrouping the places that it puts there."""
    places = np.arange(0, length, length // _SAMPLED_PLACES | 1)
    orders = [views.regrouping(length, groups)[places] for _, groups in _regroupings(length)]
    return places, np.array(orders, np.intp).reshape(-1, len(places))


def _likely_regroupings(expected: Array, actual: Array, farthest: float) -> Iterator[_Regrouping]:
    """Those that may bring the two within that distance. All are tried at once, on a sample."""
    places, orders = _sampled_regroupings(len(expected))
    gaps = actual[orders] - expected[places]
    distances = np.sqrt(np.einsum("ij,ij->i", gaps, gaps) * len(expected) / len(places))
    return itertools.compress(_regroupings(len(expected)), distances <= 2 * farthest)


def _ranking(prints: Array) -> Array:
    """Equal slices keep their order. The sort that does so is slow, and most have no equals."""
    order = np.argsort(prints)
    return order if np.diff(prints[order]).all() else np.argsort(prints, kind="stable")


def _candidates(expected: Array, actual: Array, name: str, farthest: float) -> Iterator[Candidate]:
    """Orders of `actual` that might give `expected`, the simplest first."""
    length = len(expected)
    yield from _block_orders(expected, actual, name, 2, 4)
    for text, groups in _likely_regroupings(expected, actual, farthest):
        yield Candidate(views.regrouping(length, groups), f"{name} {text}", f"regroup = {groups}")
    yield from _block_orders(expected, actual, name, 5, _MOST_BLOCKS)
    order = np.empty(length, np.intp)
    order[_ranking(expected)] = _ranking(actual)
    moved = np.flatnonzero(order != np.arange(length))
    text = (
        f"{name} {moved[0]} and {moved[1]} are swapped"
        if len(moved) == 2
        else f"{name} in another order"
    )
    if len(moved) > 2 and length <= _MOST_LISTED:
        text += f": expected's 0, 1, 2... are actual's {order.tolist()}"
    yield Candidate(order, text, None, None)


def _distance(first: Array, second: Array) -> float:
    gaps = first - second
    return math.sqrt(np.einsum("i,i", gaps, gaps))


def _fit_by_sorting(
    suspect: Suspect, restored: Tensor, prints: tuple[Array, Array], order: Array
) -> Fit | None:
    """Sorting brings any two draws of one distribution close, so closeness is not enough."""
    of_expected, of_restored = prints[0], prints[1][order]
    moved = order != np.arange(len(order))
    # By hand, since NumPy's `unique` and `median` first import its masked arrays.
    spacings = np.diff(np.sort(of_expected))
    spacings = np.sort(spacings[spacings > 0])
    if not (moved.any() and len(spacings)):
        return None
    median = (spacings[(len(spacings) - 1) // 2] + spacings[len(spacings) // 2]) / 2
    gaps, most = np.abs(of_expected - of_restored)[moved], _MOST_GAP * median
    if len(order) < suspect.expected.size:
        bits = bits_to_choose_an_order(int(moved.sum()))
        return suspect.fit(restored, bits_to_choose=bits) if gaps.mean() <= most else None
    if not (gaps.max() <= most or _is_a_copy(suspect, restored)):
        return None
    # Of single elements, it is the distinct values that must recur, each as often as before.
    distinct = len(np.unique(of_expected[moved]))
    bits = distinct * Samples.of(suspect.expected, restored).bits_between_neighbours()
    return suspect.match(restored, suspect.expected) if bits >= ENOUGH_BITS else None


def _is_a_copy(suspect: Suspect, restored: Tensor) -> bool:
    """But for a cast."""
    coarser = dtypes.coarser(suspect.expected.element_type, restored.element_type)
    if coarser.kind != "float":
        return False
    expected, actual = (views.recast(side, coarser) for side in (suspect.expected, restored))
    return agree(expected, actual, Bounds(0.0, 0.0))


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
        name = slices_name(axis, len(shape))
        fitting = (
            candidate
            for candidate in _candidates(of_expected, of_actual, name, farthest)
            if _distance(of_expected, of_actual[candidate.order]) <= farthest
        )
        for order, text, rule, bits in itertools.islice(fitting, _MOST_VERIFIED):
            restored = views.Reordered(suspect.actual, axis, order)
            if bits is None:
                fit = _fit_by_sorting(suspect, restored, (of_expected, of_actual), order)
            else:
                fit = suspect.fit(restored, bits_to_choose=bits)
            if fit:
                rule = f"{rule}\naxis = {axis}" if rule and axis else rule
                return suspect.found(fit, "permuted", text, rule)
    return None

"""What --consolidate leaves to the comparison: replicas, and state that an export lacks."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from tensordiff._base.phrases import some
from tensordiff._kernel.tally import Bounds
from tensordiff._model.dump import Dump, Item, Leaf
from tensordiff._outcome.notices import Discrepancy, LeftOut, Notice, Staged
from tensordiff._pairing.members import Members, Pieces, Sides
from tensordiff._pairing.request import Request
from tensordiff._scan.task import agree
from tensordiff._tensor.tensor import Tensor


def settle_consolidated(sides: Sides, request: Request) -> Staged[Sides]:
    if not request.options.consolidate:
        return Staged(sides)
    notices: list[Notice] = []
    expected, actual = dict(sides.expected), dict(sides.actual)
    for members, dump, others, other in (
        (expected, request.expected, sides.actual, request.actual),
        (actual, request.actual, sides.expected, request.expected),
    ):
        notices += _leave_out_extras(members, dump, others, other)
        if not request.options.structure_only:
            notices += _check_replicas(members, dump)
    return Staged(replace(sides, expected=expected, actual=actual), notices)


def _leave_out_extras(members: Members, dump: Dump, others: Members, other: Dump) -> list[Notice]:
    """Against an export of the model, which has none of a kind."""
    shared = {kind for key, kind in dump.extras.items() if key in others or other.extras}
    lone = {key: kind for key, kind in dump.extras.items() if kind not in shared and key in members}
    for key in lone:
        del members[key]
    return [
        LeftOut(f"{kind} on one side only", count) for kind, count in Counter(lone.values()).items()
    ]


def _are_equal(first: Leaf, second: Leaf) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.dtype == second.dtype and agree(first, second, Bounds(0.0, 0.0))
    return repr(first) == repr(second)


def _check_replicas(members: Members, dump: Dump) -> list[Notice]:
    """Where they differ, each is judged."""
    differing = []
    for key, copies in dump.replicas.items():
        item, (first, *others) = members.get(key), copies.values()
        if isinstance(item, Item) and not all(_are_equal(first, other) for other in others):
            items = tuple(item._replace(leaf=leaf) for leaf in copies.values())
            members[key] = Pieces(key, tuple(copies), items)
            if isinstance(first, Tensor) and first.element_type.inexact:  # a random state may
                differing.append(key)
    text = f"replicas differ from each other: {some(differing)}"
    return [Discrepancy(text, (dump.name,), label="replicas differ")] if differing else []

"""The replicas that --consolidate found. Where they differ from each other, each is judged."""

from __future__ import annotations

from dataclasses import replace

from tensordiff._base.phrases import some
from tensordiff._kernel.tally import Bounds
from tensordiff._model.dump import Dump, Item, Leaf
from tensordiff._outcome.codes import Code
from tensordiff._outcome.inventory import Kind
from tensordiff._outcome.notices import Notice, Staged
from tensordiff._pairing.members import Members, Pieces, Sides
from tensordiff._pairing.request import Request
from tensordiff._scan.task import agree
from tensordiff._tensor.fingerprinted import Fingerprinted
from tensordiff._tensor.tensor import Tensor


def check_replicas(sides: Sides, request: Request) -> Staged[Sides]:
    if request.options.structure_only:
        unread = tuple(dump.inventory.all_of(Kind.REPLICAS) for dump in request.dumps)
        return Staged(sides, [Notice(Code.ALLOWED, settles=unread)])
    expected, of_expected = _with_unequal_replicas(sides.expected, request.expected)
    actual, of_actual = _with_unequal_replicas(sides.actual, request.actual)
    return Staged(replace(sides, expected=expected, actual=actual), [*of_expected, *of_actual])


def are_equal(first: Leaf, second: Leaf) -> bool:
    if isinstance(first, Fingerprinted) and isinstance(second, Fingerprinted):
        is_alike = (first.dtype, first.shape) == (second.dtype, second.shape)
        return is_alike and first.marks.digest == second.marks.digest
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.dtype == second.dtype and agree(first, second, Bounds(0.0, 0.0))
    return repr(first) == repr(second)


def _with_unequal_replicas(members: Members, dump: Dump) -> Staged[Members]:
    members, differing = dict(members), []
    for key, copies in dump.replicas.items():
        item, (first, *others) = members.get(key), copies.values()
        if isinstance(item, Item) and not all(are_equal(first, other) for other in others):
            items = tuple(item._replace(leaf=leaf) for leaf in copies.values())
            members[key] = Pieces(key, tuple(copies), items)
            if isinstance(first, Tensor) and first.element_type.inexact:  # a random state may
                differing.append(key)
    # From here on, each replica shares the fate of its key.
    notices = [Notice(Code.LAYOUT, settles=(dump.inventory.all_of(Kind.REPLICAS),))]
    if differing:
        text = f"replicas differ from each other, so each is judged: {some(differing)}"
        notices.append(Notice(Code.NOTE, text, (dump.name,)))
    return Staged(members, notices)

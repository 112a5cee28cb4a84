"""The arguments that would pair the keys that are left over."""

from __future__ import annotations

from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._pairing.plan import Plan
from tensordiff._pairing.request import Request

TO_CONSOLIDATE = Notice(
    Code.LOOKS_SHARDED, "to join the files of the ranks into whole tensors", args=("--consolidate",)
)


def ways_to_pair(plan: Plan, request: Request) -> list[Notice]:
    """One step at a time: ranks are joined and codes decoded before names can be told."""
    if (sides := plan.unpaired) is None:
        return []
    if request.expected.is_per_rank or request.actual.is_per_rank:
        return [TO_CONSOLIDATE]
    from .leftovers import ways_to_pair_leftovers

    return ways_to_pair_leftovers(sides, request)

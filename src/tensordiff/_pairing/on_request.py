"""The stages that only a flag, a rule or a kind of input calls for. Each is imported only then."""

from __future__ import annotations

from tensordiff._outcome.notices import Staged

from .members import Sides
from .request import Request


def check_replicas(sides: Sides, request: Request) -> Staged[Sides]:
    if not (request.expected.replicas or request.actual.replicas):
        return Staged(sides)
    from .shards import consolidated

    return consolidated.check_replicas(sides, request)


def gather_shards(sides: Sides, request: Request) -> Staged[Sides]:
    if not request.options.shards:
        return Staged(sides)
    from .shards import ranks

    return ranks.gather_shards(sides, request)


def join_keys(sides: Sides, request: Request) -> Staged[Sides]:
    """By the rules `concat` and `stack`, in that order."""
    if not request.rules:
        return Staged(sides)
    from .rules import concat, stack

    sides, of_concat = concat.concatenate(sides, request)
    sides, of_stack = stack.stack_keys(sides, request)
    return Staged(sides, [*of_concat, *of_stack])


def split_wholes(sides: Sides, request: Request) -> Staged[Sides]:
    if not request.options.uses_known_layouts or sides.has_fixed_names:
        return Staged(sides)
    from .infer import split

    return split.split_wholes(sides, request)


def auto_pair(sides: Sides, request: Request) -> Staged[Sides]:
    if not request.options.auto_pair or sides.has_fixed_names:
        return Staged(sides)
    from .infer import auto

    return auto.auto_pair(sides, request)


def pair_tied_copies(sides: Sides, request: Request) -> Staged[Sides]:
    if not request.options.allow_tied:
        return Staged(sides)
    from . import tied

    return tied.pair_tied_copies(sides, request)

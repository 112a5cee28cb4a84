"""The way from two dumps to the list of pairs to judge, by their names."""

from __future__ import annotations

from collections.abc import Callable

from tensordiff._base import keys
from tensordiff._base.records import NamedTuple
from tensordiff._model.pair import Pair
from tensordiff._outcome.notices import Notice, Staged
from tensordiff._tensor.dtypes import Array

from . import adapter, additions, by_design, on_request, unshaped
from .infer import gguf
from .known.stage import apply_known_layouts
from .members import Inferred, Match, Sides, members_of
from .pairs import apply_rules
from .request import Request
from .rules import rename
from .rules.rescaled import undo_rescaling
from .select import select
from .stamps import without_harmless_values
from .unreadable import blame_unreadable_files, without_repeated_causes

# Each takes the two sides as the one before left them, and gives keys new names or members.
Stage = Callable[[Sides, Request], Staged[Sides]]
STAGES: tuple[Stage, ...] = (
    by_design.leaving_out(by_design.training_state),
    on_request.check_replicas,
    adapter.merge_adapter,
    on_request.gather_shards,
    rename.rename_keys,
    unshaped.pair_lone_tensors,
    on_request.join_keys,
    additions.against_a_source,
    gguf.pair_gguf,
    by_design.leaving_out(by_design.gguf_extras),
    apply_known_layouts,
    on_request.split_wholes,
    rename.apply_saved_pairs,
    on_request.auto_pair,
    on_request.split_wholes,  # again, for keys that the inferred renames have brought together
    on_request.pair_tied_copies,
    additions.without_a_partner,
    by_design.leaving_out(by_design.onnx_constants),
    by_design.leaving_out(by_design.input_gradients),
    by_design.leaving_out(by_design.attributes),
)


class Plan(NamedTuple):
    """What is to be judged. Making one reads samples at most."""

    pairs: list[Pair]
    ordered: bool  # the pairs are in the order in which their values were made
    unpaired: Sides | None = None  # for advice on names, where keys are left over that will fail
    positions: Array | None = None  # where tokens were lined up, each row's place in its sequence
    first_failure: str | None = None  # where --align already knows that expected's key will fail
    inferred: Inferred | None = None

    def with_pairs(self, pairs: list[Pair]) -> Plan:
        unpaired = self.unpaired if any(map(_is_unwanted_leftover, pairs)) else None
        return self._replace(pairs=pairs, unpaired=unpaired)


def pair_by_name(request: Request) -> Staged[Plan]:
    notices: list[Notice] = []
    sides = Sides(members_of(request.expected), members_of(request.actual))
    for stage in STAGES:
        sides, more = stage(sides, request)
        notices += more
    matches, of_selection = select(_matched(sides, request), request)
    matches, of_stamps = without_harmless_values(matches, request)
    pairs, of_rules = apply_rules(blame_unreadable_files(matches), sides, request)
    pairs, of_fitting = unshaped.fit_to_partners(pairs, request)
    pairs, of_rescaling = undo_rescaling(without_repeated_causes(pairs, request), request)
    plan = Plan(
        pairs,
        ordered=request.expected.ordered or request.actual.ordered,
        unpaired=sides if any(map(_is_unwanted_leftover, pairs)) else None,
        inferred=sides.inferred,
    )
    return Staged(
        plan, [*notices, *of_selection, *of_stamps, *of_rules, *of_fitting, *of_rescaling]
    )


def _matched(sides: Sides, request: Request) -> list[Match]:
    expected, actual = sides.expected, sides.actual
    if request.expected.ordered:
        order = list(expected | actual)
    elif request.actual.ordered:
        order = list(actual | expected)
    else:
        order = sorted(expected | actual, key=keys.natural)
    return [Match(key, expected.get(key), actual.get(key)) for key in order]


def _is_unwanted_leftover(pair: Pair) -> bool:
    if pair.set_aside:
        return False
    if pair.actual is None:
        return not pair.policy.allow_missing
    return pair.expected is None and not pair.policy.allow_unexpected

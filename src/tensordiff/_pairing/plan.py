"""The way from two dumps to the list of pairs to judge."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tensordiff._base import keys
from tensordiff._model.dump import Replay
from tensordiff._model.pair import Pair
from tensordiff._outcome.notices import Caution, Notice, Staged
from tensordiff._tensor.dtypes import Array

from . import adapter, input_gradients, onnx_constants
from .infer import auto, gguf, split
from .members import Match, Sides, members_of
from .pairs import apply_rules
from .request import Request
from .rules import concat, rename, stack
from .rules.rescaled import undo_rescaling
from .select import select
from .shards import consolidated, ranks
from .unreadable import blame_unreadable_files, without_repeated_causes

# Each takes the two sides as the one before left them, and gives keys new names or members.
Stage = Callable[[Sides, Request], Staged[Sides]]
STAGES: tuple[Stage, ...] = (
    consolidated.settle_consolidated,
    adapter.merge_adapter,
    ranks.gather_shards,
    rename.rename_keys,
    concat.concatenate,
    stack.stack_keys,
    gguf.pair_gguf,
    split.split_wholes,
    auto.auto_pair,
    split.split_wholes,  # again, for keys that the inferred renames have brought together
    onnx_constants.leave_out_constants,
    input_gradients.leave_out_if_one_sided,
)


class Plan(NamedTuple):
    pairs: list[Pair]
    ordered: bool  # the pairs are in the order in which they were made
    positions: Array | None = None  # where tokens were lined up, each row's place in its sequence
    replay: Replay | None = None  # where expected is one, and is judged as one
    first_failure: str | None = None  # where --align already knows that expected's key will fail


def make_plan(request: Request) -> Staged[Plan]:
    if request.expected.replay and request.options.trace and not request.actual.replay:
        from tensordiff._activations.replayed import replayed_pairs

        replayed, said = replayed_pairs(request)
        return Staged(Plan(replayed, ordered=True, replay=request.expected.replay), said)
    notices: list[Notice] = []
    if request.actual.replay and request.options.trace and not request.expected.replay:
        notices.append(
            Caution("actual is a replay; give it as EXPECTED to judge each module alone")
        )
    sides = Sides(members_of(request.expected), members_of(request.actual))
    for stage in STAGES:
        sides, more = stage(sides, request)
        notices += more
    matches, more = select(_matched(sides, request), request.options, request[:2])
    notices += more
    pairs, more = apply_rules(blame_unreadable_files(matches), sides, request)
    notices += more
    pairs = without_repeated_causes(pairs, request)
    pairs, more = undo_rescaling(pairs, request.options)
    notices += more
    if any(map(_is_unwanted_leftover, pairs)):
        notices += auto.suggest(sides, request)
    return Staged(Plan(pairs, request.expected.ordered or request.actual.ordered), notices)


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
    if pair.actual is None:
        return not pair.policy.allow_missing
    return pair.expected is None and not pair.policy.allow_unexpected

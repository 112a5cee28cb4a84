"""Gives each match the policy, layout and joins of the rules that name it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from tensordiff._base.errors import TensorDiffError
from tensordiff._base.glob_index import GlobIndex
from tensordiff._loading.documents import names_beside
from tensordiff._model.dump import Item
from tensordiff._model.pair import Pair
from tensordiff._model.results import Finding
from tensordiff._options.config import Rule
from tensordiff._options.options import SIDES
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice, Staged
from tensordiff._tensor.boxes import Shape

from .members import Match, Sides
from .request import Request, idle
from .rules.layout import layout_of
from .shards.assemble import SHARD_FIELDS, Assembled, assemble
from .shards.like_layers import WHOLE, on_another_axis


class RuleBook:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
        self._numbers = [number for number, rule in enumerate(rules) for _ in rule.globs]
        self._index = GlobIndex([glob for rule in rules for glob in rule.globs])

    def matching(self, names: set[str]) -> list[Rule]:
        numbers = dict.fromkeys(self._numbers[at] for at in self._index.matching(names))
        return [self._rules[number] for number in numbers]


def apply_rules(matches: list[Match], sides: Sides, request: Request) -> Staged[list[Pair]]:
    book, usual_policy = RuleBook(request.rules), request.options.policy
    pairs, ignored, used = [], [], set[str]()
    uneven: dict[tuple[int, int], None] = {}  # how many replicas each side has
    joins: dict[str, tuple[Shape, int]] = {}
    to_join_again: dict[str, tuple[int, Callable[[dict[str, Any]], Assembled]]] = {}
    for match in matches:
        key, expected, actual = match
        notes = (sides.notes[key],) if key in sides.notes else ()
        rules = book.matching(match.names) if request.rules else []
        if not rules and isinstance(expected, _AS_IT_IS) and isinstance(actual, _AS_IT_IS):
            pairs.append(Pair(key, expected, actual, usual_policy, notes))
            continue
        used.update(rule.place for rule in rules)
        fields: dict[str, Any] = {}
        policy = usual_policy
        for rule in rules:
            fields |= rule.fields
            policy = policy.overruled(rule.fields)
        if fields.get("ignore"):
            ignored.append(match)
            continue
        has_own_tolerance = bool(_TOLERANCES & fields.keys() or fields.get("exact"))
        empty = Pair(
            *(key, None, None, policy, notes, has_own_tolerance),
            may_be_rescaled=fields.get("rescaled", False),
            is_calibrated=fields.get("calibrated", False),
        )
        with_sharding = partial(assemble, match, empty, [layout_of(rules, side) for side in SIDES])
        sharding = {name: fields[name] for name in SHARD_FIELDS if name in fields}
        pair, fits, copies, axis = with_sharding(sharding)
        if axis is None and min(copies) == 1 < max(copies) and not sharding:
            axis = WHOLE
        if axis is not None and pair.tensors:
            joins[key] = pair.tensors[0].shape, axis
            to_join_again[key] = len(pairs), with_sharding
        if sides.may_lack_rank_0 and not fits:
            raise TensorDiffError(
                f"a gap in the ranks: without rank 0, the pieces of {key} do not add up"
            )
        if min(copies) < max(copies) and (min(copies) > 1 or _is_on_one_rank(match)):
            uneven[copies] = None
        pairs.append(pair)
    for key, usual in on_another_axis(joins):
        at, join = to_join_again[key]
        how = "whole on each rank" if joins[key][1] == WHOLE else f"sharded on axis {joins[key][1]}"
        text = f"{how}, but sharded in the other layers on axis {usual}"
        pair = join({"shard_axis": usual}).pair
        pairs[at] = pair._replace(notes=(Finding("shards", text),), is_explained=True)
    notices = [request.left_out(Code.NOT_SELECTED, "ignored by a rule", ignored)] if ignored else []
    if not any(pair.rank_maps for pair in pairs):  # pieces that add up show that no rank is lost
        notices += _ranks_that_may_be_lost(uneven, sides)
    return Staged(pairs, notices + _idle_rules(request, used, book, sides))


_TOLERANCES = {"rtol", "atol", "max_rel_l2", "min_cosine"}
_AS_IT_IS = (Item, type(None))


def _ranks_that_may_be_lost(uneven: Iterable[tuple[int, int]], sides: Sides) -> Iterator[Notice]:
    advice = (
        "a lost rank would not show, since no tensor is sharded; give both sides the same number"
        " of ranks"
    )
    for in_expected, in_actual in uneven:
        label = f"{in_expected} replicas against {in_actual}"
        yield Notice(Code.RANK_MAY_BE_LOST, f"{label}, and {advice}", label=label)
    if sides.may_lack_rank_0:
        text = f"the ranks of one side start at 1, and {advice}"
        yield Notice(Code.RANK_MAY_BE_LOST, text, label="no rank 0")


def _is_on_one_rank(match: Match) -> bool:
    """Replicas against a side without ranks are as they should be."""
    items = (side for side in (match.expected, match.actual) if isinstance(side, Item))
    return any(step.kind == "ranks" for item in items for step in item.transforms)


def _idle_rules(request: Request, used: set[str], book: RuleBook, sides: Sides) -> list[Notice]:
    """A rule for keys that are not selected is not idle. Renames and concats report their own."""
    places = [
        rule.place
        for rule in request.rules
        if not {"rename", "concat", "stack"} & rule.fields.keys()
    ]
    if not used.issuperset(places):
        for members in (sides.expected, sides.actual):
            for key, member in members.items():
                used.update(rule.place for rule in book.matching({key, member.key}))
    if not used.issuperset(places):
        used.update(rule.place for rule in book.matching(names_beside(request.dumps)))
    return idle(places, used)

"""The way from two dumps to the list of pairs to judge."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from .._core import keys
from .._core.dump import Dump
from .._core.errors import TensorDiffError
from .._core.options import Options
from .._core.results import Finding, Suggestion
from . import ranks, rename
from .assemble import SHARD_FIELDS, assemble
from .config import Rule
from .layout import layout_of
from .pair import SIDES, Items, Pair
from .rename import is_unreadable_file
from .select import Selector


@dataclass
class Plan:
    pairs: list[Pair] = field(default_factory=list)
    ordered: bool = False  # the pairs are in the order in which they were made
    warnings: list[str] = field(default_factory=list)
    suggestions: list[Suggestion] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)


def make_plan(expected: Dump, actual: Dump, options: Options, rules: list[Rule]) -> Plan:
    return _Planner(options, rules).run([expected, actual])


class _Planner:
    def __init__(self, options: Options, rules: list[Rule]) -> None:
        self._options, self._rules = options, rules
        self._plan = Plan()
        self._used: set[str] = set()  # the places of the rules and renames that had an effect
        self._renames = {
            "expected": [rename.parse("--rename-expected", t) for t in options.rename_expected],
            "actual": [rename.parse("--rename", text) for text in options.rename],
        }

    def run(self, dumps: list[Dump]) -> Plan:
        options, plan = self._options, self._plan
        gathered = [ranks.gather(dump, options.shards, plan.warnings) for dump in dumps]
        for glob in options.shards:
            if not any(glob in side.globs for side in gathered):
                raise TensorDiffError(f"--shards {glob} matches no folder or file name")
        expected, actual = map(self._named, SIDES, (side.items for side in gathered))
        notes: dict[str, Finding] = {}
        if options.auto_pair:
            from .auto import auto_pair

            actual, notes = auto_pair(expected, actual, options, plan.warnings)
        plan.ordered = dumps[0].ordered or dumps[1].ordered
        if plan.ordered:
            order = list(expected | actual if dumps[0].ordered else actual | expected)
        else:
            order = sorted(expected.keys() | actual.keys(), key=keys.natural)
        policy = options.policy
        pairs = [
            Pair(
                key,
                expected.get(key),
                actual.get(key),
                policy,
                (notes[key],) if key in notes else (),
            )
            for key in order
        ]
        lost_rank = any(side.from_one for side in gathered)
        for pair in _with_causes(self._selected(pairs, dumps), expected, actual):
            self._add(pair, lost_rank)
        plan.pairs = _without_repeated_causes(plan.pairs)
        if any(_is_unwanted_leftover(pair) for pair in plan.pairs):
            from .auto import suggest

            plan.suggestions = suggest(expected, actual, options)
        places = [flag.place for side in SIDES for flag in self._renames[side]]
        places += [rule.place for rule in self._rules]
        plan.warnings += [f"{place} matches no key" for place in places if place not in self._used]
        return plan

    def _named(self, side: str, items: Items) -> Items:
        rules = [rule for rule in self._rules if side in rule.sides]
        renames = self._renames[side] + [rename.from_rule(r) for r in rules if "rename" in r.fields]
        items = rename.renamed(items, renames, self._used)
        for rule in rules:
            if "concat" in rule.fields:
                items = rename.fused(items, rule, self._used)
        return items

    def _selected(self, pairs: list[Pair], dumps: list[Dump]) -> list[Pair]:
        selector, chosen = Selector(self._options), []
        objects = [{item.owner for item in dump.items.values()} for dump in dumps]
        for pair in pairs:
            if pair.expected and pair.actual:  # a rename may have given the object another key
                objects[0].add(pair.actual.owner)
                objects[1].add(pair.expected.owner)
        for pair in pairs:
            why_not = selector.why_not(pair)
            if not why_not and not (pair.expected and pair.actual):
                owner = pair.items[0].owner
                # A module against its state_dict: the other side has no object to describe.
                if owner is not None and owner not in objects[pair.actual is None]:
                    why_not = "attributes of objects that only one side has"
            if why_not:
                self._plan.left_out[why_not] += 1
                self._matching(pair)
            else:
                chosen.append(pair)
        selector.finish(dumps, self._plan.warnings)
        return chosen

    def _matching(self, pair: Pair) -> list[Rule]:
        names = pair.names if self._rules else set()
        rules = [rule for rule in self._rules if rule.matches(names)]
        self._used.update(r.place for r in rules if not {"rename", "concat"} & r.fields.keys())
        return rules

    def _add(self, pair: Pair, lost_rank: bool) -> None:
        if self._rules or self._options.shards:
            fields: dict[str, Any] = {}
            rules = self._matching(pair)
            for rule in rules:
                fields |= rule.fields
                pair = pair._replace(policy=pair.policy.overruled(rule.fields))
            if fields.get("ignore"):
                self._plan.left_out["ignored by a rule"] += 1
                return
            pair = pair._replace(
                has_own_tolerance=bool({"rtol", "atol"} & fields.keys() or fields.get("exact"))
            )
            layouts = [layout_of(rules, side) for side in SIDES]
            sharding = {name: fields[name] for name in SHARD_FIELDS if name in fields}
            pair, fits = assemble(pair, layouts, sharding)
            if lost_rank and not fits:
                raise TensorDiffError(
                    f"a gap in the ranks: without rank 0, the pieces of {pair.key} do not add up"
                )
        self._plan.pairs.append(pair)


def _is_unwanted_leftover(pair: Pair) -> bool:
    if pair.actual is None:
        return not pair.policy.allow_missing
    return pair.expected is None and not pair.policy.allow_unexpected


def _with_causes(pairs: list[Pair], expected: Items, actual: Items) -> list[Pair]:
    """A key that an unreadable file would have held is that file's error, not a missing key."""
    chosen = {pair.key for pair in pairs}
    unreadable = {
        side: {
            item.leaf.covers: item
            for key, item in items.items()
            if is_unreadable_file(item) and key in chosen
        }
        for side, items in zip(SIDES, (expected, actual), strict=True)
    }
    if not any(unreadable.values()):
        return pairs
    result = []
    for pair in pairs:
        side = "expected" if pair.expected is None else "actual"
        if len(pair.items) == 1 and not is_unreadable_file(pair.items[0]):
            parts = pair.key.split("/")
            prefixes = ("/".join(parts[:length]) for length in range(len(parts), -1, -1))
            if cause := next(filter(None, map(unreadable[side].get, prefixes)), None):
                pair = pair._replace(**{side: cause})  # type: ignore[arg-type]
        result.append(pair)
    return result


def _without_repeated_causes(pairs: list[Pair]) -> list[Pair]:
    """An unreadable file keeps its own entry unless a key that is judged reports it."""
    both = (item for pair in pairs if pair.expected and pair.actual for item in pair.items)
    reported = {id(item.leaf) for item in both if is_unreadable_file(item)}
    if not reported:
        return pairs
    return [p for p in pairs if len(p.items) == 2 or id(p.items[0].leaf) not in reported]

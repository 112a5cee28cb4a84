"""The `stack` rule: keys that differ by a number become one tensor, in numeric order."""

from __future__ import annotations

from dataclasses import replace

from tensordiff._base import keys
from tensordiff._base.errors import TensorDiffError
from tensordiff._model.dump import Fault
from tensordiff._options.config import NUMBER, Rule
from tensordiff._outcome.notices import Staged
from tensordiff._pairing.members import Fused, Member, Members, Sides, with_leaf
from tensordiff._pairing.request import Request, idle

from .rename import filled


def stack_keys(sides: Sides, request: Request) -> Staged[Sides]:
    rules, used = [rule for rule in request.rules if "stack" in rule.fields], set[str]()
    for rule in rules:
        if "expected" in rule.sides:
            sides = replace(sides, expected=_stacked(sides.expected, rule, used))
        if "actual" in rule.sides:
            sides = replace(sides, actual=_stacked(sides.actual, rule, used))
    return Staged(sides, idle([rule.place for rule in rules], used))


def _stacked(members: Members, rule: Rule, used: set[str]) -> Members:
    """Each whole takes the place of its first part."""
    pattern = rule.fields["stack"]
    before, _, after = pattern.partition(NUMBER)
    at = sum(before.count(wildcard) for wildcard in "*?")
    regex = keys.numbered_pattern(before, after)
    groups: dict[str, dict[int, Member]] = {}
    result: dict[str, Member | None] = {}
    for key, member in members.items():
        if found := regex.fullmatch(key):
            texts = list(found.groups())
            number, key = int(texts.pop(at)), filled(rule.globs[0], texts)
            if (
                key in members
                or groups.setdefault(key, {}).setdefault(number, member) is not member
            ):
                raise TensorDiffError(
                    f"{rule.place}: {member.key} and another key both become {key!r}"
                )
        result.setdefault(key, None if found else member)
    if groups:
        used.add(rule.place)
    return {key: member or _whole(groups[key], rule) for key, member in result.items()}


def _whole(numbered: dict[int, Member], rule: Rule) -> Member:
    parts = tuple(numbered[number] for number in sorted(numbered))
    shown = f"{parts[0].key} to {parts[-1].key}"
    whole = Fused(shown, parts, rule.fields.get("axis", 0), rule.place, is_stacked=True)
    absent = next(
        (n for n in range(min(min(numbered), 1), max(numbered)) if n not in numbered), None
    )
    return (
        whole
        if absent is None
        else with_leaf(whole, Fault(f"{rule.place}: number {absent} is missing"))
    )

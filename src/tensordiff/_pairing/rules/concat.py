"""The `concat` rule: several keys become the parts of one tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tensordiff._base import keys
from tensordiff._base.errors import TensorDiffError
from tensordiff._base.glob_index import GlobIndex
from tensordiff._options.config import Rule
from tensordiff._outcome.notices import Staged
from tensordiff._pairing.members import Fused, Members, Sides
from tensordiff._pairing.request import Request, idle

from .rename import filled


def concatenate(sides: Sides, request: Request) -> Staged[Sides]:
    rules = [rule for rule in request.rules if "concat" in rule.fields]
    if not rules:
        return Staged(sides)
    expected = _Fusing(sides.expected, [rule for rule in rules if "expected" in rule.sides])
    actual = _Fusing(sides.actual, [rule for rule in rules if "actual" in rule.sides])
    sides = replace(sides, expected=expected.run(), actual=actual.run())
    return Staged(sides, idle([rule.place for rule in rules], expected.used | actual.used))


class _Fusing:
    """Replaces each complete set of a rule's parts by one member, in the place of the first."""

    def __init__(self, members: Members, rules: Sequence[Rule]) -> None:
        self._members, self._rules = dict(members), rules
        self._places = {key: place for place, key in enumerate(members)}
        self._index = GlobIndex([rule.fields["concat"][0] for rule in rules])
        self._first_parts: list[dict[str, None]] = [{} for _ in rules]
        self.used: set[str] = set()
        for key in members:
            self._offer(key)

    def _offer(self, key: str) -> None:
        for number in self._index.matching([key]):
            self._first_parts[number][key] = None

    def run(self) -> Members:
        for rule, first_parts in zip(self._rules, self._first_parts, strict=True):
            self._apply(rule, list(first_parts))
        return {
            key: self._members[key] for key in sorted(self._members, key=self._places.__getitem__)
        }

    def _apply(self, rule: Rule, first_parts: list[str]) -> None:
        globs, wholes, absorbed = rule.fields["concat"], [], set()
        for key in first_parts:
            texts = keys.wildcard_texts(globs[0], key)
            names = [filled(glob, texts) for glob in globs]
            if all(name in self._members for name in names):
                parts = tuple(self._members[name] for name in names)
                shown = " + ".join(part.key for part in parts)
                whole = Fused(shown, parts, rule.fields.get("axis", 0), rule.place)
                wholes.append((filled(rule.globs[0], texts), whole, self._places[key]))
                absorbed.update(names)
                self.used.add(rule.place)
        for name in absorbed:
            del self._members[name]
        for key, whole, place in wholes:
            if key in self._members:
                other = self._members[key].key
                raise TensorDiffError(f"{rule.place}: {other} and {whole.key} both become {key!r}")
            self._members[key], self._places[key] = whole, place
            self._offer(key)

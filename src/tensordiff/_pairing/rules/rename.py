"""New names for a side's keys, from --rename and from rules."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from tensordiff._base import keys
from tensordiff._base.errors import TensorDiffError
from tensordiff._base.glob_index import GlobIndex
from tensordiff._base.records import NamedTuple
from tensordiff._model.dump import UnreadableFile
from tensordiff._options.config import Rule
from tensordiff._outcome.notices import Staged
from tensordiff._pairing.members import Members, Sides
from tensordiff._pairing.request import Request, idle

ARROW = "=>"


class Rename(NamedTuple):
    pattern: re.Pattern[str]
    replacement: str
    place: str = ""

    def __call__(self, key: str) -> str:
        return self.pattern.sub(self.replacement, key)

    @property
    def text(self) -> str:
        # The last arrow parts the two, so one in the replacement is spelled in octal.
        return self.pattern.pattern + ARROW + self.replacement.replace(ARROW, r"=\076")


def parse(flag: str, text: str) -> Rename:
    pattern, arrow, replacement = text.rpartition(ARROW)
    place = f"{flag} '{text}'"
    if not arrow:
        raise TensorDiffError(f"{place}: write it as 'REGEX{ARROW}TEXT'")
    try:
        rename = Rename(re.compile(pattern), replacement, place)
        rename("")
    except (re.error, IndexError, OverflowError) as error:
        raise TensorDiffError(f"{place}: {error}") from None
    return rename


def filled(glob: str, texts: Iterable[str]) -> str:
    """The glob with its wildcards replaced, in order."""
    remaining = iter(texts)
    return re.sub(r"[*?]", lambda _: next(remaining), glob)


class Renaming:
    """Regular expressions, then rules, each applied to the key as the one before left it."""

    def __init__(self, renames: Sequence[Rename], rules: Sequence[Rule] = ()) -> None:
        self._renames, self._rules = renames, rules
        self._index = GlobIndex([rule.globs[0] for rule in rules])
        self.used: set[str] = set()  # the places of those that changed a key

    def apply(self, members: Members) -> Members:
        if not (self._renames or self._rules):
            return members
        result: Members = {}
        causes: dict[str, str] = {}
        for key, member in members.items():
            key, cause = (key, "") if isinstance(member, UnreadableFile) else self.renamed(key)
            if key in result:
                both = f"{result[key].key} and {member.key}"
                raise TensorDiffError(f"{cause or causes[key]}: {both} both become {key!r}")
            result[key], causes[key] = member, cause
        return result

    def renamed(self, key: str) -> tuple[str, str]:
        """The new key, and the place of the last step that changed it."""
        changed_by = []
        for rename in self._renames:
            if (new := rename(key)) != key:
                key = new
                changed_by.append(rename.place)
        last = -1
        while later := [at for at in self._index.matching([key]) if at > last]:
            last, rule = later[0], self._rules[later[0]]
            new = filled(rule.fields["rename"], keys.wildcard_texts(rule.globs[0], key))
            if new != key:
                key = new
                changed_by.append(rule.place)
        self.used.update(changed_by)
        return key, changed_by[-1] if changed_by else ""


def renamed(members: Members, names: Mapping[str, str]) -> Members:
    result: Members = {}
    for key, member in members.items():
        if (name := names.get(key, key)) in result:
            raise TensorDiffError(f"{result[name].key} and {member.key} both become {name!r}")
        result[name] = member
    return result


def apply_saved_pairs(sides: Sides, request: Request) -> Staged[Sides]:
    """A config's [pairs], which come after the known layouts, as the inference did."""
    if not (pairs := request.options.pairs):
        return Staged(sides)
    index, names = GlobIndex([glob for glob, _ in pairs]), {}
    for key, member in sides.actual.items():
        if key not in sides.expected and not isinstance(member, UnreadableFile):
            for at in index.matching([key])[:1]:
                names[key] = filled(pairs[at][1], keys.wildcard_texts(pairs[at][0], key))
    return Staged(replace(sides, actual=renamed(sides.actual, names)))


def rename_keys(sides: Sides, request: Request) -> Staged[Sides]:
    of_expected = [parse("--rename-expected", text) for text in request.options.rename_expected]
    of_actual = [parse("--rename", text) for text in request.options.rename]
    rules = [rule for rule in request.rules if "rename" in rule.fields]
    expected = Renaming(of_expected, [rule for rule in rules if "expected" in rule.sides])
    actual = Renaming(of_actual, [rule for rule in rules if "actual" in rule.sides])
    sides = replace(
        sides, expected=expected.apply(sides.expected), actual=actual.apply(sides.actual)
    )
    places = [rename.place for rename in of_expected + of_actual]
    places += [rule.place for rule in rules if "concat" not in rule.fields]
    return Staged(sides, idle(places, expected.used | actual.used))

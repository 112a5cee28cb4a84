"""--attributes, --include, --exclude and --tensors-only."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from tensordiff._base import keys
from tensordiff._base.errors import TensorDiffError
from tensordiff._base.glob_index import GlobIndex
from tensordiff._loading.untyped import RawRules
from tensordiff._model.dump import Dump, Fault, UnreadableFile
from tensordiff._options.options import Selecting
from tensordiff._outcome.notices import Caution, LeftOut, Notice, Staged
from tensordiff._tensor.tensor import Tensor

from .members import Match, first_item, items_of
from .request import idle


class _Globs:
    """A flag's globs, and which of them have matched."""

    def __init__(self, globs: Sequence[str]) -> None:
        self._globs, self._index = globs, GlobIndex(globs)
        self.used: set[str] = set()

    def match(self, names: set[str]) -> bool:
        found = self._index.matching(names)
        self.used.update(self._globs[at] for at in found)
        return bool(found)


class Selector:
    def __init__(self, options: Selecting) -> None:
        self._options = options
        self._include, self._exclude = _Globs(options.include), _Globs(options.exclude)
        self._used_attributes: set[str] = set()

    def why_not(self, match: Match) -> str | None:
        """Why it is left out, or None when it is selected."""
        options = self._options
        if options.attributes or options.include or options.exclude:
            names = match.names
            excluded = self._exclude.match(names)
            below = self._is_below_an_attribute(match) or not options.attributes
            included = self._include.match(names) or not options.include
            # Nobody knows what an unreadable file holds, so only naming it leaves it out.
            is_unreadable = any(isinstance(member, UnreadableFile) for member in match.members)
            if excluded or not ((below and included) or is_unreadable):
                return "not selected"
        if options.tensors_only:
            leaves = (item.leaf for member in match.members for item in items_of(member))
            if not any(isinstance(leaf, Tensor | Fault) for leaf in leaves):
                return "not tensors"
        return None

    def _is_below_an_attribute(self, match: Match) -> bool:
        names = match.names | {first_item(member).inner for member in match.members}
        found = {
            attribute
            for attribute in self._options.attributes
            if any(keys.is_below(name, attribute.rstrip("/")) for name in names)
        }
        self._used_attributes |= found
        return bool(found)

    def finish(self, dumps: Sequence[Dump]) -> list[Caution]:
        """Refuse a selector that matched nothing. An idle --exclude hides nothing, so it warns."""
        options = self._options
        for glob in RawRules(options.raw).globs:
            if not any(glob in dump.raw_globs for dump in dumps):
                raise TensorDiffError(f"--raw {glob} matches no file or untyped array")
        for flag, selectors, used in (
            ("--attributes", options.attributes, self._used_attributes),
            ("--include", options.include, self._include.used),
        ):
            for selector in selectors:
                if selector not in used:
                    hint = _hint(selector, dumps)
                    raise TensorDiffError(f"{flag} {selector} matches no key{hint}")
        self._exclude.match({name for dump in dumps for name in (*dump.side_files, *dump.foreign)})
        used = {f"--exclude {glob}" for glob in self._exclude.used}
        return idle([f"--exclude {glob}" for glob in options.exclude], used)


def _hint(selector: str, dumps: Sequence[Dump]) -> str:
    known = [key for dump in dumps for key in dump.items]
    if not known:
        return ""
    part = selector.strip("*").replace("/", ".")
    like = next((key for key in known if part in key.replace("/", ".")), known[0])
    return f"; keys look like {like}, and a glob must match a whole one"


def select(matches: list[Match], options: Selecting, dumps: Sequence[Dump]) -> Staged[list[Match]]:
    selector, chosen, left_out = Selector(options), [], Counter[str]()
    undescribed = set(_attributes_of_lone_objects(matches, dumps))
    for match in matches:
        why_not = selector.why_not(match)
        if not why_not and match.key in undescribed:
            why_not = "attributes of objects that only one side has"
        if why_not:
            left_out[why_not] += 1
        else:
            chosen.append(match)
    notices: list[Notice] = [LeftOut(why, count) for why, count in left_out.items()]
    return Staged(chosen, [*notices, *selector.finish(dumps)])


def _attributes_of_lone_objects(matches: list[Match], dumps: Sequence[Dump]) -> Iterator[str]:
    """A module against its state_dict: the other side has no object to describe."""
    in_expected, in_actual = ({item.owner for item in dump.items.values()} for dump in dumps)
    if in_expected | in_actual <= {None}:
        return
    for _, expected, actual in matches:
        if expected and actual:  # a rename may have given the object another key
            in_expected.add(first_item(actual).owner)
            in_actual.add(first_item(expected).owner)
    for match in matches:
        if len(match.members) == 1:
            owner = first_item(match.members[0]).owner
            if owner is not None and owner not in (in_expected if match.actual else in_actual):
                yield match.key

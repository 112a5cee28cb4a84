"""--attributes, --include, --exclude and --tensors-only."""

from __future__ import annotations

from collections.abc import Sequence

from tensordiff._base import keys
from tensordiff._base.errors import TensorDiffError
from tensordiff._base.glob_index import GlobIndex
from tensordiff._loading.documents import names_beside
from tensordiff._loading.untyped import RawRules
from tensordiff._model.dump import Dump, Fault, Item, UnreadableFile
from tensordiff._options.options import Selecting
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice, Staged
from tensordiff._tensor.tensor import Tensor

from .members import Match, first_item, items_of, members_of
from .request import Request, idle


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

    def _has_idle_selectors(self) -> bool:
        options = self._options
        return not (
            self._include.used.issuperset(options.include)
            and self._exclude.used.issuperset(options.exclude)
            and self._used_attributes.issuperset(options.attributes)
        )

    def finish(self, dumps: Sequence[Dump]) -> list[Notice]:
        """Refuse a selector that matched nothing. An idle --exclude hides nothing, so it warns."""
        options = self._options
        if self._has_idle_selectors():
            beside = names_beside(dumps)
            self._include.match(beside)
            self._exclude.match(beside)
            self._used_attributes |= {
                each for each in options.attributes if each.rstrip("/") in beside
            }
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
        used = {f"--exclude {glob}" for glob in self._exclude.used}
        return idle([f"--exclude {glob}" for glob in options.exclude], used)


def _hint(selector: str, dumps: Sequence[Dump]) -> str:
    known = [key for dump in dumps for key in dump.items]
    if not known:
        return ""
    part = selector.strip("*").replace("/", ".")
    like = next((key for key in known if part in key.replace("/", ".")), known[0])
    return f"; keys look like {like}, and a glob must match a whole one"


def select(matches: list[Match], request: Request) -> Staged[list[Match]]:
    selector, chosen = Selector(request.options), []
    left_out: dict[str, list[Match]] = {}
    for match in matches:
        if why_not := selector.why_not(match):
            left_out.setdefault(why_not, []).append(match)
        else:
            chosen.append(match)
    notices = [request.left_out(Code.NOT_SELECTED, *each) for each in left_out.items()]
    return Staged(chosen, [*notices, *selector.finish(request.dumps)])


def select_items(
    dumps: Sequence[Dump], options: Selecting, with_attributes: bool = False
) -> Staged[list[list[Item]]]:
    """The selected items of each dump, for a command that pairs nothing."""
    selector, selections, notices = Selector(options), [], []
    for dump in dumps:
        by_reason: dict[str | None, list[Item]] = {}
        for key, member in members_of(dump).items():
            item, why_not = first_item(member), selector.why_not(Match(key, member, None))
            if (
                not why_not
                and item.owner is not None
                and not (with_attributes or options.attributes)
            ):
                why_not = "classes and settings of objects (select them with --attributes)"
            by_reason.setdefault(why_not, []).append(item)
        selections.append(by_reason.get(None, []))
        notices += [
            dump.left_out(Code.NOT_SELECTED, why, items) for why, items in by_reason.items() if why
        ]
    return Staged(selections, [*notices, *selector.finish(dumps)])


def readable_items(
    dump: Dump, options: Selecting, with_attributes: bool = False
) -> Staged[list[Item]]:
    """Its selected items, for a command that cannot go on if one of them is unreadable."""
    dump.unreadable |= {key: weights.as_unreadable for key, weights in dump.foreign.items()}
    (items,), notices = select_items([dump], options, with_attributes)
    for item in items:
        if item.error:
            raise TensorDiffError(item.error)
    return Staged(items, notices)

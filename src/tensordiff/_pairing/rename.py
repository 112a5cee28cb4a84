"""Changes to the names of a side's items: renames and concatenations."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .._core import keys
from .._core.dump import Fault, Item
from .._core.errors import TensorDiffError
from .config import Rule
from .pair import Items

ARROW = "=>"


class Rename(NamedTuple):
    pattern: re.Pattern[str]
    replacement: str
    place: str = ""

    def __call__(self, key: str) -> str:
        return self.pattern.sub(self.replacement, key)

    @property
    def text(self) -> str:
        return f"{self.pattern.pattern}{ARROW}{self.replacement}"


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


def _filled(glob: str, texts: Iterable[str]) -> str:
    remaining = iter(texts)
    return re.sub(r"[*?]", lambda _: next(remaining), glob)


def from_rule(rule: Rule) -> Rename:
    pattern = keys.glob_pattern(rule.globs[0])
    groups = (rf"\g<{number}>" for number in range(1, pattern.groups + 1))
    replacement = _filled(rule.fields["rename"].replace("\\", "\\\\"), groups)
    return Rename(re.compile(rf"\A{pattern.pattern}\Z", re.DOTALL), replacement, rule.place)


def is_unreadable_file(item: Item) -> bool:
    return isinstance(item.leaf, Fault) and item.leaf.covers is not None


def renamed(items: Items, renames: Sequence[Rename], used: set[str]) -> Items:
    """The places of the renames that changed a key are added to `used`."""
    if not renames:
        return items
    result: Items = {}
    causes: dict[str, str] = {}
    for key, item in items.items():
        cause = ""
        for rename in () if is_unreadable_file(item) else renames:
            if (new := rename(key)) != key:
                key, cause = new, rename.place
                used.add(cause)
        if key in result:
            raise TensorDiffError(
                f"{cause or causes[key]}: {result[key].key} and {item.key} both become {key!r}"
            )
        result[key], causes[key] = item, cause
    return result


class Fused(NamedTuple):
    """Items to concatenate, once any shards of them are joined."""

    parts: tuple[Item, ...]
    axis: int
    place: str


def fused(items: Items, rule: Rule, used: set[str]) -> Items:
    """Replace each complete set of the rule's parts by one item, in the place of the first."""
    globs, replaced, absorbed = rule.fields["concat"], {}, set()
    for key in items:
        if found := keys.glob_pattern(globs[0]).fullmatch(key):
            names = [_filled(glob, found.groups()) for glob in globs]
            if all(name in items for name in names):
                parts = tuple(items[name] for name in names)
                leaf = Fused(parts, rule.fields.get("axis", 0), rule.place)
                whole = parts[0]._replace(key=" + ".join(part.key for part in parts), leaf=leaf)
                replaced[key] = _filled(rule.globs[0], found.groups()), whole
                absorbed.update(names)
                used.add(rule.place)
    result: Items = {}
    for key, item in items.items():
        if key in replaced or key not in absorbed:
            key, item = replaced.get(key, (key, item))
            if key in result:
                raise TensorDiffError(
                    f"{rule.place}: {result[key].key} and {item.key} both become {key!r}"
                )
            result[key] = item
    return result

"""Finds the other side's key for a name that a table gives, whatever wraps either of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator


def _cuts(name: str) -> Iterator[tuple[str, str]]:
    """Each way to part it into a prefix and whole words, the shortest prefix first."""
    yield "", name
    for at, character in enumerate(name, 1):
        if character in "./":
            yield name[:at], name[at:]


class KeyFinder:
    """The wrappers are those under which most of `names` meet a key."""

    def __init__(self, names: Iterable[str], keys: Iterable[str]) -> None:
        self._keys = set(keys)
        self._prefixes_of: dict[str, list[str]] = {}
        for key in sorted(self._keys):
            for prefix, ending in _cuts(key):
                self._prefixes_of.setdefault(ending, []).append(prefix)
        votes = Counter(wrappers for name in names for wrappers in self._wrappers_for(name))
        best = votes.most_common(2)
        # A tie, as between a model and its moving average, is not for a table to break.
        is_clear = len(best) == 1 or (len(best) == 2 and best[0][1] > best[1][1])
        self._of_names, self._of_keys = best[0][0] if is_clear else ("", "")

    def _wrappers_for(self, name: str) -> list[tuple[str, str]]:
        for prefix, ending in _cuts(name):
            # A layer's number is no wrapper, and `weight` alone names nothing.
            if _has_a_number(prefix) or (prefix and "." not in ending):
                break
            if of_keys := self._prefixes_of.get(ending):
                return [(prefix, each) for each in of_keys if not _has_a_number(each)]
        return []

    def find(self, name: str) -> str | None:
        if name.startswith(self._of_names):
            key = self._of_keys + name.removeprefix(self._of_names)
            if key in self._keys:
                return key
        return name if name in self._keys else None

    def find_ending(self, name: str) -> str | None:
        """The only key that ends in it."""
        prefixes = self._prefixes_of.get(name, [])
        return prefixes[0] + name if len(prefixes) == 1 else None


def _has_a_number(prefix: str) -> bool:
    return any(word.isdecimal() for word in prefix.rpartition("/")[2].split("."))

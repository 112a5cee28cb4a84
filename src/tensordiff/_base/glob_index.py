"""Finds which of many globs match a name, without trying each."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from . import keys

_FEW = 16  # so many globs are quicker to try than to look up
_PIECE = 8


class GlobIndex:
    """A glob with wildcards is filed under the rarest piece of its literal text."""

    def __init__(self, globs: Sequence[str]) -> None:
        self._globs = globs
        self._literal: dict[str, list[int]] = {}
        self._by_piece: dict[str, list[int]] = {}
        self._always_tried: list[int] = []
        wild: dict[int, set[str]] = {}
        for number, glob in enumerate(globs):
            if keys.has_wildcards(glob):
                wild[number] = _pieces_of_glob(glob)
            else:
                self._literal.setdefault(glob, []).append(number)
        counts = Counter(piece for pieces in wild.values() for piece in pieces)
        for number, pieces in wild.items():
            if len(wild) <= _FEW or not pieces:
                self._always_tried.append(number)
            else:
                rarest = min(pieces, key=lambda piece: (counts[piece], -len(piece), piece))
                self._by_piece.setdefault(rarest, []).append(number)
        self._lengths = {len(piece) for piece in self._by_piece}

    def matching(self, names: Iterable[str]) -> list[int]:
        """The places in the list of the globs that match any of the names, in rising order."""
        found: set[int] = set()
        for name in names:
            found.update(self._literal.get(name, ()))
            candidates = list(self._always_tried)
            for length in self._lengths:
                for piece in self._by_piece.keys() & _pieces(f"\0{name}\0", length):
                    candidates += self._by_piece[piece]
            found.update(n for n in candidates if keys.matches(self._globs[n], name))
        return sorted(found)


def _pieces(text: str, length: int) -> set[str]:
    return {text[start : start + length] for start in range(len(text) - length + 1)}


def _pieces_of_glob(glob: str) -> set[str]:
    texts = filter(None, re.split(r"[*?]", f"\0{glob}\0"))  # the marks tie a piece to an end
    return {piece for text in texts for piece in _pieces(text, min(len(text), _PIECE))}

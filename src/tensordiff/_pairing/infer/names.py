"""What a key's name says: which tensors are alike, in which module it lies, and what it is."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable
from functools import lru_cache

from tensordiff._base import keys
from tensordiff._conventions.modules import (
    MEANING_OF_NAME,
    ROLE_OF_WORD,
    SAME_MODULE,
    SAME_PARAMETER,
    TELLING_WORDS,
)

Template = Callable[[str], str]
Place = tuple[int, ...]
# Keras calls its layers conv2d, conv2d_1 and so on, so the underscore goes with the number.
_NUMBER = re.compile(r"_?([0-9]{1,9})(?![0-9A-Za-z])")
_WORD = re.compile(r"[^./]+")
_PART = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|[0-9]+")  # of a word, in snake case or camel case


def module_and_parameter(key: str) -> tuple[str, str]:
    cut = max(key.rfind("."), key.rfind("/"))
    return key[: max(cut, 0)], key[cut + 1 :]


def parameter_of(key: str) -> str:
    """Its last word as torch has it, without any number."""
    word = _NUMBER.sub("", module_and_parameter(key)[1]).removesuffix(":")
    return SAME_PARAMETER.get(word, word)


def family_of(key: str) -> str:
    """The same for keys that differ only in their numbers. Those of w1, w2 and w3 are no order."""
    return _WORD.sub(lambda word: SAME_MODULE.get(word[0]) or _NUMBER.sub("", word[0]), key)


def _split_at_role(key: str) -> tuple[str, str]:
    """A number in a layer's own word, as in `layers.3.norm2`, says what it does and not where."""
    module, _ = module_and_parameter(key)
    path, word = module_and_parameter(module)
    has_a_role = not word.isdecimal() and _NUMBER.search(path)
    return (path, key[len(path) :]) if has_a_role else (key, "")


def role_of(key: str) -> str:
    """The same for the tensors that do the same in each layer."""
    place, role = _split_at_role(key)
    return family_of(place) + role


def place_of(key: str) -> Place:
    """The numbers by which it differs from the others of its role."""
    return tuple(map(int, _NUMBER.findall(_split_at_role(key)[0])))


def in_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda key: ([*map(int, _NUMBER.findall(key))], keys.natural(key)))


def grouped(names: Iterable[str], template: Template) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for key in in_order(names):
        groups.setdefault(template(key), []).append(key)
    return groups


@lru_cache(maxsize=4096)
def _meanings(role: str) -> frozenset[str]:
    words = (MEANING_OF_NAME.get(w) or SAME_MODULE.get(w, w) for w in _WORD.findall(role))
    parts = (part.lower() for word in words for part in _PART.findall(word))
    return frozenset(ROLE_OF_WORD.get(part) or SAME_PARAMETER.get(part, part) for part in parts)


def likeness(first: str, second: str) -> int:
    """How many words the two keys share, in any spelling, less the telling ones that differ."""
    own, other = _meanings(role_of(first)), _meanings(role_of(second))
    return len(own & other) - len((own ^ other) & TELLING_WORDS)


def usual_relation(seen: list[tuple[Place, Place]]) -> Callable[[Place], Place] | None:
    """Each number of the second place is a constant, or one of the first's plus a constant."""
    if len({(len(first), len(second)) for first, second in seen}) > 1:
        return None
    terms = []
    for at in range(len(seen[0][1])):
        guesses = Counter(
            (source, second[at] - (*first, 0)[source])
            for first, second in seen
            for source in range(len(first) + 1)
        )
        term, count = guesses.most_common(1)[0]
        if 2 * count <= len(seen):
            return None
        terms.append(term)
    length = len(seen[0][0])
    return lambda place: (
        tuple((*place, 0)[source] + shift for source, shift in terms)
        if len(place) == length
        else ()
    )

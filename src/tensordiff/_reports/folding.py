"""Many keys as a few patterns."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from tensordiff._base import keys
from tensordiff._base.phrases import spans

_DEEPEST = 6


def fold(names: Iterable[str]) -> dict[str, list[str]]:
    """Patterns such as `layers.{0-31}.mlp`, each with exactly the keys that it stands for."""
    groups = {tuple(keys.DIGITS.split(name)): [name] for name in names}
    deepest = min(max(map(len, groups), default=0), 2 * _DEEPEST)
    for place in reversed(range(1, deepest, 2)):
        alike: dict[tuple[object, ...], list[tuple[str, ...]]] = {}
        for parts in groups:
            digits = parts[place] if place < len(parts) else ""
            foldable = digits.isdigit() and len(digits) < 10
            alike.setdefault(
                (parts[:place], parts[place + 1 :]) if foldable else (parts,), []
            ).append(parts)
        groups = {
            _merged(members, place): [name for parts in members for name in groups[parts]]
            for members in alike.values()
        }
    return {"".join(parts): members for parts, members in groups.items()}


def _merged(members: list[tuple[str, ...]], place: int) -> tuple[str, ...]:
    first = members[0]
    if len(members) == 1:
        return first
    ranges = spans(sorted(int(parts[place]) for parts in members))
    if len(ranges) > 6:
        ranges = [*ranges[:3], f"...{len(members):,} in all...", ranges[-1]]
    width = min(len(parts[place]) for parts in members)
    padded = keys.DIGITS.sub(lambda digits: digits[0].zfill(width), ",".join(ranges))
    return (*first[:place], f"{{{padded}}}", *first[place + 1 :])


def globs_for(names: Sequence[str], others: Iterable[str]) -> list[str]:
    """Few globs that match all of `names` and none of `others`; empty if there are none."""
    rest = list(others)
    globs: list[str] = []
    for pattern, members in fold(names).items():
        glob = "".join(
            part if n % 2 == 0 else "*"
            for n, part in enumerate(pattern.replace("}", "{").split("{"))
        )
        exact = len(members) > 1 and all(keys.matches(glob, name) for name in members)
        if exact and len(globs) < 20 and not any(keys.matches(glob, other) for other in rest):
            globs.append(glob)
        else:
            globs += members
    # A glob cannot spell a wildcard or a lone surrogate, so those stand for any one character.
    literal = set(names)
    globs = [
        re.sub("[*\ud800-\udfff]" if g in literal else "[\ud800-\udfff]", "?", g) for g in globs
    ]
    wild = [glob for glob in globs if keys.has_wildcards(glob)][:20]
    if not literal.isdisjoint(rest) or any(
        keys.matches(glob, name) for glob in wild for name in rest
    ):
        return []
    return globs

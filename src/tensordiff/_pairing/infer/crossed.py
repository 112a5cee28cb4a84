"""Finds roles that hold each other's values, such as a `query` that was filled from `k_proj`."""

from __future__ import annotations

import itertools

from .names import likeness

_MOST_ROLES = 200  # of one shape, that are held against each other
_MOST_CROSSED = 24


def uncrossed(partners: dict[str, str]) -> dict[str, str]:
    """In any circle of keys that are each named more like the next one's partner, they get that."""
    if not 1 < len(partners) <= _MOST_ROLES:
        return partners
    result = dict(partners)
    scores = {pair: likeness(*pair) for pair in itertools.product(partners, partners.values())}

    def prefers(key: str, rival: str) -> bool:
        return scores[key, result[rival]] > scores[key, result[key]]

    for length in 2, 3:
        doubted = [key for key in result if any(prefers(key, rival) for rival in result)]
        for circle in itertools.permutations(doubted[:_MOST_CROSSED], length):
            following = [*circle[1:], circle[0]]
            if all(map(prefers, circle, following)):
                result |= zip(circle, [result[key] for key in following], strict=True)
    return result

"""The good pairs that keep the order of both runs, and the gaps between them."""

from __future__ import annotations

import bisect


class Anchors:
    def __init__(self, pairs: list[tuple[int, int]], end: int) -> None:
        """`pairs` rise in their first halves. `end` is the number of actual's values."""
        self._chain, self._end = _rising(pairs), end

    def gap(self, at: int, slack: int = 0) -> range:
        """The values of actual between the partners of the anchors around this one of expected."""
        before = bisect.bisect_left(self._chain, (at, -1)) - 1 - slack
        after = bisect.bisect_left(self._chain, (at + 1, -1)) + slack
        first = self._chain[before][1] + 1 if before >= 0 else 0
        return range(first, self._chain[after][1] if after < len(self._chain) else self._end)


def _rising(pairs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The longest chain of them whose second halves rise too."""
    ends: list[int] = []  # for each length, the least partner that a chain can end in
    lasts: list[int] = []
    earlier: list[int] = []
    for at, (_, theirs) in enumerate(pairs):
        length = bisect.bisect_right(ends, theirs)
        ends[length : length + 1], lasts[length : length + 1] = [theirs], [at]
        earlier.append(lasts[length - 1] if length else -1)
    chain, at = [], lasts[-1] if lasts else -1
    while at >= 0:
        chain.append(pairs[at])
        at = earlier[at]
    return chain[::-1]

"""The good pairs that keep the order of both runs, and the gaps between them."""

from __future__ import annotations

import bisect


class Anchors:
    def __init__(self, pairs: list[tuple[int, int]], actual_count: int) -> None:
        """`pairs` are places in expected and in actual, sorted by the first."""
        self._chain, self._actual_count = _longest_rising(pairs), actual_count

    def gap(self, in_expected: int, slack: int = 0) -> range:
        """The values of actual between the partners of the anchors around this value of expected.

        With `slack`, that many more anchors on either side are passed over.
        """
        before = bisect.bisect_left(self._chain, (in_expected, -1)) - 1 - slack
        after = bisect.bisect_left(self._chain, (in_expected + 1, -1)) + slack
        first = self._chain[before][1] + 1 if before >= 0 else 0
        stop = self._chain[after][1] if after < len(self._chain) else self._actual_count
        return range(first, stop)


def _longest_rising(pairs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The longest chain of them whose places in actual rise too."""
    # For each length: the least place in actual that a chain can end in, and that pair's number.
    least_ends: list[int] = []
    last_pairs: list[int] = []
    predecessors: list[int] = []
    for number, (_, in_actual) in enumerate(pairs):
        length = bisect.bisect_right(least_ends, in_actual)
        least_ends[length : length + 1] = [in_actual]
        last_pairs[length : length + 1] = [number]
        predecessors.append(last_pairs[length - 1] if length else -1)
    chain, number = [], last_pairs[-1] if last_pairs else -1
    while number >= 0:
        chain.append(pairs[number])
        number = predecessors[number]
    return chain[::-1]

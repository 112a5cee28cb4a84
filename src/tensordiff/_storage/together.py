"""Reads neighbouring small ranges of a file as one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from tensordiff._base.errors import FormatError
from tensordiff._tensor.source import SLOW_SEEK, Extent, Held, WholeFile

_ALWAYS_CHEAP_GAP = 256


@contextmanager
def read_together(extents: Iterable[Extent | None]) -> Iterator[None]:
    """Within the block, reads of these extents are served from a few longer ones."""
    by_file: dict[WholeFile, list[tuple[int, int]]] = {}
    for extent in extents:
        if extent is not None:
            by_file.setdefault(extent.file, []).append(extent[1:])
    held: list[tuple[WholeFile, Held]] = []
    try:
        for file, ranges in by_file.items():
            for start, stop in _joined(ranges, file.seek_cost):
                # The read of each tensor meets the same fault, and says whose it is.
                with suppress(OSError, FormatError):
                    block = Held(start, stop, memoryview(file.read(start, stop - start)))
                    file.held.append(block)
                    held.append((file, block))
        yield
    finally:
        for file, block in held:
            file.held.remove(block)


def _joined(ranges: list[tuple[int, int]], seek_cost: int) -> Iterator[tuple[int, int]]:
    """The runs that stand for more than one range."""
    (start, stop), *rest = sorted(ranges)
    count = 1
    for first, last in rest:
        # A server's bytes are paid for, so there a gap may add only a tenth.
        cheap = (
            max(_ALWAYS_CHEAP_GAP, (last - first) // 10) if seek_cost >= SLOW_SEEK else seek_cost
        )
        if first - stop <= cheap:
            stop, count = max(stop, last), count + 1
            continue
        if count > 1:
            yield start, stop
        start, stop, count = first, last, 1
    if count > 1:
        yield start, stop

"""Tallies many tiny pairs at once, where actual is a copy of expected.

For a tensor of a few values, all the time goes into calling the kernel and unpacking its answer.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensordiff._kernel.tally import Bounds, Moments, Tally, Witness
from tensordiff._tensor.dtypes import DType

from .chunk import Measured
from .jobs import attempt
from .task import Task

_TINY = 1 << 10  # elements; from here on the kernel is quicker than NumPy, calls included
_FEWEST = 16  # pairs of one type and size, which repay NumPy's own calls
_TYPES = ("bfloat16", "float16", "float32")  # float64 holds their sums of squares


def measured_copies(tasks: Sequence[Task]) -> dict[int, Measured]:
    """By their places in `tasks`, the pairs that were found to have the same finite values."""
    groups: dict[tuple[str, int], list[int]] = {}
    for place, (tensors, bounds, makers, _) in enumerate(tasks):
        first = tensors[0]
        if bounds and not makers and 0 < first.size <= _TINY:
            if first.element_type is tensors[1].element_type:
                groups.setdefault((first.element_type.name, first.size), []).append(place)
    found: dict[int, Measured] = {}
    for (name, size), places in groups.items():
        if name in _TYPES and len(places) >= _FEWEST:
            group = [tasks[place] for place in places]
            # Where a read fails, each pair is read again alone, to learn whose fault it is.
            tallies = attempt(_tallies, group, group[0].tensors[0].element_type, size)
            if isinstance(tallies, dict):
                found |= _with_bounds({places[at]: each for at, each in tallies.items()}, tasks)
    return found


def _tallies(tasks: Sequence[Task], element: DType, size: int) -> dict[int, Tally]:
    def rows_of(tasks: Sequence[Task], side: int) -> np.ndarray:
        return np.concatenate([task.tensors[side].read(0, size) for task in tasks]).reshape(
            -1, size
        )

    # Where the first pair differs, most do, and to look at all would only add to their time.
    if rows_of(tasks[:1], 0).tobytes() != rows_of(tasks[:1], 1).tobytes():
        return {}
    expected, actual = rows_of(tasks, 0), rows_of(tasks, 1)
    has_same_bytes = (expected.view(np.uint8) == actual.view(np.uint8)).all(axis=1)
    values = element.decode(expected)
    [places] = np.nonzero(has_same_bytes & np.isfinite(values).all(axis=1))
    values = values[places].astype(np.float64)
    columns = (
        places,
        values[:, 0],
        values.mean(axis=1),
        np.sqrt(np.square(values).mean(axis=1)),
        np.abs(values).max(axis=1),
    )
    tallies = {}
    for place, first, mean, rms, peak in zip(*(each.tolist() for each in columns), strict=True):
        moments = Moments(size, Witness(0, first, first), mean, mean, rms, rms, 1.0 if rms else 0.0)
        tallies[place] = Tally(size, moments=moments, peak=peak)
    return tallies


def _with_bounds(tallies: dict[int, Tally], tasks: Sequence[Task]) -> dict[int, Measured]:
    shared: dict[Bounds | None, Bounds | None] = {}
    found = {}
    for place, tally in tallies.items():
        task = tasks[place]
        bounds = task.scaled.fitted(tally) if task.scaled else task.bounds
        found[place] = Measured(tally, bounds=shared.setdefault(bounds, bounds))
    return found

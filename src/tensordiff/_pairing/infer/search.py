"""Finds the rows of a table of samples that are nearest to other samples."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np

from tensordiff._tensor.dtypes import Array

Label = TypeVar("Label")
_NEAREST = 4  # rows that are reported for each sample
_DISTANCES_AT_ONCE = 1 << 20  # 8 MiB of float64


def nearest_rows(
    table: Array, scales: Array, asked: Iterable[tuple[Label, Array]], farthest: float
) -> Iterator[tuple[Label, int, float]]:
    """For each labelled sample, its few nearest rows: the label, the row and the distance.

    The distance is `sqrt(|sample - row|² / scale)`, with one scale for each row.
    """
    # The squared distance is one product of [sample, |sample|², 1] with these.
    factors = np.column_stack([-2 * table, np.ones(len(table)), (table**2).sum(axis=1)])
    factors /= scales[:, None]
    waiting, batch_size = iter(asked), max(_DISTANCES_AT_ONCE // max(table.shape), 1)
    while batch := list(itertools.islice(waiting, batch_size)):
        samples = np.stack([sample for _, sample in batch])
        terms = np.column_stack([samples, (samples**2).sum(axis=1), np.ones(len(batch))])
        with np.errstate(over="ignore"):
            rough = terms @ factors.T  # cancellation makes small distances inexact
        searching = np.arange(len(batch))  # the samples that may have a further near row
        for _ in range(min(_NEAREST, len(table))):
            rows = rough.argmin(axis=1)
            is_near = rough[np.arange(len(searching)), rows] <= farthest**2
            if not is_near.all():
                rough, searching, rows = rough[is_near], searching[is_near], rows[is_near]
            exact = np.sqrt(((samples[searching] - table[rows]) ** 2).sum(axis=1) / scales[rows])
            for at, row, distance in zip(
                searching.tolist(), rows.tolist(), exact.tolist(), strict=True
            ):
                yield batch[at][0], row, distance
            rough[np.arange(len(searching)), rows] = np.inf

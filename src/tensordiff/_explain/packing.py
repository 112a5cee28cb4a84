"""Codes that were packed into their words in another order, or with other zero points."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from tensordiff._model.results import Finding
from tensordiff._quantized.packed import OTHER_ORDERS, fields_of, reordered
from tensordiff._tensor import views
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import Tensor

from .suspect import Suspect


def packing(suspect: Suspect) -> Finding | None:
    if not (suspect.tally and suspect.tally.mismatched):
        return None
    for side, text, expected, actual in _misreadings(suspect):
        if suspect.fit(actual, expected):
            return Finding("packing", f"{side} has {text}")
    return None


def _misreadings(suspect: Suspect) -> Iterator[tuple[str, str, Tensor, Tensor]]:
    expected, actual = suspect.expected, suspect.actual
    for text, reading in actual.misreadings():
        yield "actual", text, expected, reading
    for text, reading in expected.misreadings():
        yield "expected", text, reading, actual
    if (
        expected.dtype == actual.dtype
        and actual.dtype in ("int32", "uint32", "uint8")
        and actual.size >= 16
    ):
        for text, order in OTHER_ORDERS.items():
            if 1 < len(order) <= 2 * actual.element_type.storage.itemsize:
                yield "actual", text, expected, views.Mapped(partial(_repacked, order, 0), actual)
        for change, word in ((-1, "high"), (1, "low")):
            text = (
                f"4-bit fields that are each one too {word}, as if the writer used another"
                " convention"
            )
            yield "actual", text, expected, views.Mapped(partial(_repacked, (0,), change), actual)


def _repacked(order: tuple[int, ...], change: int, words: Array) -> Array:
    fields = reordered(fields_of(np.ascontiguousarray(words).view(np.uint8), 4), order)
    fields = (fields + change % 16) & 15
    return (fields[::2] | fields[1::2] << 4).view(words.dtype)

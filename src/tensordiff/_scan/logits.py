"""Two tensors of logits as distributions over their last axis."""

from __future__ import annotations

import math
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from tensordiff._base.records import NamedTuple
from tensordiff._kernel.reference import mismatches
from tensordiff._kernel.softmax import kl_divergence, log_softmax, row_figures, top_mask
from tensordiff._model.results import Logits, Prediction, Token
from tensordiff._tensor.boxes import Shape, unravel
from tensordiff._tensor.dtypes import Array

from .chunk import Accumulator, Chunk

if TYPE_CHECKING:
    from .masks import RowMask

LARGEST_VOCABULARY = 1 << 22


class _Position(NamedTuple):
    """One row of each side, kept so that its tokens can be shown without another read."""

    place: Shape
    expected: Array
    actual: Array


class LogitSums(Accumulator):
    in_order = whole_rows = True

    def __init__(self, k: int, mask: RowMask | None) -> None:
        self._k, self._mask = k, mask
        self._positions = self._same_top1 = self._shared_top_k = 0
        self._kl_sum = self._kl_max = 0.0
        self._last: _Position | None = None
        self._worst: _Position | None = None
        self.nonfinite = 0  # NaN or infinities that the other side does not match

    def feed(self, chunk: Chunk) -> None:
        width = chunk.shape[-1]
        count = chunk.box.size // width
        kept = np.flatnonzero(self._mask.kept(chunk.box)) if self._mask else None
        positions = count if kept is None else len(kept)
        if not positions:
            return
        self._positions += positions
        self._last = _position(chunk, count - 1 if kept is None else int(kept[-1]))
        if chunk.tally.equal:
            self._same_top1 += positions
            self._shared_top_k += positions * self._k
            if self._yields_to(0.0):
                self._worst = self._last
            return
        figures = row_figures(chunk.sides[0], chunk.sides[1], width, self._k)
        kl, same_top1, shared_top_k = figures if kept is None else (f[kept] for f in figures)
        self._same_top1 += int(same_top1.sum())
        self._shared_top_k += int(shared_top_k.sum())
        self._kl_sum += float(kl.sum())
        worst = positions - 1 - int(kl[::-1].argmax())
        if self._yields_to(float(kl[worst])):
            self._kl_max = float(kl[worst])
            self._worst = _position(chunk, worst if kept is None else int(kept[worst]))
        if chunk.tally.nonfinite.mismatched:
            self.nonfinite += _unmatched_nonfinite(chunk, kept)

    def _yields_to(self, later_kl: float) -> bool:
        """NaN is worse than any number. Of equal positions, the later is shown."""
        return not (math.isnan(self._kl_max) or self._kl_max > later_kl)

    def merge(self, later: Self) -> None:
        if not later._positions:
            return
        if self._yields_to(later._kl_max):
            self._kl_max, self._worst = later._kl_max, later._worst
        self._last = later._last
        self._positions += later._positions
        self._same_top1 += later._same_top1
        self._shared_top_k += later._shared_top_k
        self._kl_sum += later._kl_sum
        self.nonfinite += later.nonfinite

    @cached_property
    def figures(self) -> Logits:
        assert self._last and self._worst  # a tensor of logits has a position, and a mask keeps one
        last = _prediction(self._last, self._k)
        return Logits(
            positions=self._positions,
            top_k=self._k,
            top1_agreement=self._same_top1 / self._positions,
            topk_overlap=self._shared_top_k / self._positions / self._k,
            kl_mean=self._kl_sum / self._positions,
            kl_max=self._kl_max,
            last=last,
            worst=last if self._worst.place == last.position else _prediction(self._worst, self._k),
        )


def _position(chunk: Chunk, row: int) -> _Position:
    width = chunk.shape[-1]
    expected, actual = (
        np.array(side.element_type.decode(side.stored[row * width : (row + 1) * width]))
        for side in chunk.sides
    )
    return _Position(unravel(chunk.start // width + row, chunk.shape[:-1]), expected, actual)


def _unmatched_nonfinite(chunk: Chunk, kept: Array | None) -> int:
    if kept is None:
        return chunk.tally.nonfinite.mismatched
    e, a = (side.decoded().reshape(-1, chunk.shape[-1])[kept] for side in chunk.sides)
    nonfinite = ~(np.isfinite(e) & np.isfinite(a))
    return int(mismatches(e[nonfinite], a[nonfinite], chunk.bounds).sum())


def _prediction(position: _Position, k: int) -> Prediction:
    with np.errstate(all="ignore"):
        e, a = (row.astype(np.float64)[None] for row in (position.expected, position.actual))
        return Prediction(
            position=position.place,
            kl=float(kl_divergence(e, a)[0]),
            expected_top=_tokens(e, k, sign=1),
            actual_top=_tokens(a, k, sign=1),
            expected_bottom=_tokens(e, k, sign=-1),
            actual_bottom=_tokens(a, k, sign=-1),
        )


def _tokens(row: Array, k: int, sign: int) -> tuple[Token, ...]:
    ids = np.flatnonzero(top_mask(sign * row, k)[0])
    ids = ids[np.argsort(-sign * row[0, ids], kind="stable")]
    probabilities = np.exp(log_softmax(row)[0, ids])
    return tuple(map(Token, ids.tolist(), probabilities.tolist()))

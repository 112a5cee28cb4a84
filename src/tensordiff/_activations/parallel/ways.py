"""The ways in which pieces become one tensor. Each gives a lazy view."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from tensordiff._pairing.shards.assemble import Join, joined
from tensordiff._tensor import dtypes, views
from tensordiff._tensor.dtypes import Array, DType
from tensordiff._tensor.tensor import Tensor


class Way(NamedTuple):
    kind: Literal["replicas", "sum", "axis"]
    axis: int = 0
    blocks: tuple[int, ...] = (1,)  # of a fused value, each piece has its share of every block
    rows: tuple[int, ...] = ()  # the order of the batch, where the pieces do not follow each other

    @property
    def text(self) -> str:
        if self.kind != "axis":
            return "summed" if self.kind == "sum" else "checked as replicas"
        blocks = f" in {len(self.blocks)} blocks" if self.blocks[1:] else ""
        return f"joined on axis {self.axis}{blocks}"

    def applied(self, pieces: Sequence[Tensor]) -> Tensor | None:
        """None where they do not fit. The first of replicas stands for all."""
        if self.kind == "replicas":
            return pieces[0] if are_uniform(pieces) else None
        try:
            if self.kind == "sum":
                return joined(list(pieces), Join())
            whole = joined(list(pieces), Join(axis=self.axis, blocks=self.blocks))
        except ValueError:
            return None
        if not self.rows or whole.shape[self.axis] % len(self.rows):
            return whole
        # The axis may run through the tokens of all sequences.
        by_row = np.arange(whole.shape[self.axis]).reshape(len(self.rows), -1)
        return views.Reordered(whole, self.axis, by_row[list(self.rows)].ravel())


REPLICAS, SUM = Way("replicas"), Way("sum")


def are_uniform(pieces: Sequence[Tensor]) -> bool:
    return len({(piece.shape, piece.dtype) for piece in pieces}) == 1


def weighted(pieces: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    """The sum of floats, each times its weight, rounded once."""
    return views.Mapped(partial(_weighted, pieces[0].element_type, tuple(weights)), *pieces)


def _weighted(element: DType, weights: tuple[float, ...], *stored: Array) -> Array:
    is_complex = element.kind == "complex"
    total = np.zeros(stored[0].shape, np.complex128 if is_complex else np.float64)
    with np.errstate(all="ignore"):
        for weight, piece in zip(weights, stored, strict=True):
            total += np.float64(weight) * element.decode(piece)
        return total.astype(element.storage) if is_complex else dtypes.encoded(total, element)


def farthest(replicas: Sequence[Tensor], reference: Tensor) -> Tensor:
    """For each element, the replica that is most off. It agrees only if all of them do."""
    function = partial(_farthest, replicas[0].element_type, reference.element_type)
    return views.Mapped(function, *replicas, views.reshape(reference, replicas[0].shape))


def _farthest(element: DType, of_reference: DType, *stored: Array) -> Array:
    worst, wanted = stored[0], of_reference.decode(stored[-1])
    for replica in stored[1:-1]:
        if not np.array_equal(replica, worst):
            gaps = gap(element.decode(replica), wanted), gap(element.decode(worst), wanted)
            worst = np.where(gaps[0] > gaps[1], replica, worst)
    return worst


def gap(first: Array, second: Array) -> Array:
    """Of each pair of elements. It is infinite where only one of the two is NaN."""
    wide = np.result_type(first, second, np.float64)
    with np.errstate(all="ignore"):
        apart = np.nan_to_num(np.abs(first.astype(wide) - second), nan=np.inf, posinf=np.inf)
    are_equal = (first == second) | ((first != first) & (second != second))
    return np.where(are_equal, 0.0, np.maximum(apart, np.finfo(np.float64).tiny))

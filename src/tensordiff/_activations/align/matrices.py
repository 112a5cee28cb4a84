"""A step's value as a matrix with a row for each token, and lazy choices of such rows."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensordiff._activations.tokens import is_a_cache, token_axes
from tensordiff._tensor import views
from tensordiff._tensor.boxes import Shape
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import Tensor

from .sequences import Step
from .values import Value


class PickedRows(views.BoxedTensor):
    """Row `i` is row `rows[i]` of the matrix `pieces[sources[i]]`."""

    def __init__(self, pieces: Sequence[Tensor], sources: Array, rows: Array) -> None:
        super().__init__((len(rows), pieces[0].shape[1]), pieces[0].element_type)
        self._pieces, self.sources, self.rows = pieces, sources, rows
        self.seek_cost = pieces[0].seek_cost

    def read_box(self, first: Shape, extents: Shape) -> Array:
        wanted = slice(first[0], first[0] + extents[0])
        sources, rows = self.sources[wanted], self.rows[wanted]
        cuts = np.flatnonzero((np.diff(sources) != 0) | (np.diff(rows) != 1)) + 1
        return np.concatenate(
            [
                self._pieces[sources[start]].read_box(
                    (int(rows[start]), first[1]), (stop - start, extents[1])
                )
                for start, stop in itertools.pairwise([0, *cuts.tolist(), len(rows)])
            ]
        )

    def take(self, positions: Array) -> Array:
        rows, columns = np.divmod(positions, self.shape[1])
        sources, taken = self.sources[rows], np.empty(len(positions), self.element_type.storage)
        for source in np.unique(sources).tolist():
            chosen = sources == source
            within = self.rows[rows[chosen]] * self.shape[1] + columns[chosen]
            taken[chosen] = self._pieces[source].take(within)
        return taken


class Places(Tensor):
    """Each element is its own flat position."""

    def read(self, start: int, stop: int) -> Array:
        return np.arange(start, stop, dtype=np.int64)


class Matrix(NamedTuple):
    """A step's value with a row for each slot, or only for the slots listed."""

    tensor: Tensor
    slots: Array | None = None


def matrix_of(key: str, tensor: Tensor, step: Step) -> Matrix | None:
    """None where the value has no token axis, or that is in doubt."""
    if is_a_cache(key, tensor.shape):
        return _of_a_cache(tensor, step)
    return _of_all_tokens(tensor, step) or _of_last_tokens(tensor, step)


def _of_a_cache(tensor: Tensor, step: Step) -> Matrix | None:
    """It holds the earlier steps' tokens too. This step's are the last."""
    batch, so_far = tensor.shape[0], _filled_slots(tensor)
    if batch != step.batch or so_far < step.length:
        return None
    first = so_far - step.length
    if first and _is_empty(tensor, first - 1):
        first -= 1  # they were written past their place, and the gap must be compared
    new = views.permute(views.narrow(tensor, 2, first, first + step.length), (0, 2, 1, 3))
    count = step.batch * step.length
    return Matrix(views.reshape(new, (count, new.size // count)))


def _is_empty(cache: Tensor, slot: int) -> bool:
    held = views.select(cache, 2, slot)
    return not held.values(0, held.size).any()


def _filled_slots(cache: Tensor) -> int:
    """A static cache has zeros after them. Its first head is enough to tell."""
    slots = cache.shape[2]
    if not (cache.size and _is_empty(cache, slots - 1)):
        return slots
    head = views.select(cache, 1, 0)
    filled = np.flatnonzero(head.values(0, head.size).reshape(head.shape).any(axis=(0, 2)))
    return int(filled[-1]) + 1 if len(filled) else slots


def has_empty_slots(key: str, tensor: Tensor) -> bool:
    return is_a_cache(key, tensor.shape) and _filled_slots(tensor) < tensor.shape[2]


def _of_all_tokens(tensor: Tensor, step: Step) -> Matrix | None:
    shape, count = tensor.shape, step.batch * step.length
    fits = token_axes(shape, step.batch, step.length)
    if len(fits) != 1:
        return None
    (axes,) = fits
    if len(shape) == 4 and axes.tokens == 2 and shape[3] == step.length > 1:
        return None  # attention weights, whose columns are tokens too
    if axes.batch is not None and axes != (0, 1):
        rest = (axis for axis in range(len(shape)) if axis not in axes)
        tensor = views.permute(tensor, (axes.batch, axes.tokens, *rest))
    return Matrix(views.reshape(tensor, (count, tensor.size // count)))


def _of_last_tokens(tensor: Tensor, step: Step) -> Matrix | None:
    """A value with one row for each sequence, as when an engine makes only the last logits."""
    ends = np.arange(1, step.batch + 1) * step.length - 1
    if step.batch == 1 and step.positions is not None:
        ends = np.append(np.flatnonzero(np.diff(step.positions[0]) != 1), ends)
    if tensor.shape[:-1] not in ((len(ends),), (len(ends), 1)):
        return _of_several_last_tokens(tensor, step)
    if step.kept is not None and len(ends) == step.batch:
        ends = ends - step.kept[:, ::-1].argmax(axis=1)
    return Matrix(views.reshape(tensor, (len(ends), tensor.shape[-1])), ends)


def _of_several_last_tokens(tensor: Tensor, step: Step) -> Matrix | None:
    """The logits of the last few slots, as `logits_to_keep` gives them."""
    if len(tensor.shape) != 3 or tensor.shape[0] != step.batch or tensor.shape[1] >= step.length:
        return None
    count, last = tensor.shape[1], step.values.get(likeliest_logits(step.values) or "")
    if (
        last is None
        or last.tensor.shape != tensor.shape
        or (step.kept is not None and not step.kept[:, -count:].all())
    ):
        return None
    slots = np.arange(step.batch * step.length).reshape(step.batch, -1)[:, -count:].ravel()
    return Matrix(views.reshape(tensor, (len(slots), tensor.shape[-1])), slots)


def likeliest_logits(values: dict[str, Value]) -> str | None:
    """The key of what is likeliest to be the logits."""
    keys = [key for key, v in values.items() if v.is_float and len(v.tensor.shape) in (2, 3)]
    return next((key for key in keys if values[key].is_result), keys[-1] if keys else None)

"""The `rescaled` rule, for AWQ and SmoothQuant.

They multiply each input channel of a matrix by a factor, and divide the norm or the rows that
make that channel by the same. Only factors that cancel in this way are undone.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from tensordiff._base.errors import FormatError
from tensordiff._base.phrases import counted
from tensordiff._model.dump import Transform
from tensordiff._model.pair import Pair
from tensordiff._options.options import Options
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice, Staged
from tensordiff._tensor import views
from tensordiff._tensor.boxes import Shape, tiles
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import CHUNK, Tensor

_SAMPLED_ROWS = 32
_MOST_LEFT = 0.35  # the relative error of 3-bit codes
_LEAST_CHANGE = 0.02
Tensors = tuple[Tensor, Tensor]


class Rescaled(views.BoxedTensor):
    """A vector or matrix times a factor for each row and each column."""

    def __init__(self, base: Tensor, rows: Array | None, columns: Array | None) -> None:
        super().__init__(base.shape, "float32")
        self.seek_cost, self.scattered = base.seek_cost, base.scattered
        self._base, self._factors = base, (rows, columns)

    def read_box(self, first: Shape, extents: Shape) -> Array:
        values = self._base.element_type.decode(self._base.read_box(first, extents)).astype(
            np.float32
        )
        for axis, factors in enumerate(self._factors):
            if factors is not None:
                part = factors[first[axis] : first[axis] + extents[axis]]
                values *= part.reshape(-1, *[1] * (len(extents) - 1 - axis))
        return values


class _Fit(NamedTuple):
    source: str | None  # the key whose outputs were divided by the factors of these columns
    has_row_factors: bool


def rescalings(pairs: Mapping[str, Tensors]) -> dict[str, Tensor]:
    """Each expected tensor as it would be after the rescaling that explains its actual one."""
    layers: dict[tuple[str, ...], dict[str, Tensors]] = {}
    for key, both in pairs.items():
        are_floats = all(tensor.element_type.kind == "float" for tensor in both)
        if (
            are_floats
            and both[0].shape == both[1].shape
            and len(both[0].shape) in (1, 2)
            and both[0].size > 1
        ):
            layers.setdefault(tuple(re.findall(r"\.(\d+)\.", key)[:1]), {})[key] = both
    found: dict[str, Tensor] = {}
    for layer in layers.values():
        with suppress(FormatError), np.errstate(all="ignore"):  # the comparison will report it
            found.update(_Layer(layer).solve())
    return found


class _Layer:
    def __init__(self, pairs: dict[str, Tensors]) -> None:
        self._pairs = pairs
        # By what each vector, or the rows of each matrix, were multiplied.
        self._outputs: dict[str, Array] = {}
        for key, (expected, actual) in pairs.items():
            if len(expected.shape) == 1 and not key.endswith("bias"):
                ratio = _rows(actual, 0, actual.size) / _rows(expected, 0, expected.size)
                self._outputs[key] = np.where(np.isnan(ratio), 1.0, ratio)
        self._outputs = {
            key: f for key, f in self._outputs.items() if ((f > 0) & (f < np.inf)).all()
        }

    def solve(self) -> Iterator[tuple[str, Tensor]]:
        fits: dict[str, _Fit] = {}
        matrices = [key for key, both in self._pairs.items() if len(both[0].shape) == 2]
        for _ in range(2 if matrices else 0):  # the second round has the factors of rows too
            for key in matrices:
                if key not in fits and (fit := self._fit(key)):
                    fits[key] = fit
        while idle := [
            k for k, fit in fits.items() if fit.has_row_factors and not _is_taken(k, fits)
        ]:
            for key in idle:
                del fits[key]
        for key, (expected, _) in self._pairs.items():
            owner = re.sub("bias$", "weight", key)
            rows = self._outputs[owner] if _is_taken(owner, fits) else None
            if rows is not None and len(rows) != expected.shape[0]:
                continue
            source = fits[key].source if key in fits else None
            if rows is not None or source:
                yield key, Rescaled(expected, rows, 1 / self._outputs[source] if source else None)

    def _fit(self, key: str) -> _Fit | None:
        expected, actual = self._pairs[key]
        e, a = (
            _rows(tensor, 0, min(_SAMPLED_ROWS, expected.shape[0])) for tensor in (expected, actual)
        )
        candidates: dict[str | None, Array] = {None: e}
        candidates |= {
            k: e / f for k, f in self._outputs.items() if len(f) == e.shape[1] and k != key
        }
        left = {
            source: _left(scaled * _row_factors(scaled, a)[:, None], a)
            for source, scaled in candidates.items()
        }
        source = min(left, key=left.__getitem__)
        if not left[source] <= _MOST_LEFT:
            return None
        if _left(candidates[source], a) <= 1.1 * left[source] + _LEAST_CHANGE / 10:
            return _Fit(source, has_row_factors=False)
        columns = 1 / self._outputs[source] if source else 1.0
        factors = []
        for box in tiles(expected.shape, max(CHUNK, expected.shape[1]), (0, 1)):
            span = box.first[0], box.first[0] + box.extents[0]
            factors.append(_row_factors(_rows(expected, *span) * columns, _rows(actual, *span)))
        if not ((rows := np.concatenate(factors)) > 0).all():
            return None
        self._outputs[key] = rows
        return _Fit(source, has_row_factors=True)


def _is_taken(key: str, fits: Mapping[str, _Fit]) -> bool:
    return any(fit.source == key for fit in fits.values())


def _rows(tensor: Tensor, start: int, stop: int) -> Array:
    width = tensor.size // tensor.shape[0]
    return (
        tensor.values(start * width, stop * width).astype(np.float64).reshape(-1, *tensor.shape[1:])
    )


def _row_factors(expected: Array, actual: Array) -> Array:
    return np.nan_to_num((expected * actual).sum(axis=1) / (expected**2).sum(axis=1), nan=1.0)


def _left(expected: Array, actual: Array) -> float:
    return float(
        np.nan_to_num(np.linalg.norm(actual - expected) / np.linalg.norm(actual), nan=np.inf)
    )


def undo_rescaling(pairs: list[Pair], options: Options) -> Staged[list[Pair]]:
    marked = {p.key: p.tensors for p in pairs if p.may_be_rescaled and p.tensors and not p.by_rank}
    found = rescalings(marked) if marked and not options.structure_only else {}
    if not found:
        return Staged(pairs)
    result = []
    for pair in pairs:
        if pair.key in found and pair.expected:
            # The factors are exact, and the tensor's own type has rounded them.
            tensor = views.recast(found[pair.key], marked[pair.key][0].element_type)
            pair = pair._replace(
                expected=pair.expected.after(Transform("rule", "rescaled"), tensor)
            )
        result.append(pair)
    text = f"the channels of {counted(len(found), 'tensor')} were rescaled by factors that cancel"
    return Staged(result, [Notice(Code.INFERRED, text)])

"""Finds the factors by which AWQ and SmoothQuant have rescaled a model's channels.

They divide a norm, or the rows of a matrix, by a factor for each channel, and multiply the columns
of the matrices that read those channels by the same. The factors cancel only if every reader
has them, so only then are they undone.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from tensordiff._base.errors import FormatError
from tensordiff._conventions import smoothing
from tensordiff._pairing.model_config import language_config
from tensordiff._pairing.request import Request
from tensordiff._tensor import dtypes, views
from tensordiff._tensor.boxes import tiles
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.lineage import ChannelScaled
from tensordiff._tensor.tensor import CHUNK, Tensor

_SAMPLED_ROWS = 64
_MOST_LEFT = 0.35  # the relative error of 3-bit codes
_STANDARD_ERRORS = 4.0  # by which factors must stand out from the noise, to count as present
_SAME_FIT = 1e-6  # relative errors that differ by less are equal
_LAYER = re.compile(r"(.*?\b\d+)\.")
Tensors = tuple[Tensor, Tensor]  # before and after the rescaling


class Architecture(NamedTuple):
    """What the weights do not show."""

    heads: int | None = None
    key_value_heads: int | None = None
    norm_offset: float = 0.0  # a norm multiplies by its weight plus this
    norms_come_first: bool = True


def architecture_of(request: Request) -> Architecture:
    config = language_config(request.actual) | language_config(request.expected)
    heads, shared = (config.get(name) for name in ("num_attention_heads", "num_key_value_heads"))
    # A GGUF holds norms with the 1 added, and its source has been given that too.
    has_gguf = any(dump.is_gguf for dump in request.dumps)
    adds_1 = smoothing.ADDS_1_TO_NORMS.fullmatch(str(config.get("model_type"))) and not has_gguf
    counts = (n if type(n) is int and n > 0 else None for n in (heads, shared or heads))
    return Architecture(
        next(counts), next(counts), 1.0 if adds_1 else 0.0, smoothing.norms_come_first(config)
    )


class Rescaling(NamedTuple):
    """What was found in one layer."""

    tensors: dict[str, Tensor]  # each first tensor, as it is with the factors
    lacking: dict[
        str, list[str]
    ]  # by the key of a rescaled norm, the readers that lack its factors


def rescalings(pairs: Mapping[str, Tensors], architecture: Architecture) -> list[Rescaling]:
    """`pairs` must include those that agree, since a reader that was forgotten is among them."""
    layers: dict[str, dict[str, Tensors]] = {}
    for key, both in pairs.items():
        if both[0].size > 1:
            layer = _LAYER.match(key)
            layers.setdefault(layer[1] if layer else "", {})[key] = both
    found = []
    for members in layers.values():
        with suppress(FormatError), np.errstate(all="ignore"):  # the comparison will report it
            found.append(_Layer(members, architecture).solve())
    return found


class _Layer:
    def __init__(self, pairs: dict[str, Tensors], architecture: Architecture) -> None:
        self._pairs, self._architecture = pairs, architecture
        self._matrices = [key for key, both in pairs.items() if len(both[0].shape) in (2, 3)]
        self._factors: dict[str, dict[int, Array]] = {}  # by key and axis
        self._lacking: dict[str, list[str]] = {}

    def solve(self) -> Rescaling:
        widths = {
            key: before.size
            for key, (before, _) in self._pairs.items()
            if len(before.shape) == 1 and smoothing.is_norm(key)
        }
        for norm, width in widths.items():
            if (factors := self._of_norm(norm)) is not None:
                alike = [key for key in widths if widths[key] == width]
                matrices = [key for key in self._matrices if self._input_axes(key, width)]
                readers = smoothing.readers_of_norm(
                    norm, alike, matrices, self._architecture.norms_come_first
                )
                if lacking := self._undo(norm, factors, readers, 1 / factors):
                    self._lacking[norm] = lacking
        for key in self._matrices:
            if self._is_comparable(key) and len(self._pairs[key][0].shape) == 2:
                if readers := smoothing.readers_of_rows(key, self._matrices):
                    self._undo_rows(key, readers)
        return Rescaling({key: self._scaled(key) for key in self._factors}, self._lacking)

    def _is_comparable(self, key: str) -> bool:
        before, after = self._pairs[key]
        are_floats = before.element_type.kind == after.element_type.kind == "float"
        return are_floats and before.shape == after.shape

    def _eps(self, key: str) -> float:
        return dtypes.coarser(*(tensor.element_type for tensor in self._pairs[key])).eps

    def _offset(self, key: str) -> float:
        is_offset = smoothing.is_norm(key) and not smoothing.VISION_TOWER.search(key)
        return self._architecture.norm_offset if is_offset else 0.0

    def _scaled(self, key: str, more: Mapping[int, Array] | None = None) -> Tensor:
        factors = {**self._factors.get(key, {}), **(more or {})}
        return ChannelScaled(self._pairs[key][0], factors, self._offset(key))

    def _input_axes(self, key: str, width: int) -> list[int]:
        """Stacked experts are stored either way round."""
        shape = self._pairs[key][0].shape
        return [axis for axis in range(1, len(shape)) if shape[axis] == width]

    def _of_norm(self, key: str) -> Array | None:
        """By what it was multiplied, if that is more than rounding."""
        if not self._is_comparable(key):
            return None
        before, after = (_rows(t, 0, t.size) + self._offset(key) for t in self._pairs[key])
        factors = np.where(before == after, 1.0, after / before)
        has_changed = (np.abs(factors - 1) > 2 * self._eps(key)).any()
        return factors if has_changed and _are_usable(factors) else None

    def _undo_rows(self, key: str, readers: list[str]) -> None:
        before, after = self._scaled(key), self._pairs[key][1]
        count, width = before.shape[0], self._pairs[readers[0]][0].shape[-1]
        channels = self._channels_read(key, count, width)
        if channels is None:
            return
        first = int(channels[0])
        old, new = (views.narrow(tensor, 0, first, count) for tensor in (before, after))
        if not _rows_have_factors(_sample(old), _sample(new), self._eps(key)):
            return
        fitted = [np.ones(first)]
        for box in tiles(old.shape, max(CHUNK, old.shape[1]), (0, 1)):
            span = box.first[0], box.first[0] + box.extents[0]
            fitted.append(_row_factors(_rows(old, *span), _rows(new, *span)))
        if _are_usable(factors := np.concatenate(fitted)):
            self._undo(key, factors, readers, 1 / factors[channels])

    def _channels_read(self, key: str, rows: int, width: int) -> Array | None:
        """For each column of its reader, the row that makes that channel."""
        heads, shared, *_ = self._architecture
        channels = np.arange(width)
        if rows != width and smoothing.holds_values(key) and heads and shared:
            if width % heads or heads % shared:
                return None
            # Neighbouring query heads share one head of values.
            by_head = np.arange(width // heads * shared).reshape(shared, -1)
            channels = np.repeat(by_head, heads // shared, axis=0).reshape(-1)
        before_them = rows - int(channels[-1]) - 1
        fits = before_them > 0 if smoothing.is_fused(key) else before_them == 0
        return channels + before_them if fits else None

    def _undo(self, source: str, factors: Array, readers: list[str], columns: Array) -> list[str]:
        """Keeps the factors if all readers have them. Where only some do, returns the others."""
        axes = {key: self._axis_with(key, columns) for key in readers}
        found = {key: axis for key, axis in axes.items() if axis is not None}
        lacking = [key for key in readers if key not in found]
        if not found:
            return []
        bias = source.removesuffix("weight") + "bias"
        if bias in self._pairs and not self._bias_has(bias, factors):
            lacking.append(bias)
        if lacking:
            return lacking
        for key, axis in found.items():
            self._factors.setdefault(key, {})[axis] = columns
        for key in {source, bias} & self._pairs.keys():
            self._factors.setdefault(key, {})[0] = factors
        return []

    def _bias_has(self, key: str, factors: Array) -> bool:
        if not self._is_comparable(key) or self._pairs[key][0].shape != factors.shape:
            return False
        before, after = (_rows(tensor, 0, tensor.size) for tensor in self._pairs[key])
        return _left(before * factors, after) <= _left(before, after)

    def _axis_with(self, key: str, columns: Array) -> int | None:
        """The axis on which these factors explain the reader better than none do."""
        axes = self._input_axes(key, len(columns))
        if not self._is_comparable(key) or any(a in self._factors.get(key, {}) for a in axes):
            return None
        after = _sample(self._pairs[key][1])
        # Its rows may have factors of their own, for the matrix that reads it in turn.
        has_own = bool(smoothing.readers_of_rows(key, self._matrices))

        def left(factors: Mapping[int, Array]) -> float:
            before = _sample(self._scaled(key, factors))
            return _left(
                before * _row_factors(before, after)[:, None] if has_own else before, after
            )

        errors = {axis: left({axis: columns}) for axis in axes}
        best = min(errors, key=errors.__getitem__, default=None)
        if best is None or errors[best] > _MOST_LEFT:
            return None
        without = left({})
        if has_own and abs(without - errors[best]) < _SAME_FIT:
            return best  # one factor for all channels cannot be told from its own
        by_chance = (_STANDARD_ERRORS * errors[best]) ** 2 / after.size
        return best if without**2 - errors[best] ** 2 > by_chance else None


def _rows_have_factors(before: Array, after: Array, eps: float) -> bool:
    factors = _row_factors(before, after)
    left = _left(before * factors[:, None], after)
    by_chance = _STANDARD_ERRORS * left / np.sqrt(before.shape[1]) + eps
    return bool(left <= _MOST_LEFT and np.sqrt(np.mean((factors - 1) ** 2)) > by_chance)


def _are_usable(factors: Array) -> bool:
    return bool(((factors > 0) & (factors < np.inf)).all())


def _sample(tensor: Tensor) -> Array:
    """The first rows, of the first expert if it stacks several."""
    width = tensor.shape[-1]
    count = min(_SAMPLED_ROWS * width, tensor.size)
    return tensor.values(0, count).astype(np.float64).reshape(-1, width)


def _rows(tensor: Tensor, start: int, stop: int) -> Array:
    width = tensor.size // tensor.shape[0]
    values = tensor.values(start * width, stop * width)
    return values.astype(np.float64).reshape(-1, *tensor.shape[1:])


def _row_factors(before: Array, after: Array) -> Array:
    return np.nan_to_num((before * after).sum(axis=1) / (before**2).sum(axis=1), nan=1.0)


def _left(before: Array, after: Array) -> float:
    """The relative error."""
    error = np.linalg.norm(after - before)
    return float(np.nan_to_num(error / np.linalg.norm(after), nan=np.inf)) if error else 0.0

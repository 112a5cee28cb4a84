"""Turns each value of both runs into one row for each token that they have in common."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensordiff._base.phrases import counted
from tensordiff._model.dump import Transform
from tensordiff._outcome.notices import Caution, Notice, Staged
from tensordiff._tensor import views
from tensordiff._tensor.boxes import Shape
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import Tensor

from .sequences import SLOT, STEP, Common, Step, common_tokens, steps_of, with_masks_of
from .values import Value


class LinedUp(NamedTuple):
    expected: list[Value]
    actual: list[Value]
    positions: Array | None = None  # of each row's token in its sequence
    lacking: int = 0  # tokens of expected that actual never saw


class _Picked(views.BoxedTensor):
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


class _Numbers(Tensor):
    def read(self, start: int, stop: int) -> Array:
        return np.arange(start, stop, dtype=np.int64)


class _Matrix(NamedTuple):
    """A step's value with a row for each slot, or only for the slots listed."""

    tensor: Tensor
    slots: Array | None = None


def _matrix(tensor: Tensor, step: Step) -> _Matrix | None:
    """None where the token axis is in doubt."""
    shape, batch, length = tensor.shape, step.batch, step.length
    count = batch * length

    def rows(source: Tensor, number: int) -> Tensor:
        return views.reshape(source, (number, source.size // number))

    if len(shape) >= 4 and length > 1 and shape[1:-1].count(length) > 1:
        return None
    if len(shape) == 4 and shape[0] == batch and shape[2] == length != shape[1]:
        if shape[3] == length > 1:
            return None  # attention weights, whose columns are tokens too
        return _Matrix(rows(views.permute(tensor, (0, 2, 1, 3)), count))
    if shape[:2] in ((batch, length), (1, count)) or (shape[:1] == (count,) and len(shape) <= 3):
        return _Matrix(rows(tensor, count))
    if len(shape) == 3 and shape[:2] == (length, batch):
        return _Matrix(rows(views.permute(tensor, (1, 0, 2)), count))
    if len(shape) == 3 and (shape[0], shape[2]) == (batch, length) and shape[1] > 1:
        return _Matrix(rows(views.transpose(tensor), count))
    return None


def _of_last_tokens(tensor: Tensor, step: Step) -> _Matrix | None:
    """A value with one row for each sequence, as when an engine makes only the last logits."""
    ends = np.arange(1, step.batch + 1) * step.length - 1
    if step.batch == 1 and step.positions is not None:
        ends = np.append(np.flatnonzero(np.diff(step.positions[0]) != 1), ends)
    if tensor.shape[:-1] not in ((len(ends),), (len(ends), 1)):
        return _of_several_last_tokens(tensor, step)
    if step.kept is not None and len(ends) == step.batch:
        ends = ends - step.kept[:, ::-1].argmax(axis=1)
    return _Matrix(views.reshape(tensor, (len(ends), tensor.shape[-1])), ends)


def _of_several_last_tokens(tensor: Tensor, step: Step) -> _Matrix | None:
    if len(tensor.shape) != 3 or tensor.shape[0] != step.batch or tensor.shape[1] >= step.length:
        return None
    count, last = tensor.shape[1], step.values.get(_last_float(step.values) or "")
    if (
        last is None
        or last.tensor.shape != tensor.shape
        or (step.kept is not None and not step.kept[:, -count:].all())
    ):
        return None
    slots = np.arange(step.batch * step.length).reshape(step.batch, -1)[:, -count:].ravel()
    return _Matrix(views.reshape(tensor, (len(slots), tensor.shape[-1])), slots)


class _Merged(NamedTuple):
    """A key's values in all steps. For each common token: which piece has it, and in which row."""

    values: list[Value]
    pieces: list[Tensor]
    sources: Array  # -1 where none has
    rows: Array

    @property
    def width(self) -> int:
        return self.pieces[0].shape[1]


def _merged(key: str, steps: list[Step], tokens: Array, by_step: list[Array]) -> _Merged | None:
    merged = _Merged([], [], np.full(len(tokens), -1), np.zeros(len(tokens), np.int64))
    for step, its_tokens in zip(steps, by_step, strict=True):
        if value := step.values.get(key):
            matrix = _matrix(value.tensor, step) or _of_last_tokens(value.tensor, step)
            if matrix is None:
                return None
            rows = tokens[its_tokens, SLOT]
            if matrix.slots is not None:
                has = np.isin(rows, matrix.slots)
                its_tokens, rows = its_tokens[has], np.searchsorted(matrix.slots, rows[has])
            merged.sources[its_tokens], merged.rows[its_tokens] = len(merged.pieces), rows
            merged.values.append(value)
            merged.pieces.append(matrix.tensor)
    is_alike = len({(piece.shape[1], piece.dtype) for piece in merged.pieces}) == 1
    return merged if is_alike and (merged.sources >= 0).any() else None


class _Side:
    def __init__(self, steps: list[Step], tokens: Array) -> None:
        self._steps = steps
        by_step = [np.flatnonzero(tokens[:, STEP] == number) for number in range(len(steps))]
        keys = dict.fromkeys(key for step in steps for key in step.values)

        self._by_identity: dict[tuple[int, ...], _Merged | None] = {}
        self._identities: dict[str, tuple[int, ...]] = {}
        for key in keys:
            identity = tuple(id(s.values[key].tensor) if key in s.values else 0 for s in steps)
            if identity not in self._by_identity:
                self._by_identity[identity] = _merged(key, steps, tokens, by_step)
            self._identities[key] = identity
        self.last = self._by_identity.get(
            self._identities.get(_last_float(steps[0].values) or "", ())
        )
        self.covered: dict[int, Array] = {}  # for each width, the most tokens that a value has
        for merged in filter(None, self._by_identity.values()):
            has = merged.sources >= 0
            if has.sum() >= self.covered.get(merged.width, has).sum():
                self.covered[merged.width] = has

    def offered(self, merged: _Merged, other: _Side) -> Array:
        """The tokens for which the other side may have a partner."""
        if merged is self.last and other.last and other.last.width == merged.width:
            return other.last.sources >= 0
        return other.covered.get(merged.width, merged.sources >= 0)

    def _places(self, key: str, picked: _Picked) -> Tensor | None:
        """Where its elements lie in the value that was recorded, if there is just one."""
        step, *later = self._steps
        if later:
            return None
        numbers = _Numbers(step.values[key].tensor.shape, "int64")
        matrix = _matrix(numbers, step) or _of_last_tokens(numbers, step)
        return matrix and _Picked([matrix.tensor], picked.sources, picked.rows)

    def values(self, other: _Side) -> list[Value]:
        """Each is cut to the tokens for which the other side has a value of its width."""
        picked: dict[tuple[int, ...], _Picked] = {}
        for identity, merged in self._by_identity.items():
            if merged:
                own = merged.sources >= 0
                has = own & self.offered(merged, other)
                has = has if has.any() else own
                picked[identity] = _Picked(merged.pieces, merged.sources[has], merged.rows[has])
        values = []
        for key, identity in self._identities.items():
            parts = [step.values[key] for step in self._steps if key in step.values]
            if tensor := picked.get(identity):
                steps = f" of {len(parts)} steps" if len(parts) > 1 else ""
                how = Transform("part", f"{counted(tensor.shape[0], 'token')}{steps} lined up")
                call = parts[0].call and parts[0].call._replace(step=None)
                item = parts[0].item._replace(call=call).after(how, tensor)
                by_name = parts[0].by_name._replace(picked=self._places(key, tensor))
                parts = [Value(key, item, tensor, call, by_name)]
            elif not (parts[0].is_result or key == _last_float(self._steps[0].values)):
                parts = [part._replace(is_stray=True) for part in parts]
            values += parts
        return values


def _is_plain(steps: list[Step], tokens: Array) -> bool:
    """Whether these are all its slots, in their order."""
    slots = np.concatenate([np.arange(step.batch * step.length) for step in steps])
    return np.array_equal(tokens[:, SLOT], slots) and bool((np.diff(tokens[:, STEP]) >= 0).all())


def _needs_nothing(expected: list[Step], actual: list[Step], common: Common) -> bool:
    """Whether both runs have the same tokens in the same steps, with nothing beside them."""
    if not (_is_plain(expected, common.expected) and _is_plain(actual, common.actual)):
        return False
    if not np.array_equal(common.expected[:, STEP], common.actual[:, STEP]):
        return False
    ours, theirs = (_last_float(side[0].values) for side in (expected, actual))
    if ours is None or theirs is None:
        return True
    first, second = expected[0].values[ours].tensor, actual[0].values[theirs].tensor
    return first.size == second.size or first.shape[-1] != second.shape[-1]


def _last_float(values: dict[str, Value]) -> str | None:
    """The key of what is likeliest to be the logits."""
    keys = [key for key, v in values.items() if v.is_float and len(v.tensor.shape) in (2, 3)]
    return next((key for key in keys if values[key].is_result), keys[-1] if keys else None)


def _as_they_are(expected: list[Value], actual: list[Value]) -> Staged[LinedUp]:
    ours, theirs = ({value.group for value in side} for side in (expected, actual))
    text = "the runs have other steps, and their tokens cannot be lined up; call both models alike"
    return Staged(LinedUp(expected, actual), [Caution(text)] if len(ours) != len(theirs) else [])


def line_up(expected: list[Value], actual: list[Value]) -> Staged[LinedUp]:
    ours, theirs = steps_of(expected), steps_of(actual)
    if not (ours and theirs):
        return _as_they_are(expected, actual)
    theirs = with_masks_of(theirs, ours)
    if all(step.ids is None for step in ours):  # or a port's wrong mask would hide real tokens
        ours = with_masks_of(ours, theirs)
    common = common_tokens(ours, theirs)
    if not (common and len(common.positions)):
        return _as_they_are(expected, actual)
    if _needs_nothing(ours, theirs, common):
        return Staged(LinedUp(expected, actual))
    first, second = _Side(ours, common.expected), _Side(theirs, common.actual)
    lined = LinedUp(first.values(second), second.values(first), common.positions, common.lacking)
    return Staged(lined, _notices(ours, theirs, common, first, second))


def _notices(
    ours: list[Step], theirs: list[Step], common: Common, first: _Side, second: _Side
) -> list[Notice]:
    count = len(common.positions)
    text = f"--align lined up {counted(count, 'token')}"
    spare = [sum(step.batch * step.length for step in side) - count for side in (ours, theirs)]
    if any(spare):
        text += f"; padding and lone tokens are left out ({spare[0]:,} and {spare[1]:,})"
    texts = [text]
    if common.final:
        texts.append("the last token of a sequence was never fed to actual, as in generation")
    if first.last and (shared := int(first.offered(first.last, second).sum())) < count:
        if shared < (first.last.sources >= 0).sum():
            texts.append(f"actual has its last result for only {shared:,} of those tokens")
    return list(map(Caution, texts))

"""Turns each value of both runs into one row for each token that they have in common."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensordiff._base.phrases import counted
from tensordiff._model.dump import Transform, origins_of
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice, Staged
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import Tensor

from .matrices import PickedRows, Places, has_empty_slots, likeliest_logits, matrix_of
from .sequences import SLOT, STEP, Common, Step, common_tokens, steps_of, with_masks_of
from .values import Value


class LinedUp(NamedTuple):
    expected: list[Value]
    actual: list[Value]
    positions: Array | None = None  # of each row's token in its sequence
    lacking: int = 0  # tokens of expected that actual never saw
    other_ids: tuple[Array, Array] | None = None  # of a sequence that they were given differently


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
    """`by_step` lists, for each step, which of the common `tokens` it has."""
    merged = _Merged([], [], np.full(len(tokens), -1), np.zeros(len(tokens), np.int64))
    for step, its_tokens in zip(steps, by_step, strict=True):
        if value := step.values.get(key):
            matrix = matrix_of(key, value.tensor, step)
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
    """One run's values, each merged over its steps. Keys of one tensor share the work."""

    def __init__(self, steps: list[Step], tokens: Array) -> None:
        self._steps = steps
        self.slots = sum(step.batch * step.length for step in steps)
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
            self._identities.get(likeliest_logits(steps[0].values) or "", ())
        )
        self.covered: dict[int, Array] = {}  # for each width, the most tokens that a value has
        for merged in filter(None, self._by_identity.values()):
            has = merged.sources >= 0
            if has.sum() >= self.covered.get(merged.width, has).sum():
                self.covered[merged.width] = has

    def offered(self, merged: _Merged, other: _Side) -> Array:
        """The tokens for which the other side may have a partner."""
        if merged is self.last and other.last and other.last.width == merged.width:
            has = other.last.sources >= 0
            # The other side's last value may stand for another result, such as a pooled one.
            if not any(np.array_equal(has, each.sources >= 0) for each in self._other_results()):
                return has
        return other.covered.get(merged.width, merged.sources >= 0)

    def _other_results(self) -> Iterator[_Merged]:
        """Beside the last, and of its width."""
        for key, value in self._steps[0].values.items():
            merged = self._by_identity[self._identities[key]] if value.is_result else None
            if merged and self.last and merged is not self.last and merged.width == self.last.width:
                yield merged

    def _places(self, key: str, picked: PickedRows) -> Tensor | None:
        """Where its elements lie in the value that was recorded, if there is just one."""
        step, *later = self._steps
        if later:
            return None
        numbers = Places(step.values[key].tensor.shape, "int64")
        matrix = matrix_of(key, numbers, step)
        return matrix and PickedRows([matrix.tensor], picked.sources, picked.rows)

    def values(self, other: _Side) -> list[Value]:
        """Each is cut to the tokens for which the other side has a value of its width."""
        picked: dict[tuple[int, ...], PickedRows] = {}
        for identity, merged in self._by_identity.items():
            if merged:
                own = merged.sources >= 0
                has = own & self.offered(merged, other)
                has = has if has.any() else own
                picked[identity] = PickedRows(merged.pieces, merged.sources[has], merged.rows[has])
        values = []
        for key, identity in self._identities.items():
            parts = [step.values[key] for step in self._steps if key in step.values]
            if tensor := picked.get(identity):
                steps = f" of {len(parts)} steps" if len(parts) > 1 else ""
                how = Transform("part", f"{counted(tensor.shape[0], 'token')}{steps} lined up")
                call = parts[0].call and parts[0].call._replace(step=None)
                made_from = origins_of(part.item for part in parts)
                item = parts[0].item._replace(call=call, made_from=made_from).after(how, tensor)
                by_name = parts[0].by_name._replace(picked=self._places(key, tensor))
                parts = [Value(key, item, tensor, call, by_name)]
            elif not (parts[0].is_result or key == likeliest_logits(self._steps[0].values)):
                parts = [part._replace(is_stray=True) for part in parts]
            values += parts
        return values


def _is_plain(steps: list[Step], tokens: Array) -> bool:
    """Whether these are all its slots, in their order."""
    slots = np.concatenate([np.arange(step.batch * step.length) for step in steps])
    return np.array_equal(tokens[:, SLOT], slots) and bool((np.diff(tokens[:, STEP]) >= 0).all())


def _static_caches(step: Step) -> set[tuple[int, ...]]:
    """The shapes of the caches that have room left."""
    tensors = ((key, value.tensor) for key, value in step.values.items())
    return {tensor.shape for key, tensor in tensors if has_empty_slots(key, tensor)}


def _needs_nothing(expected: list[Step], actual: list[Step], common: Common) -> bool:
    """Whether both runs have the same tokens in the same steps, with nothing beside them."""
    if not (_is_plain(expected, common.expected) and _is_plain(actual, common.actual)):
        return False
    if not np.array_equal(common.expected[:, STEP], common.actual[:, STEP]):
        return False
    if _static_caches(expected[0]) != _static_caches(actual[0]):
        return False
    expected_key, actual_key = (likeliest_logits(side[0].values) for side in (expected, actual))
    if expected_key is None or actual_key is None:
        return True
    # One side may have logits for its last tokens only.
    first, second = expected[0].values[expected_key].tensor, actual[0].values[actual_key].tensor
    return first.size == second.size or first.shape[-1] != second.shape[-1]


def _as_they_are(expected: list[Value], actual: list[Value]) -> Staged[LinedUp]:
    call_counts = {len({value.model_call for value in side}) for side in (expected, actual)}
    text = (
        "the models were called a different number of times, and their tokens cannot be matched;"
        " call both in the same way"
    )
    return Staged(
        LinedUp(expected, actual), [Notice(Code.NOTE, text)] if len(call_counts) > 1 else []
    )


def line_up(expected: list[Value], actual: list[Value]) -> Staged[LinedUp]:
    """Where the tokens cannot be told, or already line up, the values stay as they are."""
    expected_steps, actual_steps = steps_of(expected), steps_of(actual)
    if not (expected_steps and actual_steps):
        return _as_they_are(expected, actual)
    actual_steps = with_masks_of(actual_steps, expected_steps)
    # With ids, the reference knows its tokens, and a port's wrong mask must not hide real ones.
    if all(step.ids is None for step in expected_steps):
        expected_steps = with_masks_of(expected_steps, actual_steps)
    common = common_tokens(expected_steps, actual_steps)
    if common and common.other_ids:
        return Staged(LinedUp(expected, actual, other_ids=common.other_ids))
    if not (common and len(common.positions)):
        return _as_they_are(expected, actual)
    if _needs_nothing(expected_steps, actual_steps, common):
        return Staged(LinedUp(expected, actual))
    reference, port = _Side(expected_steps, common.expected), _Side(actual_steps, common.actual)
    lined = LinedUp(
        reference.values(port), port.values(reference), common.positions, common.lacking
    )
    done = [Notice(Code.INFERRED, text) for text in _what_was_done(common, reference, port)]
    return Staged(lined, [*done, *_steps_without_a_result(actual_steps)])


def _steps_without_a_result(steps: list[Step]) -> Iterator[Notice]:
    """The reference's rows for them are left out, like those of tokens that give no logits."""
    key = likeliest_logits(steps[0].values)
    if key and (count := sum(key not in step.values for step in steps)):
        text = (
            f"actual has no {key} in {count:,} of its {len(steps):,} steps; record its result in"
            " each step, or leave those steps out"
        )
        yield Notice(Code.RESULT_NOT_RECORDED, text, keys=(key,), label="steps have no result")


def _what_was_done(common: Common, expected: _Side, actual: _Side) -> Iterator[str]:
    count = len(common.positions)
    text = f"--align lined up {counted(count, 'token')}"
    spare = [side.slots - count for side in (expected, actual)]
    if any(spare):
        text += (
            f"; padding and tokens that only one run has are left out ({spare[0]:,} and"
            f" {spare[1]:,})"
        )
    yield text
    if common.final:
        yield "the last token of a sequence was never fed to actual, as in generation"
    if expected.last:
        shared = int(expected.offered(expected.last, actual).sum())
        if shared < (expected.last.sources >= 0).sum():
            yield f"actual has its last result for only {shared:,} of those tokens"

"""Which tokens each call of a model was given, and which of them both runs have."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensordiff._conventions.tokens import (
    ATTENTION_MASK,
    DECODER_IDS,
    IDS,
    OTHER_IDS,
    PLAIN_MASK,
    POSITIONS,
    SEQUENCE_STARTS,
)
from tensordiff._model.calls import split_key
from tensordiff._tensor.dtypes import Array

from .values import Value

_MOST_TOKENS = 1 << 22  # in one step; ids and masks are held in memory
STEP, SLOT, ID = range(3)  # the columns of a sequence, which has a row for each token


class Step(NamedTuple):
    """One call of the model. Its tokens lie in `batch` rows of `length` slots."""

    values: dict[str, Value]  # by their keys without the step
    batch: int
    length: int
    ids: Array | None
    kept: Array | None  # false for padding
    positions: Array | None


class Common(NamedTuple):
    """Row by row, the same token in each run."""

    expected: Array
    actual: Array
    positions: Array  # within its sequence
    # Of expected's tokens, those that actual lacks: at the very end of a sequence, and others.
    final: int = 0
    lacking: int = 0
    other_ids: tuple[Array, Array] | None = (
        None  # of a sequence that the two were given differently
    )


def steps_of(values: Sequence[Value]) -> list[Step] | None:
    """None where the run has no clear tokens."""
    groups: dict[int, dict[str, Value]] = {}
    for value in values:
        scope, number, key = split_key(value.key)
        if scope:  # ranks run side by side, and not one after another
            number, key = 0, value.key
        if groups.setdefault(number or 0, {}).setdefault(key, value) is not value:
            return None
    steps = [_step(group) for _, group in sorted(groups.items())]
    return [step for step in steps if step] if steps and all(steps) else None


def _grids_named(values: dict[str, Value], pattern: re.Pattern[str]) -> Iterator[Array]:
    """The small values whose own name matches, each as [batch, length]."""
    for key, value in values.items():
        tensor = value.tensor
        is_small = len(tensor.shape) in (1, 2) and tensor.size <= _MOST_TOKENS
        if is_small and pattern.search(key.rpartition("/")[2]):
            yield np.atleast_2d(tensor.values(0, tensor.size).reshape(tensor.shape))


def _step(values: dict[str, Value]) -> Step | None:
    """Its batch and length come from its ids, or else from its first float matrix."""
    integers = {key: value for key, value in values.items() if not value.is_float}
    if any(DECODER_IDS.search(key) for key in integers):
        return None  # two streams of tokens, and no telling which a value belongs to
    could_be_ids = {k: v for k, v in integers.items() if not OTHER_IDS.search(k.rpartition("/")[2])}
    ids = next(_grids_named(could_be_ids, IDS), None)
    first = next((v.tensor for v in values.values() if v.is_float and v.tensor.shape[1:]), None)
    if ids is not None:
        batch, length = ids.shape
    elif first and len(first.shape) <= 3 and first.size <= _MOST_TOKENS * first.shape[-1]:
        batch, length = (1, *first.shape[:-1])[-2:]
    else:
        return None
    kept = _real_tokens(values, batch, length, ids)
    return Step(values, batch, length, ids, kept, _positions(integers, batch, length))


def _real_tokens(
    values: dict[str, Value], batch: int, length: int, ids: Array | None
) -> Array | None:
    """False for each slot that a mask shows to be padding. With a cache, a mask is longer."""
    for pattern in (ATTENTION_MASK, PLAIN_MASK):
        for mask in _grids_named(values, pattern):
            if len(mask) != batch or mask.shape[1] < length or not np.isin(mask, (0, 1)).all():
                continue
            kept = mask[:, -length:] != 0
            # A plain `mask` may be true for padding, unless the batch shows that it is not.
            drops_one_id = ids is not None and len(np.unique(ids[~kept])) == 1
            if kept.any(axis=1).all() and (
                pattern is ATTENTION_MASK or kept.all(axis=1).any() or drops_one_id
            ):
                return kept
    return None


def _positions(values: dict[str, Value], batch: int, length: int) -> Array | None:
    """Each slot's place in its sequence, as given or from where packed sequences start."""
    for given in _grids_named(values, POSITIONS):
        if given.size in (length, batch * length):
            return np.broadcast_to(given.reshape(-1, length), (batch, length)).astype(np.int64)
    for edges in _grids_named(values, SEQUENCE_STARTS):
        lengths = np.diff(edges.ravel().astype(np.int64))
        if batch == 1 and lengths.sum() == length and (lengths > 0).all():
            return np.concatenate([np.arange(n) for n in lengths])[None]
    return None


def _rows(steps: Sequence[Step]) -> Iterator[tuple[int, Array, Array | None]]:
    """Each row of each step without its padding: its number, its tokens and their positions."""
    for number, step in enumerate(steps):
        for row in range(step.batch):
            at = np.arange(step.length) if step.kept is None else np.flatnonzero(step.kept[row])
            ids = np.full(len(at), -1) if step.ids is None else step.ids[row, at].astype(np.int64)
            tokens = np.stack([np.full(len(at), number), row * step.length + at, ids], axis=1)
            if len(at):
                yield row, tokens, None if step.positions is None else step.positions[row, at]


def _by_positions(steps: Sequence[Step]) -> list[Array]:
    """A piece goes on with the sequence that ended one position before it."""
    sequences: list[list[Array]] = []
    ending: dict[int, list[list[Array]]] = {}
    for _, tokens, positions in _rows(steps):
        if positions is None:
            return []
        cuts = np.flatnonzero(np.diff(positions) != 1) + 1
        for piece, places in zip(np.split(tokens, cuts), np.split(positions, cuts), strict=True):
            waiting = ending.get(int(places[0]) - 1, [])
            if waiting and waiting[0][-1][0, STEP] < piece[0, STEP]:
                sequence = waiting.pop(0)
            else:
                sequences.append(sequence := [])
            sequence.append(piece)
            ending.setdefault(int(places[-1]), []).append(sequence)
    return [np.concatenate(pieces) for pieces in sequences]


def _readings(steps: Sequence[Step]) -> list[list[Array]]:
    """The ways to take a run as sequences. Positions may be the very fault, so all are tried."""
    rows = [(row, tokens) for row, tokens, _ in _rows(steps)]
    going_on: dict[int, list[Array]] = {}
    for row, tokens in rows:
        going_on.setdefault(row, []).append(tokens)
    by_row = [np.concatenate(pieces) for pieces in going_on.values()]
    apart = [tokens for _, tokens in rows]
    has_ids = all(step.ids is not None for step in steps)
    growing = [_new_tokens(pieces) for pieces in going_on.values() if has_ids]
    return [reading for reading in (_by_positions(steps), by_row, apart, growing) if reading]


def _new_tokens(pieces: list[Array]) -> Array:
    """Without a cache, each step is given all the earlier tokens again."""
    sequence = pieces[0]
    for piece in pieces[1:]:
        known = len(sequence) if _shared_length(sequence, piece) == len(sequence) else 0
        sequence = np.concatenate([sequence, piece[known:]])
    return sequence


def _shared_length(first: Array, second: Array) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length, ID] != second[:length, ID])
    return int(differing[0]) if len(differing) else length


def _by_ids(expected: list[Array], actual: list[Array]) -> Common:
    """Gives each sequence of expected the one of actual that goes on like it for longest."""
    by_first_id: dict[int, list[Array]] = {}
    for sequence in actual:
        by_first_id.setdefault(int(sequence[0, ID]), []).append(sequence)
    shared, final, lacking, other_ids = {}, 0, 0, None
    # The longest choose first, so that a sequence is not taken by one that only begins like it.
    for number, sequence in sorted(enumerate(expected), key=lambda each: -len(each[1])):
        offers = by_first_id.get(int(sequence[0, ID]), [])
        ranks = [(_shared_length(sequence, offer), -len(offer)) for offer in offers]
        length = max(ranks)[0] if ranks else 0
        partner = offers.pop(ranks.index(max(ranks))) if ranks else sequence[:0]
        shared[number] = sequence[:length], partner[:length], np.arange(length)
        both = [side[side[:, STEP] == 0, ID] for side in (sequence, partner)]
        has_one_more = len(both[0]) == len(sequence) == len(both[1]) - 1  # more may be padding
        if (length < min(map(len, both)) or has_one_more) and other_ids is None:
            other_ids = both[0], both[1]
        was_generated = partner[:, STEP].any()
        if was_generated and length == len(partner) == len(sequence) - 1:
            final += 1
        else:
            lacking += len(sequence) - length
    columns = zip(*(shared[number] for number in sorted(shared)), strict=True)
    in_expected, in_actual, positions = map(np.concatenate, columns)
    if other_ids is None and not len(positions):
        other_ids = expected[0][:, ID], actual[0][:, ID]
    return Common(in_expected, in_actual, positions, final, lacking, other_ids)


def _in_order(expected: list[Array], actual: list[Array]) -> Common | None:
    """One after another, where the ids agree or are unknown and the count is the same."""
    in_expected, in_actual = np.concatenate(expected), np.concatenate(actual)
    if len(in_expected) != len(in_actual):
        return None
    if (
        (in_expected[:, ID] != in_actual[:, ID])
        & (in_expected[:, ID] >= 0)
        & (in_actual[:, ID] >= 0)
    ).any():
        return None
    lengths = [[len(sequence) for sequence in side] for side in (expected, actual)]
    if lengths[0] != lengths[1] and min(map(len, lengths)) > 1:
        return None
    return Common(
        in_expected, in_actual, np.concatenate([np.arange(n) for n in max(lengths, key=len)])
    )


def common_tokens(expected: list[Step], actual: list[Step]) -> Common | None:
    """None where they cannot be told."""
    choices = list(itertools.product(_readings(expected), _readings(actual)))
    found = [_in_order(*choice) for choice in choices]
    if all(step.ids is not None for step in (*expected, *actual)) and not any(found):
        found = [_by_ids(*choice) for choice in choices]
    return max(filter(None, found), key=lambda c: (len(c.positions), -c.lacking), default=None)


def with_masks_of(steps: list[Step], others: list[Step]) -> list[Step]:
    """Where two runs have the same slots, a mask that only one recorded holds for both."""
    slots = [[step.batch * step.length for step in side] for side in (steps, others)]
    if slots[0] != slots[1]:
        return steps
    return [
        step._replace(kept=other.kept.reshape(step.batch, step.length))
        if step.kept is None and other.kept is not None
        else step
        for step, other in zip(steps, others, strict=True)
    ]

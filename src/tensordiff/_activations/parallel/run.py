"""The stage before the pairing: which run is split, and how; and the dumps once it is joined."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tensordiff._base import keys
from tensordiff._base.phrases import counted, some
from tensordiff._model.calls import GRADIENT, split_key
from tensordiff._model.dump import Dump, Item, Leaf
from tensordiff._options.options import SIDES, Options
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._pairing.request import Request
from tensordiff._pairing.shards.ranks import check_numbering
from tensordiff._tensor.tensor import Tensor

from . import batches
from .evidence import Whole, are_alike, sample_of
from .joining import Joining
from .origins import Origin
from .parts import Part, Scattered, first_input, gathered, ranks_of, with_step
from .ways import SUM, Way, are_uniform, weighted

_SAMPLED_INPUTS = 1024  # sequences may share a long prompt
_WEIGHTS = "gradients of the losses, used to weight the losses"


class OneRun(NamedTuple):
    request: Request
    notices: Sequence[Notice] = ()
    origins: Mapping[str, Mapping[str, Origin]] = {}  # by side and key


class _Run:
    """One side, with the pieces of each value under the step that they have in it."""

    def __init__(self, side: str, dump: Dump, ranks: Sequence[str]) -> None:
        self.side, self.dump, self.ranks = side, dump, ranks
        self.values = gathered(dump, ranks, lambda part: part.step)
        self.input = first_input(self.values)
        parts = {part for value in self.values for part in value.items}
        self.steps = 1 + max((part.step for part in parts), default=0)
        self.has_gradients = any(value.is_of_a_parameter for value in self.values)
        self.is_unclear = bool(ranks) and any(not part.rank for part in parts)

    @property
    def has_a_batch_on_each_rank(self) -> bool:
        pieces = self.input.tensors if self.input else ()
        return len({sample_of(piece, _SAMPLED_INPUTS).tobytes() for piece in pieces}) > 1


def as_one_run(request: Request) -> OneRun:
    """Ranks are joined under --shards or --align, and micro-batches under --align."""
    options = request.options
    if any(dump.replay for dump in request.dumps) or not (options.shards or options.align):
        return OneRun(request)
    ranks = [_ranks_to_join(dump, options) for dump in request.dumps]
    if ranks[0] and ranks[0] == ranks[1]:  # rank is compared with rank
        is_recorded = all(map(_is_one_recording, request.dumps))
        return OneRun(
            _without_globs(request, ranks[0]) if is_recorded or options.align else request
        )
    runs = list(map(_Run, SIDES, request.dumps, ranks))
    if any(run.is_unclear for run in runs):
        return OneRun(request)
    fewer, more = sorted(runs, key=lambda run: (len(run.ranks), run.steps))
    if not more.ranks and not (options.align and _has_micro_batches(more, fewer)):
        return OneRun(request)
    for run in runs:
        check_numbering(run.dump.name, list(run.ranks))
    found = OneRun(_without_globs(request, [*ranks[0], *ranks[1]]))
    if fewer.ranks:
        found = _joined(found, fewer, more, Whole(_roughly_joined(more, fewer)))
        fewer = _Run(fewer.side, getattr(found.request, fewer.side), [])
    whole = Whole({key: item.leaf for key, item in fewer.dump.items.items()})
    return _joined(found, more, fewer, whole)


def _ranks_to_join(dump: Dump, options: Options) -> list[str]:
    if not options.align:  # files without an order are joined as weights are
        return ranks_of(dump, options.shards) if dump.ordered else []
    by_hand = (*options.include, *options.exclude, *options.rename, *options.rename_expected)
    if not options.shards and any("rank" in str(each) for each in by_hand):
        return []
    found = ranks_of(dump, options.shards)
    return found if found[1:] or options.shards else []


def _is_one_recording(dump: Dump) -> bool:
    return all(item.inner == key for key, item in dump.items.items())


def _without_globs(request: Request, ranks: Sequence[str]) -> Request:
    globs = request.options.shards
    left = tuple(glob for glob in globs if not any(keys.matches(glob, rank) for rank in ranks))
    return request._replace(options=replace(request.options, shards=left))


def _has_micro_batches(split: _Run, other: _Run) -> bool:
    """Other steps, as in decoding, are for the lining up of tokens."""
    if not (split.input and other.input) or split.steps == other.steps or split.steps % other.steps:
        return False
    own, whole = split.input.tensors[0].shape, other.input.tensors[0].shape
    if split.has_gradients and other.has_gradients:
        return own != whole
    has_a_loss = any(v.is_result and v.tensors and not v.tensors[0].shape for v in split.values)
    return len(own) == len(whole) > 1 and own[0] < whole[0] and (has_a_loss or len(own) > 3)


def _shares_a_batch(split: _Run, other: _Run) -> bool:
    if not (split.input and other.input):
        return False
    own, whole = split.input.tensors[0].shape, other.input.tensors[0].shape
    if other.ranks:
        return split.has_a_batch_on_each_rank
    return not split.ranks or (split.has_a_batch_on_each_rank and own[0] < whole[0])


def _joined(so_far: OneRun, split: _Run, other: _Run, whole: Whole) -> OneRun:
    request = so_far.request
    if _shares_a_batch(split, other):
        joining, items, notices = _of_a_batch(split, other, whole, request)
    else:
        joining = Joining(split.values, whole, request.rules, "ranks")
        text = (
            f"the values of {split.side}'s {counted(len(split.ranks), 'rank')}: {joining.summary}"
        )
        items, notices = joining.items, [Notice(Code.INFERRED, text), *_lacking_keys(split)]
    dumps = {split.side: _with_items(split.dump, items)}
    if joining.weights:
        own = [item for value in joining.weights for item in value.items.values()]
        rest = dict((dump := getattr(request, other.side)).items)
        theirs = [rest.pop(value.key) for value in joining.weights if value.key in rest]
        dumps[other.side] = _with_items(dump, rest)
        things = (*split.dump.things_in(own), *dump.things_in(theirs))
        notices.append(Notice(Code.COPY, _WEIGHTS, count=len(joining.weights), settles=things))
    return OneRun(
        request._replace(
            expected=dumps.get("expected", request.expected),
            actual=dumps.get("actual", request.actual),
        ),
        [*so_far.notices, *notices, *joining.notices()],
        {**so_far.origins, split.side: joining.origins},
    )


def _of_a_batch(
    split: _Run, other: _Run, whole: Whole, request: Request
) -> tuple[Joining, dict[str, Item], list[Notice]]:
    assert split.input
    assert other.input
    is_accumulated = request.options.align and split.steps % other.steps == 0
    each = split.steps // other.steps if is_accumulated else 1
    values = gathered(split.dump, split.ranks, lambda part: part.step // each)
    name = split_key(split.input.key).rest
    inputs = [value for value in values if split_key(value.key).rest == name and value.tensors]
    if not inputs:
        inputs = [split.input]
    batch = batches.batch_of(inputs, whole.tensors.get(other.input.key))
    noun, ranks = "micro-batches" if each > 1 else "ranks", max(len(split.ranks), 1)
    # Against other ranks, a free choice on both sides would hide a wrong factor.
    factor = 1 / ranks if other.ranks else batches.share_of_a_rank(values, whole, ranks)
    to_join, steps = values, dict[str, Item]()
    if other.steps == 1 and Way("axis", 0).applied(inputs[0].tensors) is None:
        to_join, steps = _with_own_lengths(values, whole, list(inputs[0].items), factor)
    joining = Joining(to_join, whole, request.rules, noun, batch, factor, beside=values)
    text = f"the values of {split.side}'s {len(inputs[0].items)} {noun}: {joining.summary}"
    if ranks > 1 and split.has_gradients:
        how = "sums them, which DDP's does not" if factor == 1 else "averages them"
        text += f"; the gradients are from before the all-reduce, and fit one that {how}"
    notices = [Notice(Code.INFERRED, text)]
    rows, wanted = sum(t.shape[0] for t in inputs[0].tensors), other.input.tensors[0].shape
    if rows < wanted[0] and not other.ranks and len(inputs[0].tensors[0].shape) == len(wanted):
        text = f"the {noun} have {counted(rows, 'row')} in all, and the whole batch {wanted[0]:,}"
        notices.append(Notice(Code.CAUSE, text))
    return joining, steps | joining.items, notices


def _with_own_lengths(
    values: Sequence[Scattered], whole: Whole, parts: Sequence[Part], factor: float
) -> tuple[list[Scattered], dict[str, Item]]:
    """Parts that are padded each to its own length become steps, whose tokens are then lined up.

    Returns the values that belong to no token and are still to be joined, and the others.
    """
    scalars = {value.key for value in values if batches.is_a_scalar(value, whole)}
    to_join, steps = [], {part: dict[str, Item]() for part in parts}
    for value in values:
        is_scalar = value.key.removesuffix(GRADIENT) in scalars
        if is_scalar or value.is_of_a_parameter or not value.items.keys() <= steps.keys():
            to_join.append(value)
            continue
        for part, item in value.items.items():
            key, leaf = with_step(step := parts.index(part), value.key), item.leaf
            if value.is_gradient and factor != 1 and isinstance(leaf, Tensor):
                leaf = weighted([leaf], [factor])
            call = item.call and item.call._replace(scope="", step=step or None)
            steps[part][key] = item._replace(key=key, leaf=leaf, call=call, made_from=item.origins)
    return to_join, {key: item for step in steps.values() for key, item in step.items()}


def _lacking_keys(run: _Run) -> Iterable[Notice]:
    """Pipeline stages share no module. Ranks that share some should share all."""
    inner = [value for value in run.values if not value.call or value.call.module]
    if any(len(value.items) > 1 for value in inner or run.values):
        if lacked := tuple(v.key for v in run.values if len(v.items) < len(run.ranks)):
            text = f"some ranks lack keys that the other ranks have: {some(lacked)}"
            text += "; if that is by design, give those keys a rule with allow_missing = true"
            label = "a rank lacks keys"
            yield Notice(Code.RANK_LACKS_KEYS, text, (run.dump.name,), lacked, label=label)


def _roughly_joined(run: _Run, other: _Run) -> dict[str, Leaf]:
    """Where both runs have ranks, this stands in for a whole run while the other is joined."""
    theirs = {value.key: value.tensors for value in other.values}
    found: dict[str, Leaf] = {}
    for value in run.values:
        found[value.key], pieces = next(iter(value.items.values())).leaf, value.tensors
        others = theirs.get(value.key)
        if not (pieces and others):
            continue
        if pieces[0].shape != others[0].shape:
            for way in (Way("axis", axis) for axis in range(len(pieces[0].shape))):
                ours, its = way.applied(pieces), way.applied(others)
                if ours and its and ours.shape == its.shape:
                    found[value.key] = ours
        elif are_uniform(pieces) and pieces[0].size > 1 and not are_alike(pieces):
            found[value.key] = SUM.applied(pieces)
    return found


def _with_items(dump: Dump, items: dict[str, Item]) -> Dump:
    """The copy keeps the inventory, to which the items' origins refer."""
    changed = copy.copy(dump)
    changed.items = items
    return changed

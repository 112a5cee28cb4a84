"""Which checkpoints of a folder follow each other, and where those without a step belong."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tensordiff._base import keys
from tensordiff._conventions import checkpoints
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice

from .names import grouped, is_an_average, parsed, training_steps
from .reading import Checkpoint, Reader


@dataclass
class Family:
    """The checkpoints of one model, in the order of the run."""

    checkpoints: list[Checkpoint]
    name: str = ""  # such as `ema_*.pt`
    # Checkpoints of the same model whose place in the run nothing tells, such as `best.pt`.
    strays: list[Checkpoint] = field(default_factory=list)
    is_ordered: bool = True


class _Known(NamedTuple):
    """A checkpoint, and the keys of its weights."""

    checkpoint: Checkpoint
    weights: set[str]


class _Home(NamedTuple):
    """A family, and the keys of the weights of its last numbered checkpoint."""

    family: Family
    weights: set[str]


def families_of(
    found: Sequence[Checkpoint], rest: Checkpoint | None, reader: Reader
) -> list[Family]:
    """Each checkpoint ends in exactly one family, if need be in one of its own.

    `rest` is what lies loose in their folder. If it holds a model, that is the final one.
    """
    by_name = {checkpoint.name: checkpoint for checkpoint in found}
    families, single = [], [replace(rest, is_last=True)] if rest else []
    for names in grouped(by_name):
        members = [by_name[name] for name in names]
        if _is_a_series(names):
            families.append(_series(members, reader))
        else:
            single += [replace(each, is_last=_is_named_last(each)) for each in members]
    known = [_Known(each, reader.preview(each).weights) for each in sorted(single, key=_lateness)]
    if not any(each.weights for each in known):
        return families + [_alone(each.checkpoint) for each in known]
    homes = [_Home(each, reader.preview(each.checkpoints[-1]).weights) for each in families]
    homeless = [each for each in known if not _joined(each, homes)]
    return families + _among_themselves(homeless, reader)


def _is_a_series(names: Sequence[str]) -> bool:
    """Two of the best so far are too few to be judged alone, so they go with the others."""
    least = 3 if checkpoints.BEST_WORD in parsed(names[0]).words else 2
    return len(names) >= least


def _is_named_first(checkpoint: Checkpoint) -> bool:
    return not checkpoint.is_last and parsed(checkpoint.name).has_word(checkpoints.FIRST_WORDS)


def _is_named_last(checkpoint: Checkpoint) -> bool:
    name = parsed(checkpoint.name)
    return name.has_word(checkpoints.LAST_WORDS) and checkpoints.BEST_WORD not in name.words


def _lateness(checkpoint: Checkpoint) -> int:
    """A sort key: the start, those of no known place, `last`, `final`, the folder's own model."""
    if not checkpoint.is_last:
        return -2 if _is_named_first(checkpoint) else -1
    words = () if checkpoint.loose_files else parsed(checkpoint.name).words
    places = (place for place, word in enumerate(checkpoints.LAST_WORDS) if word in words)
    return max(places, default=len(checkpoints.LAST_WORDS))


def _alone(checkpoint: Checkpoint) -> Family:
    return Family([checkpoint], checkpoint.in_run or checkpoint.name)


def _series(members: list[Checkpoint], reader: Reader) -> Family:
    """Of names that differ only in their numbers."""
    names = [checkpoint.name for checkpoint in members]
    pattern = members[0].in_run.removesuffix(names[0]) + _common_pattern(names)
    if not parsed(names[0]).progress:
        return replace(_put_in_order(members, reader), name=pattern)
    steps = training_steps(names)
    return Family([replace(c, step=step) for c, step in zip(members, steps, strict=True)], pattern)


def _common_pattern(names: Sequence[str]) -> str:
    """With `*` for each number that varies."""
    pattern, *pieces = parsed(min(names, key=len)).pattern.split("*")
    columns = zip(*(parsed(name).numbers for name in names), strict=False)
    for column, piece in zip(columns, pieces, strict=False):
        pattern += (column[0].text if len(set(column)) == 1 else "*") + piece
    return pattern


def _put_in_order(members: list[Checkpoint], reader: Reader) -> Family:
    """Of names without a step: by the step that each holds, or else by when it was written."""
    if len(members) < 2:
        return Family(members)
    steps = [reader.preview(checkpoint).own_step for checkpoint in members]
    if by_step := _sorted_by(members, steps):
        return Family(by_step)
    by_time = _sorted_by(members, [_written_at(checkpoint) for checkpoint in members])
    if by_time:
        text = (
            "neither their names nor their contents give a step, so they are ordered by"
            " modification time"
        )
        reader.notices.append(Notice(Code.NOTE, text, tuple(each.path for each in by_time)))
    return Family(by_time or members, is_ordered=bool(by_time))


def _sorted_by(members: list[Checkpoint], places: Sequence[float | None]) -> list[Checkpoint]:
    """Empty unless each has a place of its own."""
    by_place = {at: each for at, each in zip(places, members, strict=True) if at is not None}
    return [by_place[at] for at in sorted(by_place)] if len(by_place) == len(members) else []


def _written_at(checkpoint: Checkpoint) -> int:
    return os.stat(checkpoint.path).st_mtime_ns


def _joined(single: _Known, homes: Sequence[_Home]) -> bool:
    """Adds it to the family that has its weights, if there is one."""
    fitting = [(home, _branch_for(single.weights, home.weights)) for home in homes]
    choices = [(home, branch) for home, branch in fitting if branch is not None]
    if not choices:
        return False
    home, branch = max(choices, key=lambda choice: _likeness(single, *choice))
    checkpoint, family = replace(single.checkpoint, branch=branch), home.family
    if checkpoint.is_last:
        family.checkpoints.append(checkpoint)
    elif _is_named_first(checkpoint):
        family.checkpoints.insert(0, replace(checkpoint, step=0.0))
    else:
        family.strays.append(checkpoint)
    return True


def _branch_for(weights: set[str], of_family: set[str]) -> str | None:
    """What to put before its keys, such as `state_dict`. None if it is another model."""
    if weights & of_family:
        return ""
    branches = sorted({key.rpartition("/")[0] for key in of_family} - {""})
    branches += sorted({branch.partition("/")[0] for branch in branches})
    fitting = [each for each in branches if any(f"{each}/{key}" in of_family for key in weights)]
    return min(fitting, key=is_an_average, default=None)


def _likeness(single: _Known, home: _Home, branch: str) -> tuple[bool, bool, int, int, int]:
    """A sort key, under which `ema_final.pt` goes to `ema_300.pt` and `final.pt` does not."""
    own_name = "" if single.checkpoint.loose_files else single.checkpoint.name
    name, other = parsed(own_name), parsed(home.family.name)
    return (
        is_an_average(own_name) == is_an_average(home.family.name),
        name.variant == parsed(home.family.checkpoints[0].name).variant,
        sum(keys.join(branch, key) in home.weights for key in single.weights),
        len(set(name.words) & set(other.words)),
        len(home.family.checkpoints),
    )


def _among_themselves(homeless: Sequence[_Known], reader: Reader) -> list[Family]:
    """Families of those that share weights, as `best.pt` and `last.pt` do in a folder of two."""
    groups: list[list[_Known]] = []
    for single in homeless:
        if group := next((each for each in groups if each[0].weights & single.weights), None):
            group.append(single)
        else:
            groups.append([single])
    return [_unnumbered([each.checkpoint for each in group], reader) for group in groups]


def _unnumbered(members: list[Checkpoint], reader: Reader) -> Family:
    if len(members) == 1:
        return _alone(members[0])
    first = [each for each in members if _is_named_first(each)]
    last = [each for each in members if each.is_last]
    middle = _put_in_order([each for each in members if each not in first + last], reader)
    ordered = [*first, *middle.checkpoints, *last]
    return Family(ordered, ordered[-1].in_run or ordered[-1].name, is_ordered=middle.is_ordered)

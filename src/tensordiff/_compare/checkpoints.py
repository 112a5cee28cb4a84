"""Two folders of checkpoints: the first training step at which they part."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensordiff._base.phrases import counted
from tensordiff._conventions.checkpoints import CHECKPOINT_WORDS, EPOCH_WORDS, STEP_WORDS
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._tensor.tensor import Tensor

from .case import Case

# A name with both a step and an epoch goes by its step.
_NUMBERED = [
    (unit, re.compile(rf"(?:.*?[^a-z])?(?:{'|'.join(words)})[-_=]?(\d{{1,18}})[^/]*(?=/)", re.I))
    for unit, words in (("step", (*STEP_WORDS, *CHECKPOINT_WORDS)), ("epoch", EPOCH_WORDS))
]


class _Checkpoint(NamedTuple):
    number: int
    unit: str
    name: str


def _checkpoint_of(folder: str) -> _Checkpoint | None:
    for unit, pattern in _NUMBERED:
        if found := pattern.match(folder):
            return _Checkpoint(int(found[1]), unit, found[0])
    return None


def where_checkpoints_part(cases: Sequence[Case]) -> Iterator[Notice]:
    """By their tensors. Settings such as a learning rate differ from the start, and say nothing."""
    by_folder: dict[str, list[Case]] = {}
    for case in cases:
        if any(isinstance(item.leaf, Tensor) for item in case.pair.items) and not case.error:
            by_folder.setdefault(case.pair.key.rpartition("/")[0] + "/", []).append(case)
    by_checkpoint: dict[_Checkpoint, list[Case]] = {}
    for folder, its_cases in by_folder.items():
        if checkpoint := _checkpoint_of(folder):
            by_checkpoint.setdefault(checkpoint, []).extend(its_cases)
    failing = {
        checkpoint: [case for case in its_cases if case.failed]
        for checkpoint, its_cases in by_checkpoint.items()
        if any(case.pair.tensors for case in its_cases)  # both runs have it
    }
    parted = [checkpoint for checkpoint in failing if failing[checkpoint]]
    if not parted or len({each.number for each in failing}) < 2:
        return
    first = min(parted)
    if count := sum(bool(case.pair.tensors) for case in failing[first]):
        differ = counted(count, "tensor differs", "tensors differ")
    else:
        differ = f"{counted(len(failing[first]), 'tensor is', 'tensors are')} on one side only"
    text = f"diverge at {first.unit} {first.number}: in {first.name}, {differ}"
    if earlier := [each for each in failing if each.number < first.number]:
        text = f"the runs agree up to {max(earlier).unit} {max(earlier).number}, and {text}"
    else:
        text = f"the runs {text}; that is the first checkpoint that both have"
    yield Notice(Code.CAUSE, text)

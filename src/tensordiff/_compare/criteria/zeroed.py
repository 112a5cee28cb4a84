"""Weights that a correct quantization or cast has turned into zeros."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Self

import numpy as np

from tensordiff._base.phrases import counted, some
from tensordiff._model.results import Finding
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._scan.chunk import Accumulator, Chunk, Measured

from .criterion import Ruling, Subject

_RUINED = 0.5  # of the weights became 0
_WIPED_OUT = 0.99
_MOST_LOOKED_AT = 1 << 10  # of each chunk; a share needs no more


class Zeroed(Accumulator):
    def __init__(self) -> None:
        self.nonzero = self.lost = 0  # on either side; on one side only

    def feed(self, chunk: Chunk) -> None:
        step = chunk.box.size // _MOST_LOOKED_AT | 1
        expected, actual = (
            side.element_type.decode(side.stored[::step]) != 0 for side in chunk.sides
        )
        self.nonzero += int(np.count_nonzero(expected | actual))
        self.lost += int(np.count_nonzero(expected != actual))

    def merge(self, later: Self) -> None:
        self.nonzero += later.nonzero
        self.lost += later.lost


class RuinCheck:
    """It follows a criterion that accepts whatever the scheme's rounding gives."""

    def __init__(self) -> None:
        self._ruined: dict[str, None] = {}
        self._wiped_vectors: dict[str, None] = {}

    def amend(self, ruling: Ruling, subject: Subject, measured: Measured) -> Ruling:
        zeroed, moments = measured.of(Zeroed), measured.tally.moments
        if not (ruling.passes and zeroed and moments and moments.max_abs):
            return ruling
        is_all_lost = not (moments.expected_rms and moments.actual_rms)
        share = 1.0 if is_all_lost else zeroed.lost / (zeroed.nonzero or 1)
        if share < _WIPED_OUT:
            if share > _RUINED:
                self._ruined[subject.pair.key] = None
            return ruling
        if sum(extent > 1 for extent in subject.expected.shape) < 2:
            self._wiped_vectors[subject.pair.key] = None  # such as a bias that no gradient reaches
            return ruling
        text = f"wiped out: the rounding is right, but it turns {share:.0%} of the weights into 0"
        return ruling._replace(passes=False, findings=(Finding("zeros", text),))

    def notices(self) -> Iterator[Notice]:
        if keys := tuple(self._ruined):
            text = (
                f"most weights of {some(keys)} were rounded to 0; give them more bits or smaller"
                " groups, or leave them unquantized"
            )
            label = f"{counted(len(keys), 'tensor is', 'tensors are')} mostly zeros after rounding"
            yield Notice(Code.RUINED, text, keys=keys, label=label)
        if keys := tuple(self._wiped_vectors):
            text = (
                f"the values of {some(keys)} are so small that they were all rounded to 0; compare"
                " the models' outputs to see whether that matters"
            )
            label = f"{counted(len(keys), 'vector was', 'vectors were')} rounded to 0"
            yield Notice(Code.WIPED_OUT, text, keys=keys, label=label)

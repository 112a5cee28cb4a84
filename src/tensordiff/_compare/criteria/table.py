"""Which criterion judges which pair."""

from __future__ import annotations

from collections.abc import Sequence

from tensordiff._outcome.notices import Notice

from .criterion import Criterion, Setting, Subject
from .elements import Elements, OwnTolerance
from .logits import LogitsGates
from .norms import NormGates, OwnNormGates, SameBits

# The first that takes a pair judges it. A mode's own criterion comes after these.
ASKED_FOR: tuple[type[Criterion], ...] = (
    SameBits,
    OwnNormGates,
    OwnTolerance,
    LogitsGates,
    NormGates,
)


def _by_default(setting: Setting) -> list[Criterion]:
    if not setting.options.dequantize:  # only then has a pair a quantized budget
        return [Elements(setting)]
    from .quantized.criterion import Steps

    return [Steps(setting), Elements(setting)]


class Criteria:
    def __init__(self, setting: Setting, of_the_mode: Criterion | None) -> None:
        self._all = [
            *(kind(setting) for kind in ASKED_FOR),
            *([of_the_mode] if of_the_mode else []),
            *_by_default(setting),
        ]

    def assign(self, subjects: Sequence[Subject]) -> list[Criterion]:
        """Each subject's criterion."""
        taken: dict[Criterion, list[Subject]] = {criterion: [] for criterion in self._all}
        chosen = []
        for subject in subjects:
            for criterion in self._all:
                if criterion.takes(subject):
                    chosen.append(criterion)
                    taken[criterion].append(subject)
                    break
        for criterion, its_subjects in taken.items():
            criterion.prepare(its_subjects)
        return chosen

    def notices(self) -> list[Notice]:
        return [notice for criterion in self._all for notice in criterion.notices()]

"""Which criterion judges which pair."""

from __future__ import annotations

from collections.abc import Sequence

from tensordiff._outcome.notices import Notice

from .criterion import Criterion, Setting, Subject
from .elements import Elements, OwnTolerance
from .logits import LogitsGates
from .merge import Merge
from .noise import Noise
from .norms import NormGates, OwnNormGates
from .quantized import Cast, Steps
from .replayed import Replayed

# The first that takes a pair judges it. The last takes any.
PRECEDENCE: tuple[type[Criterion], ...] = (
    OwnNormGates,
    OwnTolerance,
    LogitsGates,
    NormGates,
    Replayed,
    Noise,
    Merge,
    Steps,
    Cast,
    Elements,
)


class Criteria:
    def __init__(self, setting: Setting) -> None:
        self._all = [kind(setting) for kind in PRECEDENCE]
        self._of_traces = Replayed if setting.replay else Noise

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

    @property
    def noise(self) -> Noise:
        return next(c for c in self._all if isinstance(c, Noise) and type(c) is self._of_traces)

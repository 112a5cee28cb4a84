"""Reads the pairs. Each is measured once, however often it is judged."""

from __future__ import annotations

import os
import pickle
from collections.abc import Hashable, Iterable, Iterator, Sequence

from tensordiff._activations.tokens import is_a_cache
from tensordiff._base.progress import Progress
from tensordiff._model.dump import Fault
from tensordiff._scan.chunk import Measured
from tensordiff._scan.jobs import Workers
from tensordiff._scan.scan import scan
from tensordiff._scan.task import Task

from .criteria.criterion import Subject

_KEPT_IN_MEMORY = 8 << 20  # bytes of measurements; more go to a temporary file


class Measurer:
    def __init__(self, workers: Workers, progress: Progress) -> None:
        self.workers, self._progress = workers, progress

    def measure(
        self, subjects: Sequence[Subject], tasks: Iterable[Task]
    ) -> Iterator[Measured | Fault]:
        """For each subject, in order, the result of its task."""
        total = sum([subject.expected.size for subject in subjects])
        return scan(tasks, self.workers, self._progress, total)

    def close(self) -> None:
        return


class RememberingMeasurer(Measurer):
    """For activations, whose pairs are judged on trial and then for good."""

    def __init__(self, workers: Workers, progress: Progress) -> None:
        super().__init__(workers, progress)
        import tempfile

        # It has no name, so it holds nothing but what was written here.
        self._kept = tempfile.SpooledTemporaryFile(_KEPT_IN_MEMORY)  # noqa: SIM115
        self._offsets: dict[Hashable, int] = {}

    def measure(
        self, subjects: Sequence[Subject], tasks: Iterable[Task]
    ) -> Iterator[Measured | Fault]:
        identities = list(map(_identity, subjects))
        new: dict[Hashable, Task] = {}
        for identity, task in zip(identities, tasks, strict=True):
            if identity not in self._offsets:
                new.setdefault(identity, task)
        results = scan(list(new.values()), self.workers, self._progress)
        for identity in identities:
            if identity in self._offsets:
                self._kept.seek(self._offsets[identity])
                yield pickle.load(self._kept)
            else:
                result = next(results)
                self._offsets[identity] = self._kept.seek(0, os.SEEK_END)
                pickle.dump(result, self._kept, pickle.HIGHEST_PROTOCOL)
                yield result

    def close(self) -> None:
        self._kept.close()


def _identity(subject: Subject) -> Hashable:
    """All that decides what is measured. A trial measures at least what the final judge needs."""
    pair, treatment = subject.pair, subject.treatment._replace(is_gated=False)
    how = pair.policy, pair.has_own_tolerance, treatment, subject.padding, subject.precision
    return subject.expected, subject.actual, how, is_a_cache(pair.key, subject.expected.shape)

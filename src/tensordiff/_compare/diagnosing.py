"""Hands the failing pairs to the workers, to be diagnosed."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from tensordiff._model.dump import Fault
from tensordiff._model.results import Finding
from tensordiff._scan.jobs import Job, Workers, are_light, job_on

if TYPE_CHECKING:
    from tensordiff._explain.suspect import Suspect

_BATCH = 32  # small pairs in one job; they are held in memory together, 16 MiB at most


def findings_of(suspects: Iterable[Suspect], workers: Workers) -> Iterator[list[Finding] | Fault]:
    """In order. Small pairs that follow each other share a job, and so their reads."""
    counts: deque[int] = deque()

    def job_for(batch: list[Suspect]) -> Job[list[list[Finding] | Fault]]:
        from tensordiff._explain.diagnose import diagnose_each

        counts.append(len(batch))
        tensors = (tensor for each in batch for tensor in (each.expected, each.actual))
        return job_on(tensors, diagnose_each, batch)

    def jobs() -> Iterator[Job[list[list[Finding] | Fault]]]:
        batch: list[Suspect] = []
        for suspect in suspects:
            is_small = are_light((suspect.expected, suspect.actual))
            if batch and (not is_small or len(batch) == _BATCH):
                yield job_for(batch)
                batch = []
            if is_small:
                batch.append(suspect)
            else:
                yield job_for([suspect])
        if batch:
            yield job_for(batch)

    for results in workers.map(jobs()):
        count = counts.popleft()
        yield from [results] * count if isinstance(results, Fault) else results

"""Spreads tasks over the workers: a large one by regions, and small ones in batches."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable, Iterator

from tensordiff._base.progress import Progress, no_progress
from tensordiff._base.records import NamedTuple
from tensordiff._model.dump import Fault
from tensordiff._storage.together import read_together
from tensordiff._tensor.boxes import Box
from tensordiff._tensor.source import SLOW_SEEK

from .chunk import Measured
from .copies import measured_copies
from .jobs import Job, Workers, attempt
from .task import Task

Outcome = Measured | Fault

_BATCH_TASKS = 256
_BATCH_ELEMENTS = 1 << 20
# Below this, a read of a local file costs more to start than to do.
_SHORT_READ = 1 << 12


class _Sent(NamedTuple):
    """What is known of a job while it runs."""

    size: int
    ends_a_task: bool
    cut_from: Task | None  # if it is a region


def scan(
    tasks: Iterable[Task],
    workers: Workers,
    progress: Progress = no_progress,
    total: int | None = None,
) -> Iterator[Outcome]:
    """Each task's outcome, in order. Every byte is read once, unless `Task.settled` asks again.

    Given the `total` of their sizes, it takes the tasks only as it needs them.
    """
    if total is None:
        tasks = list(tasks)
        total = sum(task.size for task in tasks)
    sent: deque[_Sent] = deque()

    def jobs() -> Iterator[Job[list[Outcome]]]:
        for job, about in _jobs(tasks):
            sent.append(about)
            yield job

    done = 0
    so_far: Outcome | None = None
    for result in workers.map(jobs()):
        size, ends_a_task, cut_from = sent.popleft()
        done += size
        progress(done, total)
        if cut_from is None and not isinstance(result, Fault):
            yield from result
            continue
        for outcome in [result] if isinstance(result, Fault) else result:
            so_far = _merged(so_far, outcome)
            if ends_a_task:
                yield _settled(cut_from, so_far, workers) if cut_from else so_far
                so_far = None


def _settled(task: Task, outcome: Outcome, workers: Workers) -> Outcome:
    found = outcome if isinstance(outcome, Fault) else task.settled(outcome)
    if isinstance(found, Task):
        [found] = scan([found], workers)
    return found


def _merged(earlier: Outcome | None, later: Outcome) -> Outcome:
    if isinstance(earlier, Measured) and isinstance(later, Measured):
        return earlier.merge(later)
    return earlier if isinstance(earlier, Fault) else later


def _jobs(tasks: Iterable[Task]) -> Iterator[tuple[Job[list[Outcome]], _Sent]]:
    for are_small, run in itertools.groupby(tasks, lambda task: task.is_one_chunk):
        if are_small:
            yield from ((job, _Sent(job.size, True, None)) for job in _batches(run))
            continue
        for task in run:
            remaining = task.size
            for region in task.regions():
                remaining -= region.size
                job = Job(_measure_region, (task, region), region.size)
                yield job, _Sent(region.size, not remaining, task)


def _batches(tasks: Iterator[Task]) -> Iterator[Job[list[Outcome]]]:
    while batch := _next_batch(tasks):
        size = sum([task.size for task in batch])
        is_slow = max([each.seek_cost for task in batch for each in task.tensors]) >= SLOW_SEEK
        # Tiny tensors cost Python's time only, which another thread cannot share.
        is_light = not is_slow and size < len(batch) * 8 * _SHORT_READ
        yield Job(_measure_batch, (batch,), size, is_light)


def _next_batch(tasks: Iterator[Task]) -> list[Task]:
    batch, size = [], 0
    for task in tasks:
        batch.append(task)
        size += task.size
        if size >= _BATCH_ELEMENTS or len(batch) >= _BATCH_TASKS:
            break
    return batch


def _measure_region(task: Task, region: Box) -> list[Outcome]:
    return [task.measure_region(region)]


def _measure_batch(tasks: list[Task]) -> list[Outcome]:
    extents = (
        tensor.extent()
        for task in tasks
        for tensor in task.tensors
        if tensor.size < _SHORT_READ or tensor.seek_cost >= SLOW_SEEK
    )
    with read_together(extents):
        copies = measured_copies(tasks)
        return [copies.get(at) or attempt(task.measure_one_chunk) for at, task in enumerate(tasks)]

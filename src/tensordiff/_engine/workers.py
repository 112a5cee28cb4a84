"""Runs jobs and gives their results in order, however many workers there are."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np

from .._core.dump import Fault
from .._core.errors import TensorDiffError, cause_of
from .._core.options import Options
from .._core.tensor import SLOW_SEEK, Tensor

# Below this many elements, handing a job to a thread costs more than doing it.
_LIGHT = 1 << 15
# More threads only add buffers: this many already outrun any disk.
_MOST_THREADS = 8
_THREADS_FOR_LATENCY = 8


class Job(NamedTuple):
    """A picklable call that reads `size` elements of `tensors`."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    tensors: Sequence[Tensor]
    size: int

    def run(self) -> Any:
        """The result, or a Fault when a file cannot be read."""
        try:
            return self.function(*self.args)
        except (TensorDiffError, OSError) as error:
            return Fault(cause_of(error))

    @property
    def is_light(self) -> bool:
        return self.size < _LIGHT and all(t.seek_cost < SLOW_SEEK for t in self.tensors)


class Workers(Protocol):
    def map(self, jobs: Iterable[Job]) -> Iterator[Any]: ...


class Threads:
    def __init__(self, pool: ThreadPoolExecutor, count: int) -> None:
        self._pool, self._count = pool, count

    def map(self, jobs: Iterable[Job]) -> Iterator[Any]:
        window: deque[Job | Future[Any]] = deque()

        def take() -> Any:
            oldest = window.popleft()
            return oldest.run() if isinstance(oldest, Job) else oldest.result()

        for job in jobs:
            window.append(job if self._count == 1 or job.is_light else self._pool.submit(job.run))
            if len(window) > 4 * self._count:
                yield take()
        while window:
            yield take()


def _processors() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def workers_for(options: Options, remote: bool) -> Iterator[Workers]:
    # glibc keeps freed blocks up to the largest it has seen freed. Otherwise each of NumPy's
    # temporaries is mapped and faulted in anew, which takes longer than the arithmetic.
    np.empty(8 << 20, np.uint8)
    if options.scheduler is not None:
        from .cluster import connect

        with connect(options.scheduler) as cluster:
            yield cluster
        return
    count = options.jobs or (_THREADS_FOR_LATENCY if remote else min(_processors(), _MOST_THREADS))
    pool = ThreadPoolExecutor(count, "tensordiff")
    try:
        yield Threads(pool, count)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)

"""Chooses where jobs run, and runs them on threads."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

import numpy as np

from tensordiff._model.dump import Fault
from tensordiff._options.options import Running
from tensordiff._storage import system

from .jobs import Job, Result, Workers

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

# More threads only add buffers: this many already outrun any disk.
_MOST_THREADS = 8
_THREADS_FOR_LATENCY = 8


class Threads:
    """They start with the first job that is worth a thread."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._pool: ThreadPoolExecutor | None = None

    def _submit(self, job: Job[Result]) -> Future[Result | Fault]:
        if self._pool is None:
            from concurrent.futures import ThreadPoolExecutor

            self._pool = ThreadPoolExecutor(self._count, "tensordiff")
        return self._pool.submit(job.run)

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(wait=False, cancel_futures=True)

    def map(self, jobs: Iterable[Job[Result]]) -> Iterator[Result | Fault]:
        window: deque[Job[Result] | Future[Result | Fault]] = deque()

        def take() -> Result | Fault:
            oldest = window.popleft()
            return oldest.run() if isinstance(oldest, Job) else oldest.result()

        for job in jobs:
            window.append(job if self._count == 1 or job.is_light else self._submit(job))
            if len(window) > 4 * self._count:
                yield take()
        while window:
            yield take()


@contextmanager
def workers_for(options: Running, remote: bool) -> Iterator[Workers]:
    # glibc keeps freed blocks up to the largest it has seen freed. Otherwise each of NumPy's
    # temporaries is mapped and faulted in anew, which takes longer than the arithmetic.
    np.empty(8 << 20, np.uint8)
    if options.scheduler is not None:
        from .cluster import connect

        with connect(options.scheduler) as cluster:
            yield cluster
        return
    usual = _THREADS_FOR_LATENCY if remote else min(system.processors(), _MOST_THREADS)
    with closing(Threads(options.jobs or usual)) as threads:
        yield threads

"""The same jobs on a Dask cluster. Workers read their own ranges; only statistics come back."""

from __future__ import annotations

import logging
import pickle
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tensordiff._base import urls
from tensordiff._base.errors import TensorDiffError, cause_at, require
from tensordiff._model.dump import Fault

from .jobs import Job, Result

CONNECT_SECONDS = 10
IDLE_SECONDS = 30  # without any worker
# A task costs the scheduler a few milliseconds, so jobs travel in batches.
_BATCH_ELEMENTS = 1 << 25
_BATCH_JOBS = 256


def _run_batch(payload: bytes) -> list[Any]:
    # Our own jobs, pickled here so that Dask does not search them for its keys.
    return [job.run() for job in pickle.loads(payload)]


def _batches(jobs: Iterable[Job[Any]]) -> Iterator[list[Job[Any]]]:
    batch, size = list[Job[Any]](), 0
    for job in jobs:
        batch.append(job)
        size += job.size
        if size >= _BATCH_ELEMENTS or len(batch) >= _BATCH_JOBS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _faults_in(result: Any) -> list[Fault]:
    parts = result if isinstance(result, list) else [result]
    return [part for part in parts if isinstance(part, Fault)]


def _place_of(url: str) -> str:
    return f"--scheduler {urls.redacted(url)}"


class Cluster:
    def __init__(self, client: Any, url: str) -> None:
        self._client, self._url, self._place = client, url, _place_of(url)

    def map(self, jobs: Iterable[Job[Result]]) -> Iterator[Result | Fault]:
        window: deque[tuple[list[Job[Any]], Any]] = deque()
        with self._failures():
            width = 4 * max(sum(self._client.nthreads().values()), 2)
        for batch in _batches(jobs):
            with self._failures():
                window.append(
                    (batch, self._client.submit(_run_batch, pickle.dumps(batch), pure=False))
                )
            if len(window) > width:
                yield from self._results(*window.popleft())
        while window:
            yield from self._results(*window.popleft())

    @contextmanager
    def _failures(self) -> Iterator[None]:
        from concurrent.futures import CancelledError

        try:
            yield
        except TensorDiffError:
            raise
        except ImportError as error:
            raise TensorDiffError(
                f"{self._place}: install tensordiff on the workers: {error}"
            ) from None
        except (Exception, CancelledError) as error:
            raise TensorDiffError(
                f"{self._place}: the cluster failed: {cause_at(self._url, error)}"
            ) from None

    def _results(self, batch: list[Job[Any]], future: Any) -> list[Any]:
        with self._failures():
            results: list[Any] = self._wait(future)
        for job, result in zip(batch, results, strict=True):
            if (faults := _faults_in(result)) and len(_faults_in(job.run())) < len(faults):
                raise TensorDiffError(
                    f"{self._place}: a worker cannot read what this machine can: {faults[0].cause};"
                    " workers need the same files at the same paths"
                )
        return results

    def _wait(self, future: Any) -> Any:
        last_seen = time.monotonic()
        while True:
            try:
                return future.result(timeout=2)
            except TimeoutError:
                if self._client.status != "running":
                    raise TensorDiffError(f"{self._place}: the scheduler is gone") from None
                if self._client.nthreads():
                    last_seen = time.monotonic()
                elif time.monotonic() - last_seen > IDLE_SECONDS:
                    raise TensorDiffError(
                        f"{self._place}: no workers for {IDLE_SECONDS} s"
                    ) from None


@contextmanager
def connect(address: str) -> Iterator[Cluster]:
    distributed = require("distributed", "dask")
    url = address if urls.is_url(address) else f"tcp://{address}"  # as Dask reads it
    logger = logging.getLogger("distributed")
    level = logger.level
    logger.setLevel(logging.CRITICAL + 1)  # failures reach the user as one line
    try:
        client = distributed.Client.__new__(distributed.Client)
        try:
            client.__init__(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            # Left to the garbage collector, this can deadlock with the start of the next client.
            client.__del__()
            cause = cause_at(url, error)
            raise TensorDiffError(f"{_place_of(url)}: cannot connect: {cause}") from None
        with client:
            yield Cluster(client, url)
    finally:
        logger.setLevel(level)

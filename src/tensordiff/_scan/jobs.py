"""The unit of work that threads and a cluster both take."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, Protocol, TypeVar

from tensordiff._base.errors import TensorDiffError, cause_of
from tensordiff._base.records import record
from tensordiff._model.dump import Fault
from tensordiff._tensor.source import SLOW_SEEK
from tensordiff._tensor.tensor import Tensor

Result = TypeVar("Result")
# Below this many elements, handing a job to a thread costs more than doing it.
_LIGHT = 1 << 15


def attempt(function: Callable[..., Result], *args: Any) -> Result | Fault:
    """The result, or a Fault when a file cannot be read."""
    try:
        return function(*args)
    except (TensorDiffError, OSError) as error:
        return Fault(cause_of(error))


@record
class Job(Generic[Result]):
    """A picklable call that reads `size` elements."""

    function: Callable[..., Result]
    args: tuple[Any, ...]
    size: int
    is_light: bool = False

    def run(self) -> Result | Fault:
        return attempt(self.function, *self.args)


def job_on(tensors: Iterable[Tensor], function: Callable[..., Result], *args: Any) -> Job[Result]:
    """A job that reads those tensors."""
    tensors = list(tensors)
    return Job(function, args, max(tensor.size for tensor in tensors), are_light(tensors))


def are_light(tensors: Iterable[Tensor]) -> bool:
    return all(tensor.size < _LIGHT and tensor.seek_cost < SLOW_SEEK for tensor in tensors)


class Workers(Protocol):
    def map(self, jobs: Iterable[Job[Result]]) -> Iterator[Result | Fault]:
        """The results in order. Only a few jobs are taken ahead of the one that is awaited."""

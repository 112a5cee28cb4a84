"""--baseline: the row errors of a run that is known to be good."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from tensordiff._base.errors import TensorDiffError
from tensordiff._base.phrases import some
from tensordiff._kernel.tally import Bounds
from tensordiff._model.dump import Fault
from tensordiff._model.pair import Pair
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._scan.chunk import Measured
from tensordiff._scan.jobs import Workers
from tensordiff._scan.scan import scan
from tensordiff._scan.task import Task

from .padding import Padding
from .rows import RowErrors, errors_of, have_rows, measurements
from .tokens import Tokens


def _figures(measured: Measured, tokens: Tokens) -> RowErrors:
    return errors_of(measured, tokens)._replace(by_token=None, by_position=None)


class Baseline:
    def __init__(
        self,
        pairs: Sequence[Pair],
        padding: Padding | None,
        tokens: Tokens,
        unit: float,
        workers: Workers,
    ) -> None:
        """`pairs` are those of the reference and the good run. They are read at once."""
        tasks = {}
        for pair in pairs:
            if pair.tensors and have_rows(*pair.tensors) and not pair.has_own_tolerance:
                makers = measurements(pair, padding.of(pair) if padding else None, unit)
                tasks[pair.key] = Task(
                    pair.tensors, Bounds(0.0, 0.0, pair.policy.equal_nan), makers
                )
        outcomes = scan(list(tasks.values()), workers)
        self._errors: dict[str, RowErrors | Fault] = {
            key: outcome if isinstance(outcome, Fault) else _figures(outcome, tokens)
            for key, outcome in zip(tasks, outcomes, strict=True)
        }
        self._asked: dict[str, RowErrors | None] = {}

    def errors_of(self, key: str) -> RowErrors | None:
        errors = self._errors.get(key)
        if isinstance(errors, Fault):
            raise TensorDiffError(f"--baseline: {errors.cause}")
        self._asked[key] = errors if errors and errors.worst < math.inf else None
        return self._asked[key]

    def notices(self) -> Iterator[Notice]:
        """About the keys that were asked for. Raises if it had none of them."""
        lacking = [key for key, errors in self._asked.items() if errors is None]
        if lacking and len(lacking) == len(self._asked):
            raise TensorDiffError("--baseline has none of the tensors that differ")
        if lacking:
            yield Notice(
                Code.NOTE,
                f"the baseline lacks these keys, so they got the usual limits: {some(lacking)}",
            )

"""--baseline: the row errors of a run that is known to be good."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial

from tensordiff._base.errors import TensorDiffError
from tensordiff._base.phrases import some
from tensordiff._kernel.tally import Bounds
from tensordiff._model.dump import Fault
from tensordiff._model.pair import Pair
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._scan.jobs import Workers
from tensordiff._scan.rows import Rows
from tensordiff._scan.scan import scan
from tensordiff._scan.task import Task
from tensordiff._tensor.dtypes import Array

from .padding import row_mask
from .rows import RowErrors, have_rows, row_errors
from .tokens import Tokens

_ROUGH = 0.25  # median row error; 2.5 times that is nearly an unrelated tensor


def _figures(rows: Rows, tokens: Tokens) -> RowErrors:
    return row_errors(rows.table(), tokens)._replace(by_token=None, by_position=None)


class Baseline:
    def __init__(
        self, pairs: Sequence[Pair], mask: Array | None, tokens: Tokens, workers: Workers
    ) -> None:
        """`pairs` are those of the reference and the good run. They are read at once."""
        tasks = {}
        for pair in pairs:
            if pair.tensors and have_rows(*pair.tensors) and not pair.has_own_tolerance:
                shape = pair.tensors[0].shape
                rows = partial(Rows, shape, row_mask(mask, pair.key, shape))
                tasks[pair.key] = Task(
                    pair.tensors, Bounds(0.0, 0.0, pair.policy.equal_nan), (rows,)
                )
        outcomes = scan(list(tasks.values()), workers)
        self._errors: dict[str, RowErrors | Fault] = {
            key: outcome if isinstance(outcome, Fault) else _figures(outcome.needed(Rows), tokens)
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
                Code.NOTE, f"judged without the baseline, which lacks them: {some(lacking)}"
            )
        if rough := [
            key for key, errors in self._asked.items() if errors and errors.median > _ROUGH
        ]:
            yield Notice(
                Code.NOTE, f"the baseline is over 25% off, so little can fail: {some(rough)}"
            )

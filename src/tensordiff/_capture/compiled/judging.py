"""Compiled code against the same code run eagerly, in a finer arithmetic and in its own."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from tensordiff._capture.whole.arithmetic import finer_than, for_the_true_values
from tensordiff._capture.whole.contest import recorded_references
from tensordiff._capture.whole.cotangents import Cotangents
from tensordiff._capture.whole.elements import Elements, with_elements_judged
from tensordiff._capture.whole.judge import judge
from tensordiff._capture.whole.runs import Run, record_run
from tensordiff._commands.compare import Examination

from .regions import eagerly


@contextmanager
def _eagerly_in(dtype: torch.dtype) -> Iterator[None]:
    with eagerly(), for_the_true_values(dtype):
        yield


@dataclass(frozen=True)
class Judging:
    """How a whole model is judged, and so each of its graphs too."""

    dtype: torch.dtype
    keywords: Mapping[str, Any]
    elements: Elements | None

    @contextmanager
    def against_eager(
        self, run: Run, cotangents: Cotangents | None
    ) -> Iterator[Callable[[Run], Examination]]:
        """Runs it eagerly. The function that it gives makes another run, and judges that."""
        wide, numbers = finer_than(self.dtype), itertools.count()
        finer = replace(run, casts=(*run.casts, wide), arithmetic=partial(_eagerly_in, wide))
        alike = replace(run, arithmetic=eagerly)
        records = [partial(record_run, each, cotangents=cotangents) for each in (finer, alike)]
        with recorded_references(*records) as references:

            def judged(other: Run) -> Examination:
                runs = references._replace(suspect=references.suspect / str(next(numbers)))
                record_run(other, runs.suspect, cotangents)
                found = judge(runs, self.keywords)
                return with_elements_judged(found, runs, self.elements) if self.elements else found

            yield judged

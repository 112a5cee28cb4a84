"""The first value of a run that holds NaN or infinity, and the module that made it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from tensordiff._base.records import NamedTuple
from tensordiff._conventions.tokens import ANY_MASK
from tensordiff._model.calls import Call
from tensordiff._tensor.tensor import Tensor, value_chunks

from .callers import Callers


class Counted(NamedTuple):
    """A value of a run, with its numbers of NaN and of infinities."""

    key: str
    call: Call | None
    tensor: Tensor
    nan: int
    inf: int


class Ruin:
    """Reads the values in the order in which they were made."""

    def __init__(self, values: Sequence[Counted]) -> None:
        self._values = values
        self._takers: dict[Tensor, list[Counted]] = {}  # equal values are one tensor
        self._with_nan_out: set[str] = set()
        for value in values:
            call = value.call
            if call and not call.is_gradient and (value.nan or value.inf):
                if call.role == "input":
                    self._takers.setdefault(value.tensor, []).append(value)
                else:
                    self._with_nan_out.add(call.name)

    def is_ruined(self, value: Counted) -> bool:
        """Minus infinity is also how a mask is written, and that is no overflow."""
        if value.nan or not value.inf:
            return bool(value.nan)
        if value.call and value.call.is_gradient:
            return True
        has_plus, has_others = _what_else_it_holds(value.tensor)
        if has_plus:
            return True
        takers = self._takers.get(value.tensor, [])
        is_named_so = any(ANY_MASK.search(each.key) for each in (value, *takers))
        # As a softmax takes masked scores.
        is_absorbed = any(t.call and t.call.name not in self._with_nan_out for t in takers)
        return has_others and not (is_named_so or is_absorbed)

    def first(self) -> int | None:
        return next((at for at, value in enumerate(self._values) if self.is_ruined(value)), None)

    def maker(self, at: int, callers: Callers) -> str | None:
        """The module whose own code made the value. None if the model was given it."""
        value, call = self._values[at], self._values[at].call
        if call is None:
            return None
        if not call.is_gradient or call.role == "parameter":
            return callers.maker(call)
        # A gradient comes from the backward pass of the innermost module that took the value in.
        same = itertools.takewhile(lambda each: each.tensor is value.tensor, self._values[at:])
        takers = [each.call.name for each in same if each.call and each.call.role == "input"]
        return takers[-1] if takers else callers.of(call.name)


def _what_else_it_holds(tensor: Tensor) -> tuple[bool, bool]:
    """Whether it has an infinity other than the negative one, and a finite value other than 0."""
    has_plus = has_others = False
    for part in value_chunks(tensor):
        has_plus |= bool((np.isinf(part) & (part != -np.inf)).any())
        has_others |= bool((np.isfinite(part) & (part != 0)).any())
    return has_plus, has_others

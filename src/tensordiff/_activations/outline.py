"""What the keys and shapes of two runs tell, before any value is read."""

from __future__ import annotations

from collections.abc import Sequence

from tensordiff._conventions.tokens import CACHE, LOGITS_ENDINGS
from tensordiff._model.calls import split_key
from tensordiff._model.pair import Pair
from tensordiff._tensor.dtypes import Array

from .callers import Callers
from .tokens import Tokens


def says_what_is_returned(pairs: Sequence[Pair]) -> bool:
    """Whether the reference tells its results from the values on the way, as a recording does."""
    calls = (pair.call for pair in pairs if pair.expected)
    return any(call and call.is_result for call in calls)


def callers_in(pairs: Sequence[Pair]) -> Callers:
    return Callers(pair.call for pair in pairs if pair.expected)


def _has_other_rows(pair: Pair) -> bool:
    """As an expert has, to which the two runs sent other numbers of tokens."""
    if not pair.tensors:
        return False
    expected, actual = (tensor.shape for tensor in pair.tensors)
    return expected[1:] == actual[1:] and expected[:1] != actual[:1]


class Outline:
    def __init__(self, pairs: Sequence[Pair], ordered: bool, positions: Array | None) -> None:
        self.ordered, self.tokens = ordered, Tokens.of(pairs, positions)
        self.callers = callers_in(pairs)
        self._is_plain = not says_what_is_returned(pairs)
        calls = (pair.call for pair in pairs if _has_other_rows(pair))
        self.uneven = {name for call in calls if call for name in call.enclosing[:3]}
        floats = (p for p in pairs if p.tensors and p.tensors[0].element_type.inexact)
        self._last_floats = set({split_key(pair.key)[:2]: pair.key for pair in floats}.values())

    def may_be_a_result(self, pair: Pair) -> bool:
        call = pair.call
        return self._is_plain or (call is not None and (call.is_result or call.role == "parameter"))

    def is_a_result(self, pair: Pair) -> bool:
        """A cache holds values on the way. A plain dump's are its logits and each last float."""
        if self._is_plain:
            return pair.key in self._last_floats or pair.key.endswith(LOGITS_ENDINGS)
        return pair.call is not None and pair.call.is_result and not CACHE.search(pair.key)

"""What the keys and shapes of two runs tell, before any value is read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensordiff._conventions.tokens import CACHE, LOGITS_ENDINGS
from tensordiff._model.calls import split_key
from tensordiff._model.pair import Pair
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import Tensor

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


def _taken_by_layers(pairs: Sequence[Pair]) -> Iterator[Tensor]:
    """The values that go into a layer with weights, as into the second half of an adapter."""
    calls = (pair.call for pair in pairs)
    layers = {call.name for call in calls if call and call.is_operation and not call.is_native}
    for pair in pairs:
        if pair.tensors and (call := pair.call) and call.role == "input" and call.name in layers:
            if "softmax" not in call.own_name.lower():
                yield pair.tensors[0]


class Outline:
    def __init__(self, pairs: Sequence[Pair], ordered: bool, positions: Array | None) -> None:
        self.ordered, self.tokens = ordered, Tokens.of(pairs, positions)
        self.callers = callers_in(pairs)
        self._is_plain = not says_what_is_returned(pairs)
        # The modules within which the two runs gave some child other numbers of rows.
        calls = (pair.call for pair in pairs if _has_other_rows(pair))
        self.uneven: set[str | None] = {
            name for call in calls if call for name in call.enclosing[:3]
        }
        self.taken_by_layers = set(_taken_by_layers(pairs))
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

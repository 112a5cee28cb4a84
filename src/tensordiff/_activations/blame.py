"""The module that a failing value of a run points to."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from tensordiff._model.calls import Call, without_step_and_repeat
from tensordiff._model.pair import Pair
from tensordiff._model.results import Divergence
from tensordiff._tensor.tensor import Tensor

from .callers import Callers


class JudgedValue(NamedTuple):
    """A pair, and how it came out. `unpaired` is a value that only expected has."""

    pair: Pair
    result: Literal["good", "bad", "unpaired"]
    is_ruined: bool = False  # both runs have NaN or an overflow in it


class Blame:
    """Reads the reference's whole order, whether or not the other side has each key."""

    def __init__(
        self, values: Sequence[JudgedValue], callers: Callers, errors_travel: bool
    ) -> None:
        """In a replay no error travels, since each wrong value is fed to both sides."""
        self._values, self._errors_travel = values, errors_travel
        self._calls = [value.pair.call if value.pair.expected else None for value in values]
        self._callers = callers
        self._with_good_input = {
            call.name
            for value, call in zip(values, self._calls, strict=True)
            if call and call.role == "input" and not call.is_gradient and value.result == "good"
        }

    def of(self, at: int, downstream: int = 0) -> Divergence:
        pair, call = self._values[at].pair, self._calls[at]
        last_good = next((i for i in reversed(range(at)) if self._is_a_common_start(i)), -1)
        unexposed = [i for i in range(last_good + 1, at) if self._is_unexposed(i)]
        # The fault may lie in any value that actual does not show.
        module = _innermost_around(map(self._maker, (*unexposed, at)))
        if module is not None and not self._errors_travel:
            module = (
                without_step_and_repeat(module) if call and call.step else module.partition("#")[0]
            )
        actual_call = pair.actual and pair.actual.call
        ruined_input = self._ruined_input(at)
        return Divergence(
            key=pair.key,
            module=module,
            input_ok=None if unexposed else self._had_good_input(call, ruined_input),
            last_good=self._values[last_good].pair.key if last_good >= 0 else None,
            downstream=downstream,
            actual_key=pair.actual and pair.actual.key,
            actual_module=actual_call.name if actual_call else None,
            unexposed=tuple(self._values[i].pair.key for i in unexposed),
            _is_compiled=any(item.call and item.call.is_compiled for item in pair.items),
            _ruined_input=ruined_input,
        )

    def _ruined_input(self, at: int) -> str | None:
        """The value itself if it is an input, or else one that its module was given."""
        own = self._calls[at]
        if own is None or own.is_gradient:
            return None
        for place in [at] if own.role == "input" else range(at):
            call, value = self._calls[place], self._values[place]
            if value.is_ruined and call and call.role == "input" and call.name == own.name:
                return value.pair.key
        return None

    def _had_good_input(self, call: Call | None, ruined_input: str | None) -> bool | None:
        """None where the recording does not tell, or the input agrees and is not finite."""
        if call is None or call.is_gradient or call.role == "inner":
            return None
        if call.role == "input":
            return False
        return True if call.name in self._with_good_input and not ruined_input else None

    def _is_a_common_start(self, at: int) -> bool:
        """Whether what follows it starts from the same value on both sides."""
        result = self._values[at].result
        return result == "good" or (result == "bad" and not self._errors_travel)

    def _is_unexposed(self, at: int) -> bool:
        pair, result, _ = self._values[at]
        leaf, call = pair.expected and pair.expected.leaf, self._calls[at]
        if result != "unpaired" or not isinstance(leaf, Tensor) or not leaf.element_type.inexact:
            return False
        # A further argument, such as a mask, was made long before.
        return not (call and call.is_further_argument(pair.key))

    def _maker(self, at: int) -> str | None:
        """The module whose own code computed the value."""
        call = self._calls[at]
        if call is None:
            return None
        if call.is_gradient and call.role != "parameter":
            return self._maker_of_gradient(at, call)
        return self._callers.maker(call)

    def _maker_of_gradient(self, at: int, call: Call) -> str | None:
        """The backward pass of the module that took the value in."""
        gradient = self._values[at].pair.items[0].leaf
        of_inputs = [
            (value, each.name)
            for value, each in zip(self._values, self._calls, strict=True)
            if each and each.is_gradient and each.role == "input"
        ]
        takers = {
            name
            for value, name in of_inputs
            if value.result == "bad" and value.pair.items[0].leaf is gradient
        }
        if innermost := takers - {self._callers.of(name) for name in takers}:
            return _innermost_around(innermost)
        return self._callers.of(call.name) if of_inputs else None


def _innermost_around(modules: Iterable[str | None]) -> str | None:
    paths = [module.split(".") for module in modules if module is not None]
    shared = itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
    return ".".join(parts[0] for parts in shared) if paths else None

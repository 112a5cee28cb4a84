"""The module that a failing entry of a trace points to."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from tensordiff._model.calls import Call
from tensordiff._model.pair import Pair
from tensordiff._model.results import Divergence
from tensordiff._tensor.tensor import Tensor


class Step(NamedTuple):
    pair: Pair
    outcome: Literal["good", "bad", "unpaired", "other"]


class Blame:
    """Reads the reference's whole order, whether or not the other side has each key."""

    def __init__(self, steps: Sequence[Step], is_replay: bool = False) -> None:
        self._steps, self._is_replay = steps, is_replay
        self._calls = [step.pair.call if step.pair.expected else None for step in steps]
        self._callers: dict[str, str | None] = {}
        self._good_inputs: set[str] = set()
        running: dict[str, dict[str, None]] = {}  # for each rank, the calls begun and not ended
        for step, call in zip(steps, self._calls, strict=True):
            if call and not call.is_gradient and call.role in ("input", "output"):
                stack = running.setdefault(call.scope, {})
                if call.role == "output":
                    stack.pop(call.name, None)
                elif call.name not in stack:
                    self._callers[call.name] = next(reversed(stack), None)
                    stack[call.name] = None
                if call.role == "input" and step.outcome == "good":
                    self._good_inputs.add(call.name)

    def of(self, at: int, downstream: int = 0) -> Divergence:
        pair, call = self._steps[at].pair, self._calls[at]
        good = next((i for i in reversed(range(at)) if self._is_sound(i)), -1)
        hidden = [i for i in range(good + 1, at) if self._is_unexposed(i)]
        module, input_ok = self._maker(at), None
        if hidden:
            module = _innermost_around(map(self._maker, (*hidden, at)))
        elif call and not call.is_gradient and call.role != "inner":
            input_ok = False if call.role == "input" else call.name in self._good_inputs or None
        if self._is_replay and module is not None:  # one fault, however often the module is called
            module = re.sub(
                r"(^|(?<=/))\d+(/|$)" if call and call.step else "^$", "", module, count=1
            ).partition("#")[0]
        theirs = pair.actual and pair.actual.call
        return Divergence(
            key=pair.key,
            module=module,
            input_ok=input_ok,
            last_good=self._steps[good].pair.key if good >= 0 else None,
            downstream=downstream,
            actual_key=pair.actual and pair.actual.key,
            actual_module=theirs.name if theirs else None,
            unexposed=tuple(self._steps[i].pair.key for i in hidden),
        )

    def _is_sound(self, at: int) -> bool:
        """Whether what follows it starts from the same value on both sides."""
        outcome = self._steps[at].outcome
        return outcome == "good" or (self._is_replay and outcome == "bad")

    def _is_unexposed(self, at: int) -> bool:
        pair, outcome = self._steps[at]
        leaf = pair.expected and pair.expected.leaf
        if outcome != "unpaired" or not isinstance(leaf, Tensor) or not leaf.element_type.inexact:
            return False
        # A further argument, such as a mask, was made long before.
        call = self._calls[at]
        return not (call and call.role == "input" and not pair.key.endswith("input"))

    def _maker(self, at: int) -> str | None:
        call = self._calls[at]
        if call is None:
            return None
        if call.is_gradient and call.role != "parameter":
            return self._maker_of_gradient(at, call)
        # No module has returned an input, so the caller's own code made it.
        return self._callers.get(call.name) if call.role == "input" else call.name

    def _maker_of_gradient(self, at: int, call: Call) -> str | None:
        """The backward pass of the module that took the value in."""
        leaf = self._steps[at].pair.items[0].leaf
        inputs = [
            (step.pair.items[0].leaf if step.outcome == "bad" else None, each.name)
            for step, each in zip(self._steps, self._calls, strict=True)
            if each and each.is_gradient and each.role == "input"
        ]
        takers = {name for its_leaf, name in inputs if its_leaf is leaf}
        if innermost := takers - {self._callers.get(name) for name in takers}:
            return _innermost_around(innermost)
        return self._callers.get(call.name) if inputs else None


def _innermost_around(modules: Iterable[str | None]) -> str | None:
    paths = [module.split(".") for module in modules if module is not None]
    shared = itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
    return ".".join(parts[0] for parts in shared) if paths else None

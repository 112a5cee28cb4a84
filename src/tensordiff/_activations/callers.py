"""Which module called which, and whose own code made each value."""

from __future__ import annotations

from collections.abc import Iterable

from tensordiff._model.calls import Call


class Callers:
    """Read from the order of a recording's calls."""

    def __init__(self, calls: Iterable[Call | None]) -> None:
        self._callers: dict[str, str | None] = {}
        running: dict[str, dict[str, None]] = {}  # for each rank, the calls begun and not ended
        for call in calls:
            if call is None or call.is_gradient:
                continue
            stack = running.setdefault(call.scope, {})
            if call.role == "output" and call.name in stack:
                # A module that returned nothing has ended too.
                while stack.popitem()[0] != call.name:
                    pass
            elif call.role != "inner" and call.name not in self._callers:
                self._callers[call.name] = next(reversed(stack), None)
                if call.role == "input":
                    stack[call.name] = None
        self._with_children = set(self._callers.values())

    def of(self, module: str) -> str | None:
        """The module that was running when this one was called."""
        return self._callers.get(module)

    def maker(self, call: Call) -> str | None:
        """No module has returned a new input, so the caller's own code made it."""
        return self.of(call.name) if call.role == "input" else call.name

    def takes_several_steps(self, call: Call) -> bool:
        """Whether the value's maker is more than one layer, as an attention is."""
        return self.maker(call) in self._with_children

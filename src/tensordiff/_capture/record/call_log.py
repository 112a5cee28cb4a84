"""Names and writes the calls of a model's modules, whatever the framework."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from tensordiff._base import keys
from tensordiff._base.errors import TensorDiffError
from tensordiff._model.calls import Call
from tensordiff._model.dump import Symbol

from .leaves import as_written, is_array, is_cache, is_dtype_or_device, is_plain
from .writer import Writer


class Choice(NamedTuple):
    """Globs over the names of modules."""

    include: Sequence[str] = ()
    exclude: Sequence[str] = ()

    def takes(self, name: str) -> bool:
        included = not self.include or any(keys.matches(glob, name) for glob in self.include)
        return included and not any(keys.matches(glob, name) for glob in self.exclude)

    def check(self, names: Collection[str]) -> None:
        for glob in self.include:
            if not any(keys.matches(glob, name) for name in names):
                raise TensorDiffError(f"include={glob!r} matches no module")


class CallLog:
    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        self._steps = self._depth = 0
        self._running: dict[str, list[Call]] = {}
        self._counts: Counter[tuple[int, str]] = Counter()
        self._stack: list[Call] = []  # the calls that have begun and not ended, the innermost last
        self._with_compiled_code: set[tuple[str, int | None]] = set()
        self.calls_begun = 0

    @property
    def step(self) -> int | None:
        return self._steps - 1 if self._steps > 1 else None

    @property
    def has_run(self) -> bool:
        return bool(self._running)

    @property
    def is_within_a_recorded_call(self) -> bool:
        return bool(self._stack)

    @property
    def is_within_a_call(self) -> bool:
        return bool(self._depth or self._stack)

    def mark_compiled(self) -> None:
        """Compiled code has had a part in all that the innermost call makes from here on."""
        self._with_compiled_code.update((call.module, call.step) for call in self._stack[-1:])

    @property
    def _is_after_compiled_code(self) -> bool:
        return any((c.module, c.step) in self._with_compiled_code for c in self._stack[-1:])

    @contextmanager
    def unwinding(self) -> Iterator[None]:
        """Calls that an error cuts short in the block are forgotten."""
        depth = len(self._stack)
        try:
            yield
        finally:
            del self._stack[depth:]

    def enter_model(self) -> None:
        self._steps += not self._depth
        self._depth += 1

    def leave_model(self) -> None:
        self._depth -= 1

    def begin(self, name: str) -> Call:
        self._counts[self._steps or 1, name] += 1
        count = self._counts[self._steps or 1, name]
        call = Call(name if count == 1 else f"{name}#{count}", "input", self.step)
        call = call._replace(is_compiled=self._is_after_compiled_code)
        self._running.setdefault(name, []).append(call)
        self._stack.append(call)
        self.calls_begun += 1
        return call

    def end(self, name: str) -> Call:
        call = self._running[name].pop()
        while self._stack and self._stack.pop() is not call:
            pass  # that call raised an error, which this one caught
        is_compiled = (call.module, call.step) in self._with_compiled_code
        return call._replace(role="output", is_compiled=is_compiled)

    def write(self, call: Call, key: str, value: Any) -> Any:
        """Returns the value, so that it can visit a nest."""
        if is_array(value) or is_plain(value):
            self.writer.write(key, as_written(value), call=call)
        elif not (value is None or is_cache(value) or is_dtype_or_device(value)):
            self.leave_out(call, key, type(value).__name__)
        return value

    def leave_out(self, call: Call, key: str, kind: str) -> None:
        """A result keeps its key, so that it can be excluded."""
        if call.is_result or call.role == "parameter":
            with self.writer.noting({"unrecorded": kind}):
                self.writer.write(key, Symbol(f"<{kind}>"), call=call)
        else:
            self.writer.note(f"not recorded: arguments and inner values of type {kind}")

    def warn_if_unseen(self, names: Collection[str] | None, why: str) -> None:
        """Of the modules that should have run; None if they are not known."""
        seen = self._running.keys()
        if not (seen if names is None else (set(names) - {""} or set(names)) & seen):
            text = f"no module was seen to run: {why}"
            self.writer.note(text)
            warnings.warn(f"tensordiff.record: {text}", stacklevel=4)

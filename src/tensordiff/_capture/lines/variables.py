"""Follows Python's variables, since a line can be wrong and do no operation: `residual = x`."""

from __future__ import annotations

import dis
import inspect
import itertools
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from types import CodeType, FrameType
from typing import Any

import torch

from tensordiff._capture.record.nests import visited

from .frames import Assignment, Frame, is_the_user_s
from .log import ARGUMENT, ASSIGNMENT, RETURN, OperationLog, Value

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@dataclass
class _Running:
    """One call of a function."""

    first_step: int
    callers: tuple[Frame, ...]
    line: Frame | None = None  # the one that is running, from its first instruction
    held: set[Value] = field(default_factory=set)  # by any of its variables, so far


class Variables:
    """A variable that is set to an existing tensor gets an alias, made by a step of its own."""

    def __init__(self, log: OperationLog) -> None:
        self._log = log
        self._counts = Counter[tuple[str, str]]()
        self.assignments: dict[tuple[str, str, int], Assignment] = {}

    @contextmanager
    def followed(self) -> Iterator[None]:
        earlier = sys.gettrace()
        sys.settrace(self._enter)
        try:
            yield
        finally:
            sys.settrace(earlier)

    def _enter(self, frame: FrameType, *_: Any) -> Any:
        code = frame.f_code
        is_a_function = not (code.co_flags & _RESUMABLE or code.co_name.startswith("<"))
        if self._log.pauses or not (is_a_function and is_the_user_s(frame)):
            return None
        running = _Running(len(self._log.steps), self._log.stack()[1:])
        self._log.variables[frame] = {}
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        self._assign(frame, running, parameters, running.callers, ARGUMENT)
        return partial(self._follow, running)

    def _follow(self, running: _Running, frame: FrameType, event: str, result: Any) -> Any:
        if self._log.pauses or event not in ("line", "return"):
            return frame.f_trace
        if running.line and (names := _stored(frame.f_code, running.line.instruction)):
            self._assign(frame, running, names, (running.line, *running.callers), ASSIGNMENT)
        running.line = Frame.of(frame, self._log.variables[frame])
        if event == "return":
            visited("", result, partial(self._returned, running, (running.line, *running.callers)))
            del self._log.variables[frame]
        return frame.f_trace

    def _assign(
        self,
        frame: FrameType,
        running: _Running,
        names: Sequence[str],
        stack: tuple[Frame, ...],
        kind: str,
    ) -> None:
        local_variables = frame.f_locals  # to read it again would undo what was written to it
        for name in names:
            held, variable = local_variables.get(name), (frame.f_code.co_name, name)
            self._counts[variable] += 1
            key = (*variable, self._counts[variable])
            self.assignments[key] = Assignment(key, held if _is_plain(held) else None, stack)
            self._log.variables[frame][name] = self.assignments[key]
            if not isinstance(held, torch.Tensor):
                continue
            with self._log.paused(), torch._C.DisableTorchFunction():
                value = self._log.computed(held)
                if value and _is_older(value, running):
                    local_variables[name] = alias = held.detach()
                    value = self._log.alias(kind, value, alias, stack, variable)
            running.held.update([value] if value else [])

    def _returned(self, running: _Running, stack: tuple[Frame, ...], _: str, leaf: Any) -> Any:
        with self._log.paused(), torch._C.DisableTorchFunction():
            if (value := self._log.computed(leaf)) and _is_older(value, running):
                self._log.alias(RETURN, value, leaf, stack)
        return leaf


def _is_older(value: Value, running: _Running) -> bool:
    """Than the statement that has just run."""
    return value in running.held or bool(value.step and value.step.index < running.first_step)


def _is_plain(held: Any) -> bool:
    """A number, or a shape."""
    parts = held if isinstance(held, tuple) else (held,)
    return all(type(part) in (bool, int, float) for part in parts)


@cache
def _stored(code: CodeType, start: int) -> list[str]:
    """The variables that are set from that instruction to the end of its line."""
    rest = [each for each in dis.get_instructions(code) if each.offset >= start]
    lines = itertools.groupby(rest, lambda each: each.positions and each.positions.lineno)
    names: list[str] = []
    for each in next(lines)[1]:
        if each.opname in ("STORE_FAST", "STORE_DEREF"):
            names.append(each.argval)
        elif each.opname.startswith("STORE_FAST_"):  # Python 3.13 joins two instructions
            names += each.argval[: each.opname.count("STORE")]
    return names

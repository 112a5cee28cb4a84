"""The lines of the user's code that were running when torch did an operation."""

from __future__ import annotations

import inspect
import itertools
import linecache
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

from tensordiff._model.results import Source

_NOT_THE_USER_S = {"torch", "tensordiff", "contextlib", "functools"}


class Line(NamedTuple):
    file: str
    number: int


class Frame(NamedTuple):
    code: CodeType
    line: Line
    instruction: int  # its offset in the bytecode
    variables: Mapping[str, Assignment]  # the latest of each

    @classmethod
    def of(cls, frame: FrameType, variables: Mapping[str, Assignment]) -> Frame:
        line = Line(frame.f_code.co_filename, frame.f_lineno)
        return cls(frame.f_code, line, frame.f_lasti, dict(variables))

    @property
    def text(self) -> str:
        """The line, with those over which its expression goes on. Empty if the file is gone."""
        positions = itertools.islice(self.code.co_positions(), self.instruction // 2, None)
        last = max(next(positions)[1] or 0, self.line.number)
        lines = (linecache.getline(self.line.file, n) for n in range(self.line.number, last + 1))
        return " ".join(line.strip() for line in lines).strip()

    @property
    def reads(self) -> Sequence[Assignment]:
        """Those of the variables that the line mentions."""
        names = re.findall(r"(?<![.\w])\w+", self.text)
        return [self.variables[name] for name in names if name in self.variables]

    def source(self, operation: str) -> Source:
        path, here = Path(self.line.file), Path.cwd()
        file = str(path.relative_to(here)) if path.is_relative_to(here) else self.line.file
        return Source(file, self.line.number, self.text, operation)


class Assignment(NamedTuple):
    key: tuple[str, str, int]  # the function, the variable, and how many times it has been set
    number: Any  # the number or shape that it was set to, or None for anything else
    stack: tuple[Frame, ...]  # for an argument, the caller's


def is_the_user_s(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package not in _NOT_THE_USER_S


def stack_below(
    top: FrameType, variables: Mapping[FrameType, Mapping[str, Assignment]]
) -> tuple[Frame, ...]:
    """What `top` has called, from the innermost frame outwards."""
    found = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not top:
        if is_the_user_s(frame):
            found.append(Frame.of(frame, variables.get(frame, {})))
        frame = frame.f_back
    return tuple(found)


class SharedCode:
    """The code that the reference ran. Where the suspect has the same, that is not its fault."""

    def __init__(self, frames: Iterable[Frame]) -> None:
        distinct = {(id(frame.code), frame.instruction): frame for frame in frames}.values()
        self._functions = {_body(frame.code) for frame in distinct}
        self._texts = {frame.text for frame in distinct} - {""}

    def has(self, frame: Frame) -> bool:
        return _body(frame.code) in self._functions or frame.text in self._texts


def _body(code: CodeType) -> Any:
    """Equal for two functions that differ only in their place and the names of their variables."""
    constants = tuple(_body(x) if inspect.iscode(x) else repr(x) for x in code.co_consts)
    return code.co_code, code.co_names, constants

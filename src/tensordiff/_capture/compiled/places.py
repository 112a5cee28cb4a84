"""The module and the line of the user's code behind an operation of a captured graph."""

from __future__ import annotations

import linecache
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from types import FrameType

import torch
from torch.fx import Node

from tensordiff._model.results import Source

_FRAME = re.compile(r'^\s*File "(.*)", line (\d+), in ', re.MULTILINE)
_TORCH = Path(torch.__file__).parent


def operation_of(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def source_of(node: Node) -> Source | None:
    """The innermost line outside torch. There is none within torch's own containers."""
    for file, number in reversed(_FRAME.findall(node.meta.get("stack_trace") or "")):
        path, here = Path(file), Path.cwd()
        if not path.is_relative_to(_TORCH):
            shown = str(path.relative_to(here)) if path.is_relative_to(here) else file
            code = linecache.getline(file, int(number)).strip()
            return Source(shown, int(number), code, operation_of(node))
    return None


def module_of(node: Node, names: Mapping[int, str]) -> str:
    """`names` are by each module's id. It must be called while the graph is being compiled."""
    for key in reversed(node.meta.get("nn_module_stack") or {}):
        number = key.partition("@")[0]  # what follows counts the module's calls
        if number.isdigit() and int(number) in names:
            return names[int(number)]
    # The graph knows only the calls that it holds. Those around it are on Python's stack.
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "_call_impl" and id(frame.f_locals.get("self")) in names:
            return names[id(frame.f_locals["self"])]
        frame = frame.f_back
    return ""

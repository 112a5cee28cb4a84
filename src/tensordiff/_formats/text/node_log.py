"""The log of llama.cpp's llama-eval-callback: the corners and the sum of each node, in order."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from typing import Any

import numpy as np

from tensordiff._base import limits
from tensordiff._base.errors import FormatError, LimitError
from tensordiff._conventions.llama_cpp import LOGGED_IDS, RESULT_PREFIX
from tensordiff._formats.interface import Contents
from tensordiff._model.dump import Holds
from tensordiff._tensor.logged import LoggedNode, Operation
from tensordiff._tensor.printed import Gap

from .parsed import Log, Parsed

_EDGE = 3  # entries that are printed at each end of an axis; the outermost axis is printed whole
# In earlier releases, the function that prints it was called ggml_debug.
_HEADER = re.compile(
    r"(?:ggml_debug|common_debug_cb_eval): +(?P<name>[^=\n]{0,200}) = \(\w+\) +(?P<operator>\w+)"
    r"\((?P<sources>[^\n]{0,400})\) = \{(?P<extents>\d{1,12}(?:, \d{1,12}){3})\}"
)
_SOURCE = re.compile(r"(?:^|, )([^{}]+?)\{[\d, ]+\}")
_ROW = re.compile(r"^ *\[([^\[\]\n]+)\],? *$", re.MULTILINE)
_SUM = re.compile(r"^ *sum = (\S+)", re.MULTILINE)
_TOKEN_COUNT = re.compile(r"number of input tokens = (\d{1,9})\n")
_TOKEN = re.compile(r"(?:[\d.]+ I)? +(\d{1,9})\n")


def read(parsed: Parsed) -> Contents | None:
    if not isinstance(parsed, Log):
        return None
    text = parsed.text
    headers = list(itertools.islice(_HEADER.finditer(text), limits.LOGGED_NODES + 1))
    if not headers:
        return None
    if len(headers) > limits.LOGGED_NODES:
        raise LimitError(f"it logs over {limits.LOGGED_NODES:,} nodes, past the limit")
    root: dict[str, Any] = {LOGGED_IDS: np.array([ids])} if (ids := _token_ids(text)) else {}
    seen, unread = Counter[str](), []
    ends = [*(header.start() for header in headers[1:]), len(text)]
    for header, end in zip(headers, ends, strict=True):
        # A name is given again to what is made of its node, so the operator is part of the key.
        key = f"{header['name'].strip()}/{header['operator']}"
        seen[key] += 1
        key += f"#{seen[key]}" if seen[key] > 1 else ""
        if node := _node(header, text[header.end() : end]):
            root[key] = node
        else:
            unread.append(key)
    nodes = [node for node in root.values() if isinstance(node, LoggedNode)]
    if not nodes:
        raise FormatError("it names llama.cpp's nodes, and holds the values of none")
    _drop_sums_of_corners(nodes)
    warnings = [f"it lacks some values of {each}" for each in unread[:1]]
    if not (last := nodes[-1].operation.name).startswith(RESULT_PREFIX):
        warnings = [
            f"it ends at {last}, before the result; llama-eval-callback can exit before all of its"
            " log is written, so run it again"
        ]
    return Contents(root, ordered=True, warnings=warnings, _holds=Holds.NODES)


def _token_ids(text: str) -> list[int]:
    """They go to standard error, so a log has them only if that was saved too."""
    if not (count := _TOKEN_COUNT.search(text)):
        return []
    ids, at = list[int](), count.end()
    while len(ids) < int(count[1]) and (found := _TOKEN.match(text, at)):
        ids.append(int(found[1]))
        at = found.end()
    return ids if len(ids) == int(count[1]) else []


def _node(header: re.Match[str], body: str) -> LoggedNode | None:
    shape = [int(extent) for extent in reversed(header["extents"].split(", "))]
    shown = [shape[0], *(min(extent, 2 * _EDGE) for extent in shape[1:])]
    total = _SUM.search(body)
    cells = (cell for row in _ROW.findall(body) for cell in row.split(",") if "..." not in cell)
    try:
        corners = np.array([float(cell) for cell in cells]).reshape(shown)
        of_all = float(total[1]) if total else None
    except ValueError:
        return None
    while len(shape) > 1 and shape[0] == 1:
        shape, corners = shape[1:], corners[0]
    gaps = {axis: Gap(_EDGE, n) for axis, n in enumerate(shape) if n > corners.shape[axis]}
    sources = tuple(name.strip() for name in _SOURCE.findall(header["sources"]))
    operation = Operation(header["name"].strip(), header["operator"], sources)
    return LoggedNode(corners, gaps, operation, of_all) if corners.size else None


def _drop_sums_of_corners(nodes: list[LoggedNode]) -> None:
    """Early releases added up only what they printed, which says nothing of the rest."""
    with np.errstate(all="ignore"):
        are_of_corners = [
            math.isclose(node.total, node.printed.sum(), abs_tol=1e-4 * node.printed.size)
            for node in nodes
            if node.gaps and node.total
        ]
    if 2 * sum(are_of_corners) > len(are_of_corners):
        for node in nodes:
            node.total = None

"""From a pickle to the contents of a file."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from tensordiff._base import limits
from tensordiff._base.errors import FormatError
from tensordiff._base.patterns import regex
from tensordiff._formats.interface import Contents
from tensordiff._model.nest import flatten
from tensordiff._tensor.source import Source
from tensordiff._tensor.tensor import HollowTensor, Tensor

from . import machine, numpy_arrays, torch_tensors
from .interpreter import Builder, Interpreter

BUILDERS = numpy_arrays.BUILDERS | torch_tensors.BUILDERS
# Unmistakable, so that even a pickle that is cut short is known.
_USUAL_START = regex(
    rb"\x80[\x04\x05]\x95....\0\0\0\0|\x80[\x02\x03](?:[}\]]q[\0\1]|c[\w.]+\n)", re.DOTALL
)


def read_pickles(source: Source, builders: Mapping[str, Builder] = BUILDERS) -> Contents:
    """One plain pickle, or the list of several that were dumped into one file."""
    objects, offset = list[Any](), 0
    while not (objects and _only_blanks_follow(source, offset)):
        value, offset = machine.load(source, offset, inline=numpy_arrays.take_joblib_array)
        objects.append(value)
    return contents_of(source, objects[0] if len(objects) == 1 else objects, builders=builders)


def _only_blanks_follow(source: Source, offset: int) -> bool:
    return source.size - offset <= 16 and not source.read(offset, source.size - offset).strip()


def looks_like_a_pickle(source: Source, head: bytes) -> bool:
    if _USUAL_START.match(head):
        return True
    if not (re.match(rb"\x80[\x02-\x05]", head) or machine.starts_a_memo(head)):
        return False
    tail = min(source.size, 8)
    return source.read(source.size - tail, tail).rstrip().endswith(b".")


def contents_of(
    source: Source,
    value: Any,
    resolve: Callable[[Any], Any] | None = None,
    builders: Mapping[str, Builder] = BUILDERS,
) -> Contents:
    """What an unpickled value means. `resolve` looks up its persistent ids."""
    interpreter = Interpreter(builders, resolve)
    root = interpreter.simplify(value)
    leaves = (item.leaf for item, _ in flatten(root, "", None, {}))
    tensors = (leaf for leaf in leaves if isinstance(leaf, Tensor))
    elements = sum(tensor.size for tensor in tensors if not isinstance(tensor, HollowTensor))
    stored = source.size + sum(interpreter.other_files.values())
    if elements > limits.REPEATED_ELEMENTS + limits.INFLATION * stored:
        raise FormatError(f"its views repeat its data into {elements:,} elements, past the limit")
    notices = list(dict.fromkeys(interpreter.notices))
    return Contents(root, ordered=True, claims=list(interpreter.other_files), _notices=notices)

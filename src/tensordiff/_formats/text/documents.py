"""JSON as a dump: each rectangular list of numbers becomes a tensor."""

from __future__ import annotations

import itertools
import posixpath
import re
from typing import Any

import numpy as np

from tensordiff._base import limits
from tensordiff._base.errors import LimitError
from tensordiff._conventions import configs
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.printed import EXACT, Digits, ListedTensor

from .digits import digits_of
from .parsed import Document

# A list may be a setting if it is short, as an image's mean is, or has very few digits.
_SHORT, _DIGITS_IF_SHORT = 8, 9
_LONGEST_SETTING, _DIGITS_IF_LONG = 128, 4
_DIGITS_OF_FLOAT64 = 15
_SAMPLE = 64  # numbers; nearly always they show that a list was not rounded
_LARGEST_EXACT = 1 << 53
_RESULT = re.compile(r"(log_?p|logit|embedding|score|output|state|loss|prob)(e?s)?$", re.IGNORECASE)


def with_tensors(document: Document) -> Any:
    """A config stays as it is, since its values must be exact."""
    if is_named_like_a_config(posixpath.basename(document.source.name)):
        return document.value
    return _converted(document.value, None, 0)


def is_named_like_a_config(name: str) -> bool:
    return configs.NAME_OF_SETTINGS.fullmatch(name.lower()) is not None


def _converted(value: Any, name: str | None, depth: int) -> Any:
    """`name` is the nearest key above it."""
    if depth > limits.NESTING:
        raise LimitError(f"it is nested past the limit of {limits.NESTING} levels")
    if isinstance(value, dict):
        if not configs.KEYS_OF_A_CONFIG.isdisjoint(value):
            return value
        return {key: _converted(child, key, depth + 1) for key, child in value.items()}
    if not isinstance(value, list):
        return value
    if (array := _as_array(value)) is not None:
        return _as_tensor(array, value, name)
    if any(isinstance(child, dict) for child in value) or _are_rows_of_numbers(value):
        return [_converted(child, name, depth + 1) for child in value]
    return value


def _are_rows_of_numbers(value: list[Any]) -> bool:
    """Sequences of unlike lengths, each of which is then a tensor."""
    return all(isinstance(row, list) and _first_of(row) in (int, float, dict) for row in value)


def _first_of(value: Any) -> type:
    while isinstance(value, list) and value:
        value = value[0]
    return type(value)


def _as_array(value: list[Any]) -> Array | None:
    shape, level = [len(value)], value
    while (kinds := set(map(type, level))) == {list}:
        lengths = set(map(len, level))
        if len(lengths) > 1 or len(shape) >= limits.DIMENSIONS:
            return None
        shape.append(lengths.pop())
        level = list(itertools.chain.from_iterable(level))
    if kinds == {bool}:
        return np.array(level).reshape(shape)
    if not kinds or not kinds <= {int, float}:
        return None
    if int in kinds:  # an integer must not lose a digit
        largest = max(abs(number) for number in level if type(number) is int)
        if largest >= (_LARGEST_EXACT if float in kinds else 1 << 63):
            return None
    return np.array(level, np.float64 if float in kinds else np.int64).reshape(shape)


def _as_tensor(array: Array, value: list[Any], name: str | None) -> ListedTensor:
    digits = _digits_of(array.reshape(-1)) if array.dtype.kind == "f" else EXACT
    if array.size > _LONGEST_SETTING:
        return ListedTensor(array, digits, None, is_setting=False)
    most = _DIGITS_IF_SHORT if array.size <= _SHORT else _DIGITS_IF_LONG
    is_typed = digits != EXACT and (digits.significant or digits.decimals or 0) <= most
    is_setting = is_typed and name is not None and not _RESULT.search(name)
    return ListedTensor(array, digits, value, is_setting)


def _digits_of(values: Array) -> Digits:
    """JSON's writers print the shortest text that gives a number back, and so does `repr`."""
    if not values.any():
        return EXACT
    for part in (values[:_SAMPLE], values):
        digits = digits_of(" ".join(map(repr, part.tolist())), part, is_shortest=True)
        if (digits.significant or digits.decimals or 0) >= _DIGITS_OF_FLOAT64:
            return EXACT
    return digits

"""One tensor as torch, NumPy and their kin print it: nested brackets, perhaps with `...`."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tensordiff._base import limits
from tensordiff._base.errors import FormatError
from tensordiff._tensor import dtypes
from tensordiff._tensor.dtypes import Array, DType
from tensordiff._tensor.printed import EXACT, Digits, Gap, PrintedTensor

from .digits import digits_of
from .layout import ELLIPSES

_GAP = "..."
_SIZE = r"(?:(?:[0-9]++(?:\.[0-9]*+)?|\.[0-9]++)(?:e[-+]?[0-9]++)?|nan|inf(?:inity)?)"
NUMBER = rf"(?:[-+]?{_SIZE}(?: *+[-+] *+{_SIZE}j|j)?|true|false)"
_ELEMENT = re.compile(rf"(?<![0-9])(\.\.\.|{NUMBER})(?=[\s,\]]|$)", re.IGNORECASE)
_SCALAR_OF_NUMPY = re.compile(r"np\.\w+\(([^()]*)\)")  # as a list of them prints
_SHAPE = re.compile(r"(?:shape|size)=\(([0-9, ]*)\)")
_DTYPE = re.compile(r"dtype=(?:\w+\.)*(\w+)")
_NUMPY_DECIMALS = 8  # it prints fewer only where they give the value in full


def parse_printout(
    body: str, attributes: str = "", shape: Sequence[int] | None = None, is_of_torch: bool = False
) -> PrintedTensor:
    """`body` is the brackets or the one number, and `attributes` what follows, such as `dtype=`."""
    gaps: dict[int, int] = {}
    extents, words = _flattened(_nest_of(body), gaps)
    if stated := _SHAPE.search(attributes):
        shape = [int(extent) for extent in re.findall("[0-9]+", stated[1])]
    values, digits = _numbers(words, is_of_torch)
    if not words and stated and shape and 0 in shape:
        extents = list(shape)
    if shape is not None and not _fits(shape, extents, gaps):
        if stated:
            raise FormatError(f"its elements do not fit its shape {list(shape)}")
        shape = None  # that was the shape of something else
    dtype = _dtype_of(attributes, values)
    by_axis = {axis: Gap(at, shape[axis] if shape else None) for axis, at in gaps.items()}
    return PrintedTensor(values.reshape(extents), digits, dtype, by_axis)


def parse_abridged_rows(lines: Sequence[str]) -> PrintedTensor | None:
    """Rows of numbers with a `...` and no brackets. None if the lines are anything else."""
    rows = [
        _GAP if set(line.split()) <= set(ELLIPSES) else f"[{line}]"
        for line in lines
        if line.strip()
    ]
    with suppress(FormatError):
        return parse_printout(rows[0] if len(rows) == 1 else f"[{' '.join(rows)}]")
    return None


def _nest_of(body: str) -> Any:
    """Nested lists of the elements' texts. With quotes and commas put in, the body is JSON."""
    body = _SCALAR_OF_NUMPY.sub(r"\1", body).replace("\N{HORIZONTAL ELLIPSIS}", _GAP)
    between = _ELEMENT.split(body.replace("\N{MINUS SIGN}", "-"))[::2]
    if stray := re.search(r"[^\s,\[\]][^\s,\]]{0,30}", " ".join(between)):
        raise FormatError(f"it has {stray[0]!r} among its numbers")
    quoted = _ELEMENT.sub(r'"\1",', body.replace("\N{MINUS SIGN}", "-").replace(",", " "))
    with_commas = "".join(quoted.split()).replace("]", "],").replace(",]", "]")
    try:
        return json.loads(with_commas.removesuffix(","))
    except (ValueError, RecursionError):
        raise FormatError("its brackets do not match") from None


def _flattened(nest: Any, gaps: dict[int, int]) -> tuple[list[int], list[str]]:
    """The extents of what was printed, and its elements. It notes where each axis has its gap."""
    extents, level = list[int](), [nest]
    while level and isinstance(level[0], list):
        if len(extents) >= limits.DIMENSIONS or not all(isinstance(row, list) for row in level):
            raise FormatError("its rows are nested to different depths, or too deeply")
        places = {(len(row), row.index(_GAP) if _GAP in row else None) for row in level}
        if len(places) > 1 or any(row.count(_GAP) > 1 for row in level):
            raise FormatError("its rows have different lengths")
        length, at = places.pop()
        if at is not None:
            gaps[len(extents)] = at
        extents.append(length - (at is not None))
        level = [child for row in level for child in row if child != _GAP]
    if any(isinstance(word, list) for word in level):
        raise FormatError("its rows are nested to different depths, or too deeply")
    if _GAP in level or (gaps and not level):
        raise FormatError("none of its values were printed")
    return extents, level


def _numbers(words: list[str], is_of_torch: bool) -> tuple[Array, Digits]:
    text = " ".join(words).lower()
    try:
        if "true" in text or "false" in text:
            return np.array([{"true": True, "false": False}[word] for word in text.split()]), EXACT
        if "j" in text:
            values = np.array(list(map(complex, words)))
            decimals = digits_of(text, values.view(np.float64)).decimals
            return values, Digits(decimals, is_shortest=not is_of_torch)
        if words and not re.search("[.en]", text):
            whole = list(map(int, words))
            return np.array(whole, np.uint64 if max(whole) >> 63 > 0 else np.int64), EXACT
        values = np.array(words, np.float64)
        digits = digits_of(text, values, is_shortest=not is_of_torch)
    except (KeyError, ValueError, OverflowError):
        raise FormatError("its elements are not numbers of one type") from None
    if digits.decimals == 0 and "e" not in text:  # `1.` is how both print a whole number
        return values, EXACT if is_of_torch else Digits(_NUMPY_DECIMALS, is_shortest=True)
    return values, digits


def _fits(shape: Sequence[int], extents: list[int], gaps: dict[int, int]) -> bool:
    return len(shape) == len(extents) and all(
        whole > shown if axis in gaps else whole == shown
        for axis, (whole, shown) in enumerate(zip(shape, extents, strict=True))
    )


def _dtype_of(attributes: str, values: Array) -> DType | None:
    """None if the text names none that we know, or one that cannot hold what is printed."""
    if named := _DTYPE.search(attributes):
        with suppress(FormatError), np.errstate(all="ignore"):
            dtype = dtypes.named(named[1])
            if dtype.inexact:
                return dtype if dtype.kind == "complex" or values.dtype.kind != "c" else None
            if values.dtype.kind != "c" and (values.astype(dtype.storage) == values).all():
                return dtype
    return None

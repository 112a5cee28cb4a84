"""The C kernel's side of a tally: ordinary floats, and what converts to them exactly."""

from __future__ import annotations

import importlib
import math
import os
from typing import Any

import numpy as np

from .._core.dtypes import Array, DType
from .tally import Bounds, Moments, Tally, Witness

_LOOP_NAMES = ("portable", "avx2", "avx512")
_TYPE_CODES = {"bfloat16": 0, "float16": 1, "float32": 2, "float64": 3}


def _load_kernel() -> Any:
    try:
        return importlib.import_module("._kernel", __package__)
    except ImportError:
        return None


_kernel = _load_kernel()
AVAILABLE = ("numpy", *_LOOP_NAMES[: _kernel.USABLE_LOOPS if _kernel else 0])
_wanted = os.environ.get("TENSORDIFF_KERNEL")
IN_USE = _wanted if _wanted in AVAILABLE else AVAILABLE[-1]


def _operand(element: DType, stored: Array) -> tuple[Array, int] | None:
    if element.name in _TYPE_CODES:
        return np.ascontiguousarray(stored), _TYPE_CODES[element.name]
    if element.kind == "complex" or element.bits > 32:
        return None
    wide = "float64" if element.bits > 16 else "float32"
    return element.decode(stored).astype(wide), _TYPE_CODES[wide]


def tally(
    types: tuple[DType, DType], expected: Array, actual: Array, bounds: Bounds, start: int
) -> Tally | None:
    """None when the chunk needs the twin: other types, NaN, infinity or extreme magnitudes."""
    if IN_USE == "numpy":
        return None
    first, second = _operand(types[0], expected), _operand(types[1], actual)
    if first is None or second is None:
        return None
    loop = _LOOP_NAMES.index(IN_USE)
    (
        mismatched, max_abs, min_abs, sum_abs, squares_abs, shift, max_rel, sum_rel, excess,
        sum_e, sum_a, squares_e, squares_a, dot, peak, worst, failing,
    ) = _kernel.sums(*first, *second, bounds.rtol, bounds.atol, loop)  # fmt: skip
    if not squares_e + squares_a + squares_abs < 1e300:
        return None
    may_underflow = types[0].bits == 64 or types[1].bits == 64
    if may_underflow and (min(squares_e, squares_a) < 1e-280 or 0 < max_abs < 1e-140):
        return None
    count = len(expected)
    norm_e, norm_a, root = math.sqrt(squares_e), math.sqrt(squares_a), math.sqrt(count)
    variance = squares_abs / count - (sum_abs / count - shift) ** 2
    moments = Moments(
        count,
        max_abs,
        min_abs,
        sum_abs,
        math.sqrt(variance) if variance > 0 and max_abs > min_abs else 0.0,
        max_rel,
        sum_rel,
        excess,
        sum_e / count,
        sum_a / count,
        norm_e / root,
        norm_a / root,
        dot / norm_e / norm_a if norm_e and norm_a else 0.0,
        _witness(types, start, *worst),
    )
    first_mismatch = _witness(types, start, *failing) if mismatched else None
    return Tally(count, int(mismatched), not max_abs, first_mismatch, moments, peak)


_PYTHON_TYPES = {"float": float, "int": int, "bool": bool}


def _witness(types: tuple[DType, DType], start: int, at: int, e: float, a: float) -> Witness:
    return Witness(start + at, _PYTHON_TYPES[types[0].kind](e), _PYTHON_TYPES[types[1].kind](a))

"""What each code of a type of up to 8 bits stands for. Importing ml_dtypes can take a second."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensordiff._base.patterns import regex

_NAME = regex(r"(u?int|float)(\d)(?:_e(\d)m(\d)(?:b(\d+))?(\w*))?")


@cache
def code_table(name: str) -> NDArray[Any]:
    """A value for each of the 256 bytes, by the type's ml_dtypes name."""
    parts = _NAME.fullmatch(name)
    assert parts
    kind, bits, ending = parts[1], int(parts[2]), parts[6]
    codes, sign = np.arange(256) % (1 << bits), 1 << bits - 1
    if kind != "float":
        return (codes if kind == "uint" else (codes ^ sign) - sign).astype(np.int8)
    if ending == "fnu":  # only an exponent
        return np.where(codes == 255, np.nan, 2.0 ** (codes - 127)).astype(np.float32)
    exponent_bits, steps = int(parts[3]), 1 << int(parts[4])
    bias = int(parts[5] or (1 << exponent_bits - 1) - (ending != "fnuz"))
    exponent, fraction = np.divmod(codes % sign, steps)
    values = ((exponent > 0) + fraction / steps) * 2.0 ** (exponent.clip(1) - bias)
    if not ending:
        is_last = exponent == (1 << exponent_bits) - 1
        values[is_last] = np.where(fraction[is_last], np.nan, np.inf)
    elif bits == 8:  # one NaN: in place of the negative zero, or else of the largest value
        values[codes == sign if ending == "fnuz" else codes % sign == sign - 1] = np.nan
    return np.where(codes >= sign, -values, values).astype(np.float32)

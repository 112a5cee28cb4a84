"""From bytes to text."""

from __future__ import annotations

import codecs
import io

from tensordiff._base import limits
from tensordiff._base.errors import LimitError
from tensordiff._tensor.source import Source

_UTF16 = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def opened(source: Source) -> io.TextIOWrapper:
    """UTF-8, or UTF-16 as PowerShell writes it. Other bytes stay visible as escapes."""
    is_wide = source.read(0, min(source.size, 2)) in _UTF16
    return io.TextIOWrapper(source.open(), "utf-16" if is_wide else "utf-8-sig", "backslashreplace")


def whole_text(source: Source, kind: str) -> str:
    if source.size > limits.TEXT_BYTES:
        raise LimitError(
            f"{kind} of {source.size:,} bytes, past the limit of {limits.TEXT_BYTES:,};"
            " save the tensors with numpy.savez"
        )
    with opened(source) as file:
        return file.read()

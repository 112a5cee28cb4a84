"""`-`, which can be read only once, as a source that can be read any number of times."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import TextIO

from tensordiff._base import limits
from tensordiff._base.errors import FormatError, LimitError
from tensordiff._tensor.source import Source

from .inputs import Inputs
from .spool import STEP, Spool


def standard_input(inputs: Inputs) -> Source:
    if inputs.has_standard_input:
        raise FormatError("standard input can stand for only one input; save the other in a file")
    if sys.stdin is None:
        raise FormatError("standard input is closed")
    inputs.has_standard_input = True
    with suppress(OSError, ValueError):  # after `< file`, no report may replace that file
        inputs.add(os.fstat(sys.stdin.fileno()))
    return _saved(sys.stdin)


@lru_cache(maxsize=1)
def _saved(stream: TextIO) -> Source:
    if stream.isatty():
        end = "Ctrl-Z and Enter" if os.name == "nt" else "Ctrl-D"
        print(f"Paste the numbers, then press {end} on a line of its own.", file=sys.stderr)
    spool = Spool(limits.TABLE_BYTES)
    spool.end_of_parsing()
    source = spool.add(_pieces(stream))
    source.name = "-"
    return source


def _pieces(stream: TextIO) -> Iterator[bytes]:
    size = 0
    while True:
        piece = (
            stream.buffer.read(STEP) if hasattr(stream, "buffer") else stream.read(STEP).encode()
        )
        if (size := size + len(piece)) > limits.TABLE_BYTES:
            raise LimitError(f"it is longer than the limit of {limits.TABLE_BYTES:,} bytes")
        if piece:
            yield piece
        if len(piece) < STEP:  # to read on would make a terminal wait for a second Ctrl-D
            return

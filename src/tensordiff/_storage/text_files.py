"""Small text files that users write by hand."""

from __future__ import annotations

import codecs
import os

from tensordiff._base import limits, urls
from tensordiff._base.errors import TensorDiffError, cause_of

from .inputs import Inputs
from .locate import local_input


def read_text(location: str, inputs: Inputs) -> str:
    """UTF-8, or UTF-16 as PowerShell writes it. A BOM and CRLF change nothing."""
    path, name = local_input(location), urls.redacted(location)
    try:
        with open(path, "rb") as file:
            inputs.add(os.fstat(file.fileno()))
            data = file.read(limits.HEADER_BYTES + 1)
        if len(data) > limits.HEADER_BYTES:
            raise TensorDiffError(f"{name}: larger than the limit of {limits.HEADER_BYTES:,} bytes")
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except OSError as error:
        raise TensorDiffError(f"{name}: {cause_of(error)}") from None
    except UnicodeError:
        raise TensorDiffError(f"{name}: not UTF-8 text") from None
    if "\0" in text:
        raise TensorDiffError(f"{name}: not UTF-8 text")
    return text.replace("\r\n", "\n").replace("\r", "\n")

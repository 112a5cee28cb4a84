"""The errors behind exit code 2."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import Any

from .urls import redacted


class TensorDiffError(Exception):
    """Trouble: bad usage, an unreadable input, or nothing to compare.

    `report` is the Report of what could still be compared, when the run got that far.
    """

    report: Any = None


class TensorDiffWarning(UserWarning):
    """A comparison passed, with a limit on what that means."""


class FormatError(TensorDiffError):
    """A file cannot be read. The message is the cause; the caller adds the file's name."""


class LimitError(FormatError):
    """A file as a whole asks too much, so none of it is read."""


class DetachedFileError(FormatError):
    """A file names another, but was handed over without its folder."""


class ForeignFormatError(FormatError):
    """A folder is in a format that is recognised and not read. The message names it."""


class PartialFileError(FormatError):
    """A file is one part of a whole. It may look like a file of another format, and is not."""


def cause_of(error: BaseException) -> str:
    """One line that says what went wrong."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror[0].lower() + error.strerror[1:]
    text = redacted(" ".join(str(error).split()))
    if isinstance(error, TensorDiffError):
        return text
    return f"{type(error).__name__}: {text[:200]}" if text else type(error).__name__


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise TensorDiffError(
            f"this needs {package}: pip install {package} (the '{extra}' extra of tensordiff-cli)"
        ) from error

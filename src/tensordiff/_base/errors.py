"""The errors behind exit code 2."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import Any

from . import urls

_LONGEST_CAUSE = 200


class TensorDiffError(Exception):
    """Trouble: bad usage, an unreadable input, or nothing to compare.

    `report` is the Report of what could still be compared, when the run got that far.
    """

    report: Any = None

    def __init__(self, *args: object) -> None:
        # Any message may quote what the user gave, and any of that may be a URL.
        super().__init__(*(urls.redacted_text(a) if isinstance(a, str) else a for a in args))


class TensorDiffWarning(UserWarning):
    """A comparison passed, with a limit on what that means."""


class FormatError(TensorDiffError):
    """A file cannot be read. The message is the cause; the caller adds the file's name."""


class LimitError(FormatError):
    """A file as a whole asks too much, so none of it is read."""


class NoNumbersError(FormatError):
    """A file that was tried as text is prose, or is no text at all."""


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
    text = urls.redacted_text(" ".join(str(error).split()))
    if isinstance(error, TensorDiffError):
        return text
    return f"{type(error).__name__}: {text[:_LONGEST_CAUSE]}" if text else type(error).__name__


def cause_at(url: str, error: BaseException) -> str:
    """The same for an error of a library that was given this URL, and may quote a part of it."""
    cause = cause_of(error)
    # A secret that the line cuts short is found only in the whole message.
    is_cut = len(cause) > _LONGEST_CAUSE
    if urls.quotes_a_secret(f"{cause} {error}" if is_cut else cause, url):
        return (
            f"{type(error).__name__}, whose message may hold a secret of the URL;"
            " if a password has / ? # or @ in it, write them as %2F %3F %23 and %40"
        )
    return cause


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(module.partition(".")[0], extra) from error


def missing_extra(package: str, extra: str) -> TensorDiffError:
    return TensorDiffError(
        f"this needs {package}: pip install {package} (the '{extra}' extra of tensordiff-cli)"
    )

"""The formats here that are not text. Their code is imported once such a file is met."""

from __future__ import annotations

from tensordiff._base.errors import FormatError
from tensordiff._base.patterns import regex
from tensordiff._conventions.metrics import EVENT_FILE
from tensordiff._formats.interface import Contents, Folder, FolderReader, Reader
from tensordiff._tensor.source import Source

_SAVED_LOGITS = regex(r"(?:.*/)?((?:llamacpp|pytorch)-[^/]+)\.bin")


def _read_events(source: Source) -> Contents:
    from .tensorboard import read_events

    return read_events([source])


def _read_debug_folder(folder: Folder) -> Contents:
    from .llama_debug import read_folder

    return read_folder(folder)


def _read_debug_file(source: Source) -> Contents:
    from .llama_debug import read_file

    return read_file(source)


def _has_its_tokens(source: Source, head: bytes) -> bool:
    if not (named := _SAVED_LOGITS.fullmatch(source.name)):
        return False
    try:
        return source.sibling(f"{named[1]}-tokens.bin") is not None
    except FormatError:
        return False


def is_event_file(name: str) -> bool:
    return EVENT_FILE.fullmatch(name) is not None


# Beside weights, an event file is a log. So this reader is not in the registry's list.
EVENTS = Reader("TensorBoard", _read_events)
LLAMA_DEBUG_FILE = Reader("llama-debug", _read_debug_file, sniff=_has_its_tokens)
LLAMA_DEBUG_FOLDER = FolderReader(
    "llama-debug", _read_debug_folder, ("llamacpp-*-prompt.txt", "pytorch-*-prompt.txt")
)

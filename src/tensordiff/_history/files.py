"""Accounts for what a checkpoint holds beside its entries: other files, metadata and programs."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import suppress

from tensordiff._base import keys
from tensordiff._base.errors import FormatError
from tensordiff._base.phrases import shell_word
from tensordiff._conventions import checkpoints, configs, harmless
from tensordiff._formats.damage import head_of
from tensordiff._formats.foreign import is_never_weights
from tensordiff._model.dump import Dump
from tensordiff._outcome.codes import Code
from tensordiff._outcome.inventory import Kind
from tensordiff._outcome.notices import Notice
from tensordiff._tensor.source import Source

_UNREAD = "files that may hold weights were not read"
NOT_SELECTED = "files not selected"


def is_known_to_hold_no_weights(path: str) -> bool:
    """By its name: a config, a tokenizer's file, a log, a picture or code."""
    name = posixpath.basename(path).lower()
    if checkpoints.WEIGHTS_AS_TEXT.fullmatch(name):
        return False
    is_listed = configs.FOR_LOADING.fullmatch(name) or checkpoints.LOG_FILE.fullmatch(name)
    return bool(is_listed) or harmless.is_harmless_file(name) or is_never_weights(name)


def _is_a_marker(path: str, source: Source | None) -> bool:
    """A line of text, or nothing, under a name with no suffix or number, such as `DONE`."""
    if source is None or re.search("[.0-9]", posixpath.basename(path).lstrip(".")):
        return False
    with suppress(FormatError, OSError, UnicodeError):
        head = head_of(source)
        return len(head) == source.size and "".join(head.decode().split()).isprintable()
    return False


def account_for_files(dump: Dump, is_excluded: Callable[[str], bool]) -> Iterator[Notice]:
    """Settles every file that gave no entries. One that could hold weights is undecided."""
    inventory = dump.inventory
    for path, source in dump.side_files.items():
        itself = (inventory.things(Kind.FILE, [path]),)
        if is_excluded(path):
            yield Notice(Code.NOT_SELECTED, NOT_SELECTED, keys=(path,), settles=itself)
        elif is_known_to_hold_no_weights(path) or _is_a_marker(path, source):
            yield Notice(Code.NOT_A_WEIGHT, settles=itself)
        else:
            glob = _glob_for(path)
            text = (
                "not in a known format, so it may hold weights; read it with"
                f" --raw {shell_word(glob + '=DTYPE')}, or leave it out with"
                f" --exclude {shell_word(glob)}"
            )
            file = posixpath.join(dump.name, path)
            yield Notice(Code.NOT_A_CHECKPOINT, text, (file,), (path,), _UNREAD, settles=itself)
    for key, foreign in dump.foreign.items():
        if key in dump.unreadable:  # it is trouble, unless the selection leaves it out
            continue
        itself = (inventory.things(Kind.KEY, [key]),)
        if is_excluded(key):
            yield Notice(Code.NOT_SELECTED, NOT_SELECTED, keys=(key,), settles=itself)
        else:
            file, text = foreign.as_unreadable.file, foreign.as_unreadable.cause
            yield Notice(Code.NOT_A_CHECKPOINT, text, (file,), (key,), _UNREAD, settles=itself)
    # A program does not train, and metadata is only text.
    yield Notice(
        Code.NOT_A_WEIGHT, settles=(inventory.all_of(Kind.PROGRAM), inventory.all_of(Kind.METADATA))
    )


def _glob_for(path: str) -> str:
    """For this file and its numbered like."""
    return keys.DIGITS.sub("*", path)

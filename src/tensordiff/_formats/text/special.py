"""The one place where parsed text is offered to the readers that know its writer.

A special reader is `(Parsed) -> Contents | None`. It returns None for what is not its own, and
raises FormatError for what is its own but damaged. Its `root` is used as it is: lists of numbers
in it stay plain values. Only a file that was given directly, or as `-`, is offered.
"""

from __future__ import annotations

from collections.abc import Callable

from tensordiff._formats.interface import Contents

from . import completions, curves, debug_tree, node_log, polygraphy
from .parsed import Parsed

SpecialReader = Callable[[Parsed], Contents | None]

# The first that returns contents has the file. This module is imported only once text is read.
SPECIAL_READERS: tuple[SpecialReader, ...] = (
    polygraphy.read,
    debug_tree.read,
    node_log.read,
    completions.read,
    curves.read,
)


def offered(parsed: Parsed) -> Contents | None:
    return next(filter(None, (read(parsed) for read in SPECIAL_READERS)), None)

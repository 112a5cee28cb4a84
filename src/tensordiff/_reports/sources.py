"""The line of code at fault, beside the reference's."""

from __future__ import annotations

from tensordiff._base.patterns import regex
from tensordiff._base.records import NamedTuple
from tensordiff._model.results import Divergence, Source

_INSTALLED = regex(r".*[/\\](?:site|dist)-packages[/\\]")
_CHARACTERS = 200  # of a statement that goes on over many lines


class Quote(NamedTuple):
    """A heading that names a line, and the code on it."""

    heading: str
    code: str


def quotes(found: Divergence) -> list[Quote]:
    if found.source:
        own = "Miscompiled:" if found._is_compiled else "At fault:"
        headed = [(own, found.source), ("Expected has", found.expected_source)]
    else:
        headed = [("Actual has no operation like", found.expected_source)]
    return [_quote(words, source) for words, source in headed if source]


def _quote(words: str, source: Source) -> Quote:
    place = f"{_INSTALLED.sub('', source.file)}:{source.line}"
    code = source.code if len(source.code) <= _CHARACTERS else f"{source.code[:_CHARACTERS]}..."
    return Quote(f"{words} {place} ({source.operation})", code)

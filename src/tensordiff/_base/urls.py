"""Tells URLs from paths, and keeps their secrets out of what we print.

The secrets of a URL are its login, its query and its fragment. People paste passwords without
escaping them, so where a URL can be read in two ways, whatever is a secret in either is hidden.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from tensordiff._base.patterns import regex
from tensordiff._base.records import NamedTuple

_NAME = r"[a-zA-Z][a-zA-Z0-9+.-]{1,40}"  # one letter would be a drive
_SCHEME = regex(rf"{_NAME}://")
# pathlib makes `s3:/bucket` of `s3://bucket`.
_START = regex(rf"(?<![a-zA-Z]){_NAME}://|(?<![\w/.+-]){_NAME}:/")
_IN_TEXT = regex(
    rf"""
    (?<=(['"])) (?:{_START.pattern}) (?:\\.|[^\\\n])*? (?=\1(?!\w))  # quoted, as by repr
    | (?:{_START.pattern})
      (?: [^\s/:]* : (?!\d*[:,;)]?[\s/]) [^@\n]{{0,1000}} @ )?  # a password, with any spaces
      \S*? (?=[:,;)]?(?:\s|$))
    """,
    re.VERBOSE,
)
# Beginnings that are no `user:password`, so that an `@` further on is part of the path or query.
_ADDRESS = r"(localhost|\d+\.\d+\.\d+\.\d+|\[[0-9a-fA-F:]+\])(:\d+)?"
_WEB_HOST = regex(rf"({_ADDRESS}|[\w-]+(\.[\w-]+)+)(/|$)")
_BUCKET = regex(rf"({_ADDRESS}|[\w.-]*)(/|$)")
_HIDDEN = "***"


class _Parts(NamedTuple):
    public: str
    login: str = ""
    query: str = ""  # with the fragment


def local_path(location: str) -> str | None:
    """The path that a location names on this machine; None for a remote URL."""
    if location.lower().startswith("file://"):
        from urllib.parse import unquote

        return unquote(location[len("file://") :].removeprefix("localhost"))
    return None if _SCHEME.match(location) else location


def is_url(location: str) -> bool:
    """Also if it has passed through pathlib, or chains protocols as in `zip::s3://`."""
    return bool(_START.match(re.sub(r"^(\w+::)+", "", location)))


def redacted(argument: str) -> str:
    """A path as it is; a URL, or an argument that ends in one, less its secrets."""
    return _parts(argument).public


def redacted_text(text: str, arguments: Iterable[str] = ()) -> str:
    """A message, less the secrets of its URLs.

    Text does not show where a URL with spaces ends, so give the `arguments` that it may quote.
    """
    for argument in sorted(arguments, key=len, reverse=True):
        if start := _START.search(argument):
            url = argument[start.start() :]
            for spelling in (url, repr(url)[1:-1]):
                text = text.replace(spelling, redacted(url))
    return _IN_TEXT.sub(lambda url: redacted(url[0]), text) if ":/" in text else text


def name_of_file(url: str) -> str:
    """The same for a URL that a server has answered, so that it can be read in one way only.

    It keeps the whole path, which tells the files of a folder apart.
    """
    scheme, _, rest = url.partition("://")
    rest = re.sub(r"^[^/]*@", "", re.split("[?#]" if _is_web(scheme) else r"\?", rest)[0])
    return f"{scheme}://{rest}"


def quotes_a_secret(text: str, url: str) -> bool:
    """Whether it holds any word of them. Libraries cut a URL up, escape it and change its case."""
    from urllib.parse import unquote

    def words(part: str) -> set[str]:
        return set(re.findall(r"[^\W_]+", f"{part} {unquote(part)}".lower()))

    _, login, query = _parts(url)
    return not words(text).isdisjoint(words(f"{login} {query}"))


def _is_web(scheme: str) -> bool:
    return scheme.lower().startswith("http")


def _parts(argument: str) -> _Parts:
    if (start := _START.search(argument)) is None:
        return _Parts(argument)
    lead, rest = argument[: start.end()], argument[start.end() :]
    place, query = _split_query(rest)
    host = _WEB_HOST if _is_web(start[0]) else _BUCKET
    if "@" not in rest or ("/" in place and host.match(place)) or lead.endswith("file:/"):
        return _Parts(lead + place, query=query)
    login, _, rest = rest.rpartition("@")
    if "?" in login or "#" in login:  # what follows the `@` may be more of a query
        return _Parts(lead + _HIDDEN, login, rest)
    place, query = _split_query(rest)
    # With a slash in it the login may be a host and a path, so the gap is shown.
    gap = f"{_HIDDEN}@" if "/" in login or login == _HIDDEN else ""
    return _Parts(lead + gap + place, login, query)


def _split_query(text: str) -> tuple[str, str]:
    place = re.split("[?#]", text)[0]
    return place, text[len(place) :]

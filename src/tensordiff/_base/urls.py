"""Tells URLs from paths, and keeps their secrets out of what we print."""

from __future__ import annotations

import re

_SCHEME = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+://")
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(://[^?\s]*)\?[^\s'\"]*")


def local_path(location: str) -> str | None:
    """The path that a location names on this machine; None for a remote URL."""
    if location.startswith("file://"):
        from urllib.parse import unquote

        return unquote(location.removeprefix("file://").removeprefix("localhost"))
    return None if _SCHEME.match(location) else location


def redacted(text: str) -> str:
    """Any text, less the user, password and query string of each URL in it."""
    if _SCHEME.match(text) and "?" in text and ": " not in text:
        text = text.partition("?")[0]
    return _QUERY.sub(r"\1", _CREDENTIALS.sub("", text))

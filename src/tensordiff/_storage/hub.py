"""`hf://`: the Hub's own client finds the files, and their ranges come by plain HTTP.

That client reads ahead and is redirected anew for each range.
"""

from __future__ import annotations

from tensordiff._base.errors import FormatError, require

from .backends import CHANGED, Backend, Version
from .requests import Requests


class HubBackend(Backend):
    def __init__(self, scheme: str, url: str) -> None:
        super().__init__(scheme, url)
        self._requests = Requests()
        self._addresses: dict[str, str] = {}
        self._first_seen: dict[str, Version | None] = {}

    def fetch(self, url: str, version: Version, start: int, stop: int) -> bytes:
        if url not in self._addresses:
            self._addresses[url] = self.filesystem.url(url)
        credentials = require("huggingface_hub.utils", "hf").build_hf_headers()
        found, data = self._requests.get_range(self._addresses[url], start, stop, credentials)
        # The listing and the download name a version in different ways.
        if (
            not found
            or found.size != version.size
            or found != self._first_seen.setdefault(url, found)
        ):
            raise FormatError(CHANGED)
        return data

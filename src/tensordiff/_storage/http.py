"""HTTP ranges on fsspec's session, with the checks that its own reads leave out.

fsspec takes any body as the range it asked for, whole or from another version of the file.
"""

from __future__ import annotations

import re
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from .._core import limits
from .._core.errors import FormatError, require
from .backends import CHANGED, Backend, Version

_STALL_SECONDS = 30
_SMALL_ENOUGH_TO_FETCH_WHOLE = 1 << 16
_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-\d+|\*)/(\d+)")


class HttpBackend(Backend):
    @property
    def filesystem(self) -> Any:
        require("aiohttp", "remote")
        return require("fsspec", "remote").filesystem("http", client_kwargs={"trust_env": True})

    def version(self, url: str) -> Version | None:
        # A GET, since a signed URL is good for one method only.
        return None if urlsplit(url).path[-1:] in ("", "/") else self._request(url, 0, 1)[0]

    def fetch(self, url: str, version: Version, start: int, stop: int) -> bytes:
        found, data = self._request(url, start, stop)
        if found != version:
            raise FormatError(CHANGED)
        return data

    def _request(self, url: str, start: int, stop: int) -> tuple[Version | None, bytes]:
        filesystem = self.filesystem
        from fsspec.asyn import sync

        return sync(filesystem.loop, _get, filesystem, url, start, stop)

    def below(self, folder: str, relative: str) -> str:
        parts = urlsplit(folder)
        return parts._replace(path=f"{parts.path.rstrip('/')}/{quote(relative)}").geturl()

    def beside(self, url: str, relative: str) -> str:
        parts = urlsplit(url)
        return self.below(parts._replace(path=parts.path.rpartition("/")[0]).geturl(), relative)

    def files_below(self, url: str) -> dict[str, Version | None]:
        """By the links of the server's folder pages."""
        root = urlsplit(url)._replace(query="").geturl().rstrip("/") + "/"
        folders, files = [root], dict[str, Version | None]()
        self.filesystem.invalidate_cache()
        for folder in folders:
            if folder.count("/") - root.count("/") > limits.NESTING:
                raise FormatError(f"its folders are nested past the limit of {limits.NESTING}")
            for link in self.filesystem.ls(folder, detail=False):
                name = link.removeprefix(folder)
                if name and name != link and not re.search(r"[?#]|^\.\.?/|/.", name):
                    if name.endswith("/") and not name.startswith("."):
                        folders.append(link)
                    else:
                        files[unquote(link.removeprefix(root))] = None
        return files


async def _get(filesystem: Any, url: str, start: int, stop: int) -> tuple[Version | None, bytes]:
    import aiohttp
    from yarl import URL

    session = await filesystem.set_session()
    headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    timeout = aiohttp.ClientTimeout(sock_connect=_STALL_SECONDS, sock_read=_STALL_SECONDS)
    # A signature covers the query as it was written.
    target = URL(url, encoded="?" in url and url.isascii() and " " not in url)
    async with session.get(target, headers=headers, timeout=timeout) as response:
        status = response.status
        if status == 404:
            raise FileNotFoundError
        if status >= 500 or status in (408, 429):
            raise OSError(f"HTTP {status} {response.reason}")
        if status not in (200, 206, 416):
            raise FormatError(f"HTTP {status} {response.reason}")
        if response.url.path.endswith("/"):
            return None, b""
        tag = response.headers.get("ETag") or response.headers.get("Last-Modified", "")
        if status == 200:
            length = response.content_length
            if length is None or length > _SMALL_ENOUGH_TO_FETCH_WHOLE:
                raise FormatError(
                    "the server ignores Range requests; download the file, or use one that does not"
                )
            return Version(length, tag), (await response.read())[start:stop]
        span = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
        if status == 416:
            return Version(int(span[2]) if span else 0, tag), b""
        if not span or int(span[1] or -1) != start or (response.content_length or 0) > stop - start:
            raise FormatError("the server sent another range than was asked for")
        return Version(int(span[2]), tag), await response.read()

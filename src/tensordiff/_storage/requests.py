"""HTTP requests on fsspec's session, with the checks that its own reads leave out.

fsspec takes any body as the range it asked for, whole or from another version of the file.
"""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urljoin, urlsplit

from tensordiff._base import limits
from tensordiff._base.errors import FormatError, require

from . import patience
from .backends import Version

_SMALL_ENOUGH_TO_FETCH_WHOLE = 1 << 16
_MOST_REDIRECTS = 10
_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-\d+|\*)/(\d+)")
Headers = Mapping[str, str]


class Requests:
    """It remembers where each URL was redirected to, and goes there directly. Picklable."""

    def __init__(self) -> None:
        self._targets: dict[str, str] = {}

    def forget_redirect(self, url: str) -> None:
        self._targets.pop(url, None)

    def get_range(
        self, url: str, start: int, stop: int, credentials: Headers | None = None
    ) -> tuple[Version | None, bytes]:
        """The version is None for a folder. `credentials` go to the URL's own server only."""
        if url in self._targets:
            with suppress(FormatError, FileNotFoundError):  # a signed target expires
                return _run(
                    self._get_range, url, self._targets[url], start, stop, credentials or {}
                )
        return _run(self._get_range, url, _as_sent(url), start, stop, credentials or {})

    def get_page(self, url: str) -> tuple[str, str]:
        """Where it ended up, and its text."""
        return _run(_get_page, _as_sent(url))

    async def _get_range(
        self, session: Any, url: str, target: str, start: int, stop: int, credentials: Headers
    ) -> tuple[Version | None, bytes]:
        headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        async with _response(session, target, headers, {_origin(url): credentials}) as (
            response,
            at,
        ):
            if response.url.path.endswith("/"):
                return None, b""
            self._targets[url] = at
            tag = response.headers.get("ETag") or response.headers.get("Last-Modified", "")
            length = response.content_length
            if response.status == 200:
                if length is None or length > _SMALL_ENOUGH_TO_FETCH_WHOLE:
                    raise FormatError(
                        "the server ignores Range requests;"
                        " download the file, or use one that does not"
                    )
                return Version(length, tag), (await _body(response, length))[start:stop]
            span = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
            if response.status == 416:
                return Version(int(span[2]) if span else 0, tag), b""
            if not span or int(span[1] or -1) != start or (length or 0) > stop - start:
                raise FormatError("the server sent another range than was asked for")
            return Version(int(span[2]), tag), await _body(response, stop - start)


def _run(request: Any, *args: Any) -> Any:
    require("aiohttp", "remote")
    filesystem = require("fsspec", "remote").filesystem("http", client_kwargs={"trust_env": True})

    async def with_session() -> Any:
        return await request(await filesystem.set_session(), *args)

    return asyncio.run_coroutine_threadsafe(with_session(), filesystem.loop).result()


def _is_encoded(url: str) -> bool:
    return url.isascii() and " " not in url


def _as_sent(url: str) -> str:
    """A signature covers the URL as it was written, so one with a query is left alone."""
    return url if "?" in url and _is_encoded(url) else str(require("yarl", "remote").URL(url))


def _origin(url: str) -> tuple[str, str]:
    parts = urlsplit(url)
    return parts.scheme, parts.netloc


@asynccontextmanager
async def _response(
    session: Any, url: str, headers: Headers, credentials: Mapping[tuple[str, str], Headers]
) -> AsyncIterator[tuple[Any, str]]:
    """Follows redirects exactly as they are written. aiohttp would quote them anew."""
    import aiohttp
    from yarl import URL

    deadline = asyncio.get_running_loop().time() + patience.STALL_SECONDS
    for _ in range(_MOST_REDIRECTS):
        try:
            async with asyncio.timeout_at(deadline):
                response = await session.get(
                    URL(url, encoded=_is_encoded(url)),
                    headers={**headers, **credentials.get(_origin(url), {})},
                    allow_redirects=False,
                    timeout=aiohttp.ClientTimeout(),
                )
        except TimeoutError:
            raise patience.stalled() from None
        async with response:
            if response.status in (301, 302, 303, 307, 308) and "Location" in response.headers:
                url = _followed(url, response.headers["Location"])
                continue
            _check_status(response)
            yield response, url
            return
    raise FormatError(f"more than {_MOST_REDIRECTS} redirects")


def _followed(url: str, location: str) -> str:
    target = location if urlsplit(location).scheme else urljoin(url, location)
    old, new = urlsplit(url), urlsplit(target)
    if new.scheme not in ("http", "https"):
        raise FormatError("it is redirected to something other than HTTP")
    if (
        old.username
        and not new.username
        and (old.scheme, old.hostname, old.port) == (new.scheme, new.hostname, new.port)
    ):
        return target.replace(new.netloc, old.netloc, 1)  # the same server needs the same login
    return target


def _check_status(response: Any) -> None:
    status, text = response.status, f"HTTP {response.status} {response.reason}"
    if status == 404:
        raise FileNotFoundError
    if status >= 500 or status in (408, 429):
        seconds = _retry_after(response.headers.get("Retry-After", ""))
        raise patience.BusyError(text, seconds) if seconds else patience.ServerError(text)
    if status not in (200, 206, 416):
        raise FormatError(text)


def _retry_after(header: str) -> float:
    """It is a number of seconds, or a date."""
    with suppress(ValueError, OverflowError):
        if header.strip().isdigit():
            return float(header)
        return max(parsedate_to_datetime(header).timestamp() - time.time(), 0.0)
    return 0.0


async def _body(response: Any, most: int) -> bytes:
    pieces, total, next_mark = [], 0, patience.LEAST_BYTES
    try:
        async with asyncio.timeout(patience.STALL_SECONDS) as limit:
            while piece := await response.content.readany():
                pieces.append(piece)
                total += len(piece)
                if total > most:
                    raise FormatError("the server sent more than was asked for")
                if total >= next_mark:
                    next_mark = total + patience.LEAST_BYTES
                    limit.reschedule(asyncio.get_running_loop().time() + patience.STALL_SECONDS)
    except TimeoutError:
        raise patience.stalled() from None
    return b"".join(pieces)


async def _get_page(session: Any, url: str) -> tuple[str, str]:
    async with _response(session, url, {"Accept": "text/html"}, {}) as (response, at):
        return at, (await _body(response, limits.HEADER_BYTES)).decode(errors="replace")

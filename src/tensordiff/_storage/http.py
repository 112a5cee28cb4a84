"""Files and folders on a web server."""

from __future__ import annotations

from collections.abc import Iterator
from html.parser import HTMLParser
from urllib.parse import quote, unquote, urljoin, urlsplit

from tensordiff._base import limits
from tensordiff._base.errors import FormatError
from tensordiff._conventions import harmless

from .backends import CHANGED, Backend, Version
from .requests import Requests

_LINK_SCHEMES = ("", "http", "https", "mailto", "javascript", "data", "tel")


class HttpBackend(Backend):
    def __init__(self, scheme: str, url: str) -> None:
        super().__init__(scheme, url)
        self._requests = Requests()

    def version(self, url: str) -> Version | None:
        if urlsplit(url).path[-1:] in ("", "/"):
            return None
        self._requests.forget_redirect(url)  # it may lead elsewhere by now
        # A GET, since a signed URL is good for one method only.
        return self._requests.get_range(url, 0, 1)[0]

    def fetch(self, url: str, version: Version, start: int, stop: int) -> bytes:
        found, data = self._requests.get_range(url, start, stop)
        if found != version:
            raise FormatError(CHANGED)
        return data

    def below(self, folder: str, relative: str) -> str:
        parts, name = urlsplit(folder), quote(relative, errors="surrogateescape")
        return parts._replace(path=f"{parts.path.rstrip('/')}/{name}").geturl()

    def beside(self, url: str, relative: str) -> str:
        parts = urlsplit(url)
        return self.below(parts._replace(path=parts.path.rpartition("/")[0]).geturl(), relative)

    def files_below(self, url: str) -> dict[str, Version | None]:
        """By the links of the server's folder pages."""
        folders, seen, files = [""], {""}, dict[str, Version | None]()
        for folder in folders:
            if folder.count("/") > limits.NESTING:
                raise FormatError(f"its folders are nested past the limit of {limits.NESTING}")
            for name in _names_below(*self._requests.get_page(self.below(url, folder))):
                path = folder + name
                if not name.endswith("/") or name.removesuffix("/") in harmless.FOLDERS:
                    files[path] = None  # such a folder is reported, and not entered
                elif path not in seen:
                    seen.add(path)
                    folders.append(path)
        return files


class _Links(HTMLParser):
    def __init__(self, page: str) -> None:
        super().__init__()
        self.targets: list[str] = []
        self.feed(page)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a":
            self.targets += [target for name, target in attrs if name == "href" and target]


def _names_below(url: str, page: str) -> Iterator[str]:
    """However a link is written: `NAME`, `./NAME`, from the root, or in full."""
    here = urlsplit(url)
    folder = unquote(here.path, errors="surrogateescape").rstrip("/") + "/"
    for target in _Links(page).targets:
        if urlsplit(target).scheme not in _LINK_SCHEMES and "://" not in target:
            target = f"./{target}"  # a name with a colon
        link = urlsplit(urljoin(url, target))
        path = unquote(link.path, errors="surrogateescape")
        if link.hostname == here.hostname and path.startswith(folder) and path != folder:
            if not {"", ".", ".."} & set(path.removeprefix(folder).removesuffix("/").split("/")):
                yield path.removeprefix(folder)

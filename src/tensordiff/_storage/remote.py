"""Files and folders behind a URL, through fsspec."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any

from tensordiff._base import urls
from tensordiff._base.errors import FormatError, TensorDiffError, cause_of
from tensordiff._conventions import harmless
from tensordiff._outcome.codes import Code
from tensordiff._tensor.source import Fill, Source, WholeFile

from .backends import CHANGED, Backend, Version
from .folders import NOT_ENTERED, Found
from .patience import ServerError

_HEAD_BYTES = 16 << 10
_CONCURRENT_LOOKUPS = 8


def _fetch(backend: Backend, url: str, version: Version, start: int, stop: int) -> bytes:
    def attempt() -> bytes:
        data = backend.fetch(url, version, start, stop)
        if len(data) != stop - start:
            raise ServerError(f"asked for {stop - start:,} bytes and got {len(data):,}")
        return data

    return backend.patience.retried(attempt)


class RemoteSource(WholeFile):
    seek_cost = 1 << 20

    def __init__(self, backend: Backend, url: str, version: Version, store: Store | None) -> None:
        super().__init__(urls.name_of_file(url), version.size)
        self.url, self.version, self._backend, self._store = url, version, backend, store

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_store": None}

    def opened(self) -> AbstractContextManager[Fill]:
        return nullcontext(self._fill)

    def _fill(self, buffer: memoryview, offset: int) -> None:
        stop = offset + len(buffer)
        if stop <= _HEAD_BYTES:
            buffer[:] = _head(self)[offset:stop]
        else:
            buffer[:] = _fetch(self._backend, self.url, self.version, offset, stop)

    def _sibling(self, relative: str) -> Source:
        if self._store is None:
            return super()._sibling(relative)
        return self._store.source(self._backend.beside(self.url, relative))


@lru_cache(maxsize=256)
def _head(source: RemoteSource) -> bytes:
    """Readers take several small looks at a file's start, and each would be a request."""
    return _fetch(source._backend, source.url, source.version, 0, min(source.size, _HEAD_BYTES))


class Store:
    """The files that one location leads to, as they were when first seen."""

    def __init__(self, url: str, backend: Backend) -> None:
        self._url, self._backend = url, backend
        self._sources: dict[str, RemoteSource] = {}

    def _version(self, url: str) -> Version | None:
        return self._backend.patience.retried(lambda: self._backend.version(url))

    def source(self, url: str, version: Version | None = None) -> Source:
        if url not in self._sources:
            if (version := version or self._version(url)) is None:
                raise FormatError("it names a folder, not a file")
            self._sources[url] = RemoteSource(self._backend, url, version, self)
        return self._sources[url]

    def locate(self) -> Source | list[Found]:
        if version := self._version(self._url):
            return self.source(self._url, version)
        listed = self._backend.patience.retried(lambda: self._backend.files_below(self._url))
        hidden = {path: _folder_not_entered(path) for path in listed}
        visible = [(path, version) for path, version in listed.items() if not hidden[path]]
        with ThreadPoolExecutor(_CONCURRENT_LOOKUPS) as pool:
            found = list(pool.map(lambda pair: self._found(*pair), visible))
        return found + [
            Found(folder, None, NOT_ENTERED, Code.NO_DATA)
            for folder in set(hidden.values())
            if folder
        ]

    def _found(self, relative: str, version: Version | None) -> Found:
        try:
            return Found(relative, self.source(self._backend.below(self._url, relative), version))
        except (FormatError, OSError) as error:
            return Found(relative, None, cause_of(error))

    def recheck(self) -> None:
        """Ranges of two versions of a file could add up to a verdict that fits neither."""

        def check(source: RemoteSource) -> None:
            try:
                if self._version(source.url) != source.version:
                    raise FormatError(CHANGED)
            except (FormatError, OSError) as error:
                raise TensorDiffError(f"{source.name}: {cause_of(error)}") from None

        with ThreadPoolExecutor(_CONCURRENT_LOOKUPS) as pool:
            list(pool.map(check, self._sources.values()))


def _folder_not_entered(path: str) -> str | None:
    folders = path.split("/")[:-1]
    depth = next((at for at, name in enumerate(folders) if name in harmless.FOLDERS), None)
    return None if depth is None else "/".join(folders[: depth + 1])

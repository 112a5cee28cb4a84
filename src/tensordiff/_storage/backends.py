"""One kind of remote store, through fsspec."""

from __future__ import annotations

import posixpath
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, NamedTuple

from tensordiff._base.errors import TensorDiffError, cause_of, require

from . import patience

_VERSION_FIELDS = (
    "ETag",
    "etag",
    "generation",
    "blob_id",
    "LastModified",
    "last_modified",
    "mtime",
    "created",
)
_DRIVERS = {
    "s3": ("s3fs", "s3"),
    "gs": ("gcsfs", "gcs"),
    "gcs": ("gcsfs", "gcs"),
    "hf": ("huggingface_hub", "hf"),
}
CHANGED = "the file changed while it was being read"


class Version(NamedTuple):
    size: int
    tag: str  # whatever the store changes when the content does


class Backend:
    """One fsspec file system. Picklable."""

    def __init__(self, scheme: str, url: str) -> None:
        self._scheme = scheme
        self.patience = patience.Patience(url)

    @property
    def filesystem(self) -> Any:
        if self._scheme in _DRIVERS:
            require(*_DRIVERS[self._scheme])
        fsspec = require("fsspec", "remote")
        try:
            return fsspec.filesystem(self._scheme)
        except (ValueError, ImportError) as error:
            raise TensorDiffError(cause_of(error)) from None

    def version(self, url: str) -> Version | None:
        """As it is now; None for a folder."""
        self.filesystem.invalidate_cache()
        return _version_in(_watched(partial(self.filesystem.info, url)))

    def files_below(self, url: str) -> dict[str, Version | None]:
        """Paths from the folder, with their versions where the listing has them."""
        describe = partial(self.filesystem.info, url)
        root = _watched(describe)["name"].rstrip("/") + "/"
        found = _watched(
            partial(self.filesystem.find, url, detail=True), partial(self.version, url)
        )
        return {
            path.removeprefix(root): _version_in(info)
            for path, info in found.items()
            if path[-1] != "/"
        }

    def below(self, folder: str, relative: str) -> str:
        return f"{folder.rstrip('/')}/{relative}"

    def beside(self, url: str, relative: str) -> str:
        return self.below(posixpath.dirname(url), relative)

    def fetch(self, url: str, version: Version, start: int, stop: int) -> bytes:
        read = partial(self.filesystem.cat_file, url, start=start)
        probe = partial(read, end=min(stop, start + patience.LEAST_BYTES))
        return bytes(_watched(partial(read, end=stop), partial(_watched, probe)))


def _watched(call: Callable[[], Any], probe: Callable[[], object] | None = None) -> Any:
    """A driver shows no progress. So a long call goes on only while a short `probe` succeeds."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    while not wait([future], patience.STALL_SECONDS / (2 if probe else 1)).done:
        if probe is None:
            raise patience.stalled()
        probe()
    return future.result()


def _version_in(info: dict[str, Any]) -> Version | None:
    if info["type"] == "directory":
        return None
    return Version(
        int(info["size"]), next((str(info[f]) for f in _VERSION_FIELDS if info.get(f)), "")
    )

"""One kind of remote store, through fsspec."""

from __future__ import annotations

import posixpath
from typing import Any, NamedTuple

from .._core.errors import TensorDiffError, cause_of, require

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

    def __init__(self, scheme: str) -> None:
        self._scheme = scheme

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
        return _version_in(self.filesystem.info(url))

    def files_below(self, url: str) -> dict[str, Version | None]:
        """Paths from the folder, with their versions where the listing has them."""
        root = self.filesystem.info(url)["name"].rstrip("/") + "/"
        found = self.filesystem.find(url, detail=True)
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
        return bytes(self.filesystem.cat_file(url, start=start, end=stop))


def _version_in(info: dict[str, Any]) -> Version | None:
    if info["type"] == "directory":
        return None
    return Version(
        int(info["size"]), next((str(info[f]) for f in _VERSION_FIELDS if info.get(f)), "")
    )

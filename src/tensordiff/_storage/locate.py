"""From a path or URL to sources of bytes."""

from __future__ import annotations

import os

from tensordiff._base import urls
from tensordiff._base.errors import FormatError, TensorDiffError, cause_of

from .folders import Located
from .inputs import Inputs
from .local import FileSource, walk


def local_input(location: str) -> str:
    """The path of something that is read from this machine only."""
    if (path := urls.local_path(location)) is None:
        raise TensorDiffError(
            f"{urls.redacted(location)}: this must be a local file; download it first"
        )
    return path


def locate(location: str, inputs: Inputs) -> Located:
    if location == "-":
        from .standard_input import standard_input

        return Located(standard_input(inputs))
    path = urls.local_path(location)
    if path is not None:
        try:
            return Located(walk(path, inputs) if os.path.isdir(path) else FileSource(path, inputs))
        except OSError as error:  # it holds the path, which a traceback would show with its secrets
            raise FormatError(cause_of(error)) from None
    from .backends import Backend
    from .http import HttpBackend
    from .hub import HubBackend
    from .remote import Store

    scheme = location.partition("://")[0].lower()
    kind = {"http": HttpBackend, "https": HttpBackend, "hf": HubBackend}.get(scheme, Backend)
    store = Store(location, kind(scheme, location))
    return Located(store.locate(), store.recheck)

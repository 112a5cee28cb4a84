"""From a path or URL to sources of bytes."""

from __future__ import annotations

import os

from tensordiff._base import urls

from .folders import Located
from .inputs import Inputs
from .local import FileSource, walk


def locate(location: str, inputs: Inputs) -> Located:
    path = urls.local_path(location)
    if path is not None:
        return Located(walk(path, inputs) if os.path.isdir(path) else FileSource(path, inputs))
    from .backends import Backend
    from .http import HttpBackend
    from .hub import HubBackend
    from .remote import Store

    scheme = location.partition("://")[0].lower()
    kind = {"http": HttpBackend, "https": HttpBackend, "hf": HubBackend}.get(scheme, Backend)
    store = Store(location, kind(scheme))
    return Located(store.locate(), store.recheck)

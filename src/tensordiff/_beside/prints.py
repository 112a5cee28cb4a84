"""What a fingerprint keeps of a side file: its digest, and the meaning of a JSON file."""

from __future__ import annotations

import posixpath
from contextlib import suppress
from typing import Any

from tensordiff._base.errors import TensorDiffError
from tensordiff._conventions import configs, harmless
from tensordiff._loading.documents import document_in
from tensordiff._model.abridged import abridged
from tensordiff._model.dump import FilePrint, SideSource
from tensordiff._tensor.digests import digest_of_file
from tensordiff._tensor.dtypes import DType

from .spelling import standardized


def print_of(path: str, source: SideSource, rounded_to: DType | None) -> dict[str, FilePrint]:
    """Under its path. There is none for a harmless file that cannot be opened."""
    if isinstance(source, FilePrint):
        return {path: source}
    if source is None:
        if harmless.is_harmless_file(path):
            return {}
        raise TensorDiffError(f"{path} cannot be opened; fix it, or --exclude it")
    name, document = posixpath.basename(path), None
    with suppress(RecursionError):  # its bytes then stand for it
        document = abridged(standardized(name, document_in(path, source)))
        if rounded_to and name == configs.CONFIG:
            document = _with_dtype(document, rounded_to.name)
    return {path: FilePrint(source.size, digest_of_file(source), document)}


def _with_dtype(config: Any, dtype: str) -> Any:
    """The config of the rounded weights."""
    if not isinstance(config, dict):
        return config
    return {
        key: dtype if key in harmless.OF_DTYPE and value else _with_dtype(value, dtype)
        for key, value in config.items()
    }

"""SHA-256 of what tensors store."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

from .source import Source
from .tensor import CHUNK, Tensor


def digest_of_tensors(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in dict.fromkeys(tensors):
        for start in range(0, tensor.size, 8 * CHUNK):
            digest.update(tensor.read(start, min(start + 8 * CHUNK, tensor.size)).tobytes())
    return digest.hexdigest()


def digest_of_file(source: Source) -> str:
    with source.open() as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

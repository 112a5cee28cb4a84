"""SHA-256 of what tensors store."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

from .tensor import CHUNK, Tensor


def digest_of_tensors(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in dict.fromkeys(tensors):
        for start in range(0, tensor.size, 8 * CHUNK):
            digest.update(tensor.read(start, min(start + 8 * CHUNK, tensor.size)).tobytes())
    return digest.hexdigest()

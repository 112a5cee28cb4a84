"""What samples of the other run say about a way of joining. The judge has the last word."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from tensordiff._base.errors import FormatError
from tensordiff._kernel.rows import ANY_FILL
from tensordiff._model.dump import Leaf
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import Tensor

from .ways import are_uniform

# Relative distances of samples.
RELATED = 0.5  # unrelated values are at about 1.4
_ALIKE = 0.05
_SAMPLED = 128


@lru_cache(maxsize=256)
def places_in(size: int, count: int = _SAMPLED) -> Array:
    """One from each stretch, at a place that follows no pattern."""
    if size <= count:
        return np.arange(size)
    stretches = (np.arange(count) + np.random.default_rng(0).random(count)) * (size / count)
    return stretches.astype(np.int64).clip(0, size - 1)


def sample_of(tensor: Tensor, count: int = _SAMPLED) -> Array:
    places = places_in(tensor.size, count)
    if not tensor.size:
        return np.zeros(0)
    try:
        with np.errstate(all="ignore"):
            values = tensor.element_type.decode(tensor.take(places)).real.astype(np.float64)
    except (FormatError, OSError):  # the scan will report it
        return np.zeros(len(places))
    return np.where((values > ANY_FILL) & (values < 1e100), values, 0.0)


def distances(sample: Array, references: Array) -> Array:
    """From each row of `references`."""
    sizes = np.linalg.norm(references, axis=-1)
    found: Array = np.linalg.norm(references - sample, axis=-1) / np.maximum(sizes, 1e-150)
    return found


def are_alike(pieces: Sequence[Tensor]) -> bool:
    if not are_uniform(pieces):
        return False
    first, *others = map(sample_of, pieces)
    return all(distances(other, first) <= _ALIKE for other in others)


class Nearest(NamedTuple):
    distance: float
    tensor: Tensor | None


class Whole:
    """The run that is not split."""

    def __init__(self, leaves: Mapping[str, Leaf]) -> None:
        self.leaves = leaves
        self.tensors = {
            key: leaf
            for key, leaf in leaves.items()
            if isinstance(leaf, Tensor) and leaf.element_type.numeric
        }
        self._by_size: dict[int, dict[Tensor, None]] = {}
        for tensor in self.tensors.values():
            self._by_size.setdefault(tensor.size, {})[tensor] = None
        self._samples: dict[int, Array] = {}

    @cached_property
    def widths(self) -> set[int]:
        return {tensor.shape[-1] for tensor in self.tensors.values() if tensor.shape}

    def namesake(self, key: str, like: Tensor) -> Tensor | None:
        """The value under that key, if it has the same rows."""
        found = self.tensors.get(key)
        if found is None or found.shape == like.shape:
            return found
        has_same_rows = found.size == like.size and found.shape[-1:] == like.shape[-1:]
        return found if has_same_rows and len(found.shape) != len(like.shape) else None

    def nearest(self, key: str, tensor: Tensor) -> Nearest:
        """The namesake, and without one whichever value is most like it."""
        if (namesake := self.namesake(key, tensor)) is not None:
            return Nearest(float(distances(sample_of(tensor), sample_of(namesake))), namesake)
        offers = list(self._by_size.get(tensor.size, ()))
        if not offers:
            return Nearest(math.inf, None)
        if tensor.size not in self._samples:
            self._samples[tensor.size] = np.stack([sample_of(offer) for offer in offers])
        found = distances(sample_of(tensor), self._samples[tensor.size])
        at = int(found.argmin())
        return Nearest(float(found[at]), offers[at] if found[at] < RELATED else None)

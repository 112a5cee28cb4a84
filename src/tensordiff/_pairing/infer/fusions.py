"""Stands q, k and v, or gate and up, together as one tensor, so that a fused one can find them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from tensordiff._conventions.modules import FUSIONS
from tensordiff._model.dump import Item
from tensordiff._pairing.members import Members, first_item
from tensordiff._tensor import views

from .content import tensors_in

_WORD = re.compile(r"[^./]+")


class Fusion(NamedTuple):
    """Tensors of one side, and what they would be if they were fused."""

    parts: dict[str, str]  # by their keys, the word that tells each from the others
    item: Item


def fusions_in(own: Members, other: Members) -> dict[str, Fusion]:
    """Those that have the shape of a tensor of the other side, by the key that they would have."""
    tensors, found = tensors_in(own), {}
    wanted = {tuple(sorted(tensor.shape)) for tensor in tensors_in(other).values()}
    for key in tensors:
        for fused_key, parts in _spellings(key):
            if fused_key in own or not tensors.keys() >= parts.keys():
                continue
            try:
                whole = views.concatenate([tensors[part] for part in parts], 0)
            except ValueError:
                continue
            if tuple(sorted(whole.shape)) in wanted:
                found[fused_key] = Fusion(parts, first_item(own[key])._replace(leaf=whole))
    return found


def _spellings(key: str) -> Iterator[tuple[str, dict[str, str]]]:
    """If the key is that of a first part: the fused key, and the keys of all parts."""
    for word in _WORD.finditer(key):
        before, after = key[: word.start()], key[word.end() :]
        for fused, parts in FUSIONS:
            if word[0] == parts[0]:
                yield before + fused[0] + after, {before + part + after: part for part in parts}


def as_parts_of(fused_key: str, fusion: Fusion) -> dict[str, str]:
    """New keys for the parts, beside a fused tensor of the other side, which can then be cut."""
    words = tuple(fusion.parts.values())
    fused_words = next(fused for fused, parts in FUSIONS if parts == words)
    for word in _WORD.finditer(fused_key):
        if word[0] in fused_words:
            before, after = fused_key[: word.start()], fused_key[word.end() :]
            return {key: before + part + after for key, part in fusion.parts.items()}
    return {}

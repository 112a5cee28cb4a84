"""Which weights a model may tie, by their names."""

from __future__ import annotations

from tensordiff._base import keys
from tensordiff._base.patterns import regex

_EMBEDDING = regex(r"(^|[./])(\w*emb\w*|wte|shared|tokens)(\.weight)?$")
_HEAD = regex(r"(^|[./])(\w*head|output(_layer)?|proj_out|decoder|\w*project(or|ion))(\.weight)?$")
_OF_THE_OUTPUT = regex(r"out|unemb|head")
_DECODERS_BIAS = "decoder.bias"  # BERT's is the bias of the module around it


def is_a_tied_bias(key: str) -> bool:
    return key.endswith(_DECODERS_BIAS)


def may_be_tied(key: str, other: str) -> bool:
    """An embedding and a head, or two embeddings. Two layers that are equal for now are not."""
    if is_a_tied_bias(key):
        return other == key.removesuffix(_DECODERS_BIAS) + "bias"
    if keys.DIGITS.sub("", key) == keys.DIGITS.sub("", other):
        return False
    are_embeddings = [bool(_EMBEDDING.search(each)) for each in (key, other)]
    return any(are_embeddings) and all(map(has_a_tied_role, (key, other)))


def is_an_embedding(key: str) -> bool:
    """Not a head that is named like one, as `embed_out` is."""
    module = key.removesuffix(".weight").rpartition(".")[2]
    return bool(_EMBEDDING.search(key)) and not _OF_THE_OUTPUT.search(module)


def has_a_tied_role(key: str) -> bool:
    return bool(_EMBEDDING.search(key) or _HEAD.search(key)) or is_a_tied_bias(key)

"""Gives the query, key and value of Keras's and Flax's attention the form that torch's side has."""

from __future__ import annotations

import re

from tensordiff._conventions import kernels
from tensordiff._conventions.modules import QKV
from tensordiff._model.dump import Item, Transform, origins_of
from tensordiff._pairing.members import Members
from tensordiff._tensor import views
from tensordiff._tensor.tensor import Tensor

from .kernels import Target
from .side import Side

_KEY_OF_A_LAYER = re.compile(r"(?P<parent>.*[./]|)(?P<layer>\w+)(?P<ending>[./](weight|bias))")


def fit_attentions(own: Side, target: Target) -> None:
    _join(own, target)
    _respell(own, target)


def _respell(own: Side, target: Target) -> None:
    """Under the other side's words, a query can pair only with a query, whatever it holds."""
    theirs = _layer_words(target.tensors)
    spellings = [words for words in QKV if theirs.issuperset(words)]
    if len(spellings) != 1 or _layer_words(own.tensors()).issuperset(spellings[0]):
        return
    word_for = {
        old: new for *qkv, _ in kernels.ATTENTIONS for old, new in zip(qkv, *spellings, strict=True)
    }
    own.rewrite(
        {
            key: {found["parent"] + word_for[found["layer"]] + found["ending"]: member}
            for key, member in own.members.items()
            if (found := _KEY_OF_A_LAYER.fullmatch(key)) and found["layer"] in word_for
            if key not in target.tensors
        }
    )


def _layer_words(tensors: dict[str, Tensor]) -> set[str]:
    return {found["layer"] for found in map(_KEY_OF_A_LAYER.fullmatch, tensors) if found}


def _join(own: Side, target: Target) -> None:
    """Joins query, key and value where the other side is torch's MultiheadAttention."""
    fused = kernels.TORCH_QKV["weight"]
    wanted = {tensor.shape for key, tensor in target.tensors.items() if key.endswith(fused)}
    tensors, changes = own.tensors(), dict[str, Members]()
    for *qkv, output in kernels.ATTENTIONS if wanted else ():
        query = re.compile(rf"(.*[./]|){qkv[0]}([./])weight")
        for parent, slash in (found.groups() for found in map(query.fullmatch, tensors) if found):
            for name, fused_name in kernels.TORCH_QKV.items():
                keys = [f"{parent}{child}{slash}{name}" for child in qkv]
                whole = _joined(own, keys, tensors)
                if whole is None or (name == "weight" and whole[1].shape not in wanted):
                    break
                changes |= {key: {} for key in keys} | {keys[0]: {parent + fused_name: whole[0]}}
                if (old := f"{parent}{output}{slash}{name}") in tensors:
                    new = f"{parent}{kernels.TORCH_ATTENTION_OUTPUT}{slash}{name}"
                    changes[old] = {new: own.members[old]}
    own.rewrite(changes)


def _joined(own: Side, keys: list[str], tensors: dict[str, Tensor]) -> tuple[Item, Tensor] | None:
    try:
        whole = views.concatenate([tensors[key] for key in keys], 0)
    except (KeyError, ValueError):
        return None
    items = [own.item(key) for key in keys]
    first = items[0]._replace(key=" + ".join(i.key for i in items), made_from=origins_of(items))
    return first.after(Transform("concat", "query, key and value joined"), whole), whole

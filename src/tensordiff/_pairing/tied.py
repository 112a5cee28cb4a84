"""--allow-tied: a copy that only one side stores is compared with the other side's original."""

from __future__ import annotations

import math
import posixpath
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from tensordiff._conventions.configs import defaults_of
from tensordiff._conventions.tying import has_a_tied_role, is_an_embedding, may_be_tied
from tensordiff._model.dump import Dump, Item, Transform
from tensordiff._outcome.notices import Staged
from tensordiff._tensor.tensor import Tensor

from .infer.content import distance, sample
from .members import Member, Members, Pieces, Sides, first_item, items_of
from .model_config import CONFIG, json_beside
from .request import Request

_TIES = "tie_word_embeddings"
_LANGUAGE_PARTS = ("text_config", "llm_config", "language_config")


def is_declared_untied(request: Request) -> bool:
    """A loader would then leave a missing head at random."""
    return any(_unties(config) for dump in request.dumps for config in _configs(dump))


def _configs(dump: Dump) -> Iterator[dict[str, Any]]:
    below = (path for path in dump.side_files if posixpath.basename(path) == CONFIG)
    return (json_beside(dump, path) for path in {CONFIG, *below})


def _unties(config: dict[str, Any]) -> bool:
    parts = [config, *(config.get(name) for name in _LANGUAGE_PARTS)]
    stated = [part[_TIES] for part in parts if isinstance(part, dict) and _TIES in part]
    default = defaults_of(config.get("model_type")).get(_TIES)
    return any(ties is False for ties in stated or [default])


def pair_tied_copies(sides: Sides, request: Request) -> Staged[Sides]:
    # An encoder and a decoder share their embedding, whatever the config says of the head.
    may_be_shared = is_an_embedding if is_declared_untied(request) else has_a_tied_role
    expected = sides.expected | dict(_stand_ins(sides.actual, sides.expected, may_be_shared))
    actual = sides.actual | dict(_stand_ins(sides.expected, sides.actual, may_be_shared))
    return Staged(replace(sides, expected=expected, actual=actual))


def _stand_ins(
    own: Members, other: Members, may_be_shared: Callable[[str], bool]
) -> Iterator[tuple[str, Member]]:
    """For each copy that only `own` has, what `other` holds under the key of its original.

    Names and shapes only propose the original. The pair is then compared like any other.
    """
    paired = [key for key in own if key in other and (may_be_shared(key) or "bias" in key)]
    for key in (key for key in own if key not in other and may_be_shared(key)):
        originals = [
            name
            for name in paired
            if may_be_tied(key, name) and _shapes(own[name]) == _shapes(own[key]) != [None]
        ]
        if originals:
            nearest = min(originals, key=lambda name: _distance(own[key], own[name]))
            if isinstance(member := other[nearest], Item | Pieces):
                yield key, _under_the_key(key, member)


def _shapes(member: Member) -> list[object]:
    return [getattr(item.leaf, "shape", None) for item in items_of(member)]


def _distance(first: Member, second: Member) -> float:
    tensors = first_item(first).leaf, first_item(second).leaf
    wanted, found = (sample(each) if isinstance(each, Tensor) else None for each in tensors)
    return math.inf if wanted is None else distance(wanted, found)


def _under_the_key(key: str, member: Item | Pieces) -> Member:
    """So that an exclusion or a rule for the original does not cover the copy too."""

    def renamed(item: Item) -> Item:
        tied = item.after(Transform("tied", f"tied to {member.key}"), item.leaf)
        return tied._replace(key=key, inner="", made_from=item.origins)

    if isinstance(member, Item):
        return renamed(member)
    return replace(member, key=key, items=tuple(map(renamed, member.items)))

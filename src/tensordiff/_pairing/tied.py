"""--allow-tied: a copy that only one side stores is compared with the other side's original."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import replace

from tensordiff._conventions.modules import USUALLY_TIED
from tensordiff._model.dump import Item, Transform
from tensordiff._outcome.notices import Staged
from tensordiff._tensor.tensor import Tensor

from .infer.content import sample
from .members import Member, Members, Sides, items_of
from .model_config import language_config
from .request import Request


def is_declared_untied(request: Request) -> bool:
    """A loader would then leave a missing head at random."""
    return any(language_config(dump).get("tie_word_embeddings") is False for dump in request.dumps)


def pair_tied_copies(sides: Sides, request: Request) -> Staged[Sides]:
    if is_declared_untied(request):
        return Staged(sides)
    expected = sides.expected | dict(_stand_ins(sides.actual, sides.expected))
    actual = sides.actual | dict(_stand_ins(sides.expected, sides.actual))
    return Staged(replace(sides, expected=expected, actual=actual))


def _stand_ins(own: Members, other: Members) -> Iterator[tuple[str, Member]]:
    """For each copy that only `own` has, what `other` holds under the key of its original.

    Samples only propose the original. The pair is then compared in full, like any other.
    """
    lone = {key: _looks(own[key]) for key in own if key not in other and USUALLY_TIED.search(key)}
    if not any(lone.values()):
        return
    shapes = {_shapes(own[key]) for key in lone}
    paired = (key for key in own if key in other and _shapes(own[key]) in shapes)
    originals = {_looks(own[key]): key for key in paired}
    for key, looks in lone.items():
        if looks and looks in originals:
            member = other[originals[looks]]
            if isinstance(member, Item):
                member = member.after(Transform("tied", "which it is tied to"), member.leaf)
            yield key, member


def _shapes(member: Member) -> Hashable:
    return tuple(getattr(item.leaf, "shape", None) for item in items_of(member))


def _looks(member: Member) -> Hashable:
    """Its shapes and samples. None unless it is made of matrices whose values vary."""
    samples = []
    for item in items_of(member):
        is_a_matrix = isinstance(item.leaf, Tensor) and len(item.leaf.shape) >= 2
        values = sample(item.leaf) if isinstance(item.leaf, Tensor) and is_a_matrix else None
        if values is None or values.min() == values.max():
            return None
        samples.append(values.tobytes())
    return _shapes(member), *samples

"""An engine shards a weight in the same way in every layer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping

from tensordiff._base import keys
from tensordiff._base.patterns import regex
from tensordiff._tensor.boxes import Shape

WHOLE = -1  # in place of an axis, for a tensor of which each rank has all
_LAYER = regex(r"(?<![^./])[0-9]+(?![^./])")
# Such as layers.3.o_proj.weight. In net.0.weight, the number may say what a layer does.
_NAMED_IN_A_LAYER = regex(r"[0-9][./](.*[./])?[^./0-9][^./]*[./][^./]+$")


def on_another_axis(joins: Mapping[str, tuple[Shape, int]]) -> Iterator[tuple[str, int]]:
    """From each key's shape and axis: the keys that their like outvote, with the usual axis."""
    likes: dict[Hashable, list[str]] = {}
    for key in sorted(joins, key=keys.natural):
        likes.setdefault((_LAYER.sub("#", key), joins[key][0]), []).append(key)
    for names in likes.values():
        [(usual, count)] = Counter(joins[key][1] for key in names).most_common(1)
        if usual != WHOLE and (3 * count >= 2 * len(names) or _NAMED_IN_A_LAYER.search(names[0])):
            yield from ((key, usual) for key in names if joins[key][1] != usual)

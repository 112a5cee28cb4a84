"""--auto-pair: a stacked or fused tensor is cut into the parts that the other side has.

Numbers and names fix the order of the parts, never their content. So parts in the wrong order
fail, and are named as swapped.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from tensordiff._base.phrases import counted
from tensordiff._conventions.modules import FUSIONS, SAME_MODULE
from tensordiff._model.dump import Item, Transform
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice, Staged
from tensordiff._pairing.members import Fused, Members, Pieces, Sides, items_of
from tensordiff._pairing.request import Request
from tensordiff._tensor import views
from tensordiff._tensor.tensor import Tensor

from .fused_shards import cut_shards
from .renames import leftovers

_WORD = re.compile(r"[^./]+")
Words = tuple[str, ...]


class _Whole(NamedTuple):
    """A tensor of one side, and the keys of its parts on the other: a row for each expert."""

    key: str
    parts: list[list[str]]
    is_stacked: bool


def _words(key: str) -> Words:
    """A stacked tensor is often a bare parameter, without `.weight`."""
    words = _WORD.findall(key)
    return tuple(
        SAME_MODULE.get(word, word) for word in (words[:-1] if words[-1:] == ["weight"] else words)
    )


def split_wholes(sides: Sides, request: Request) -> Staged[Sides]:
    expected, actual, notices = dict(sides.expected), dict(sides.actual), []
    for side, own, other in (("actual", actual, expected), ("expected", expected, actual)):
        examples: dict[str, _Whole] = {}
        for whole, parts in _Search(own, other).wholes():
            del own[whole.key]
            own.update(parts)
            pattern = re.sub(r"\d+", "*", whole.key)
            examples.setdefault(pattern, whole)
        for pattern, whole in examples.items():
            notices.append(
                Notice(Code.PAIRED, f"--auto-pair cut {side}'s {pattern} into {_described(whole)}")
            )
    return Staged(replace(sides, expected=expected, actual=actual), notices)


def _described(whole: _Whole) -> str:
    first = [_WORD.findall(key) for key in whole.parts[0]]
    names = [
        next((w for w in words if any(w not in other for other in first)), "") for words in first
    ]
    fused = " then ".join(names) if len(first) > 1 else ""
    if not whole.is_stacked:
        return fused
    return f"{counted(len(whole.parts), 'tensor')} in numeric order" + (
        f", each {fused}" if fused else ""
    )


def _shards_in(members: Members) -> dict[str, list[Tensor]]:
    """Each tensor's pieces. One that is not sharded has a single piece."""
    found = {}
    for key, member in members.items():
        leaves = [] if isinstance(member, Fused) else [item.leaf for item in items_of(member)]
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if tensors and len(tensors) == len(leaves):
            found[key] = tensors
    return found


class _Search:
    def __init__(self, own: Members, other: Members) -> None:
        self._own, self._candidates = own, _shards_in(leftovers(own, other))
        self._others = _shards_in(leftovers(other, own))
        self._by_words = {_words(key): key for key in self._others}
        # Keys that differ in their last number, by the words that are left without it.
        self._numbered: dict[Words, dict[int, str]] = {}
        for words, key in self._by_words.items():
            if places := [
                at for at, word in enumerate(words) if word.isdecimal() and len(word) < 9
            ]:
                rest = words[: places[-1]] + words[places[-1] + 1 :]
                self._numbered.setdefault(rest, {})[int(words[places[-1]])] = key

    def wholes(self) -> Iterator[tuple[_Whole, Members]]:
        taken: set[str] = set()
        for key in self._candidates:
            for whole in self._readings(key):
                if (parts := self._cut(whole)) and taken.isdisjoint(parts):
                    taken.update(parts)
                    yield whole, parts
                    break

    def _readings(self, key: str) -> Iterator[_Whole]:
        words = _words(key)
        spellings = [[words]]
        for (fused, parts), (at, word) in itertools.product(FUSIONS, enumerate(words)):
            for name, ending in (
                (word, ()),
                (word.removesuffix("_weight"), ()),
                (word.removesuffix("_bias"), ("bias",)),
            ):
                if name in fused and (name != word or not ending):
                    spellings.append(
                        [
                            (*words[:at], SAME_MODULE.get(p, p), *ending, *words[at + 1 :])
                            for p in parts
                        ]
                    )
        for names in spellings:
            if len(names) > 1 and all(name in self._by_words for name in names):
                yield _Whole(key, [[self._by_words[name] for name in names]], is_stacked=False)
            columns = [self._numbered.get(name, {}) for name in names]
            numbers = range(len(columns[0]))
            if numbers and all(column.keys() == set(numbers) for column in columns):
                yield _Whole(
                    key, [[column[n] for column in columns] for n in numbers], is_stacked=True
                )

    def _cut(self, whole: _Whole) -> Members | None:
        """None unless the parts' shapes add up to it."""
        item, (tensor, *_) = self._own[whole.key], self._candidates[whole.key]
        if isinstance(item, Pieces) or any(self._others[k][1:] for r in whole.parts for k in r):
            shards = {key: self._others[key] for key in whole.parts[0]}
            return (
                None if whole.is_stacked else cut_shards(item, self._candidates[whole.key], shards)
            )
        if not isinstance(item, Item) or (
            whole.is_stacked and tensor.shape[:1] != (len(whole.parts),)
        ):
            return None
        parts: Members = {}
        for number, keys in enumerate(whole.parts):
            row = views.select(tensor, 0, number) if whole.is_stacked else tensor
            pieces = _pieces(row, [self._others[key][0].shape for key in keys])
            if pieces is None:
                return None
            for key, (text, piece) in zip(keys, pieces, strict=True):
                text = ", ".join(
                    filter(None, [f"index {number}" if whole.is_stacked else "", text])
                )
                parts[key] = item.after(Transform("part", text), piece)
        return parts


def _pieces(tensor: Tensor, shapes: list[tuple[int, ...]]) -> list[tuple[str, Tensor]] | None:
    if len(shapes) == 1:
        return [("", tensor)] if tensor.shape == shapes[0] else None
    for axis, extent in enumerate(tensor.shape):
        rest = {shape[:axis] + shape[axis + 1 :] for shape in (tensor.shape, *shapes)}
        if len(rest) == 1 and all(len(shape) == len(tensor.shape) for shape in shapes):
            edges = list(itertools.accumulate((shape[axis] for shape in shapes), initial=0))
            if edges[-1] == extent:
                return [
                    (f"{start}:{stop} of axis {axis}", views.narrow(tensor, axis, start, stop))
                    for start, stop in itertools.pairwise(edges)
                ]
    return None

"""Picks the way in which each value's pieces join: by a rule, by shape, or by content.

Content never decides for one value alone. Like values of all layers vote, so a layer that lacks
its all-reduce fails, and does not pass as a partial result.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from tensordiff._base import keys
from tensordiff._conventions.modules import fused_proportions
from tensordiff._model.calls import split_key
from tensordiff._options.config import Rule
from tensordiff._pairing.pairs import RuleBook
from tensordiff._tensor.tensor import Tensor

from .evidence import RELATED, Whole, are_alike
from .parts import Part, Scattered
from .ways import REPLICAS, SUM, Way


class Batch(NamedTuple):
    """How the parts share a batch."""

    sizes: dict[Part, int]
    rows: tuple[int, ...] = ()  # where each row of the whole batch lies, if not in its own place


class Chooser:
    def __init__(
        self, values: Sequence[Scattered], whole: Whole, rules: Sequence[Rule], batch: Batch | None
    ) -> None:
        """Without a `batch`, each part has all of the input, as in tensor parallelism."""
        self._values, self._whole, self._batch = values, whole, batch
        self._rules = RuleBook(rules)
        # Keys that share a tensor go on sharing one, and are read once.
        self.applied = cache(Way.applied)
        self._are_alike = cache(are_alike)
        calls = [(value, value.call) for value in values if value.call]
        self._layers = {call.name for _, call in calls if call.is_operation}
        self._given_everything = {
            call.name
            for value, call in calls
            if call.role == "input"
            and not (call.is_gradient or call.is_further_argument(value.key))
            if value.tensors and whole.namesake(value.key, value.tensors[0])
        }

    def ways(self) -> dict[str, Way]:
        """By key. A value whose pieces join in no way is left out."""
        groups: dict[object, list[Scattered]] = {}
        offers: dict[str, tuple[Way, ...]] = {}
        for value in self._values:
            if pieces := value.tensors:
                possible = {
                    way: tensor
                    for way in self._candidates(value)
                    if (tensor := self.applied(way, pieces)) is not None
                }
                fitting = [w for w, t in possible.items() if self._whole.namesake(value.key, t)]
                if ways := tuple(fitting or possible):
                    offers[value.key] = ways
                    groups.setdefault((self._pattern(value), ways), []).append(value)
        chosen: dict[str, Way] = {}
        for group in groups.values():
            way = self._elected(group, offers[group[0].key])
            chosen |= {value.key: way for value in group}
        return chosen

    def _pattern(self, value: Scattered) -> str:
        """The same in every layer and step. The layers of a Sequential are not alike."""
        call, rest = value.call, split_key(value.key).rest
        own = call.own_name if call and call.name in self._layers else ""
        return keys.DIGITS.sub("#", rest, count=1) + own

    def _candidates(self, value: Scattered) -> Iterator[Way]:
        fields: dict[str, Any] = {}
        for rule in self._rules.matching({value.key}):
            fields |= rule.fields
        if fields.get("shard_sum") or (self._batch and value.is_of_a_parameter):
            yield SUM
            return
        shape, given = value.tensors[0].shape, fields.get("shard_blocks")
        axes = [fields["shard_axis"]] if "shard_axis" in fields else range(len(shape))
        if "shard_axis" not in fields:
            if not (self._batch and value.is_gradient):
                yield REPLICAS
            if self._may_be_partial(value):
                yield SUM
        for axis in axes:
            if self._batch:
                yield Way("axis", axis, rows=self._batch.rows)
            elif given:
                yield Way("axis", axis, (1,) * given if isinstance(given, int) else tuple(given))
            else:
                yield Way("axis", axis)
                if axis == (0 if value.is_of_a_parameter else len(shape) - 1):
                    fused = fused_proportions(value.key, shape[axis]) if shape else ()
                    yield from (Way("axis", axis, blocks) for blocks in fused)

    def _may_be_partial(self, value: Scattered) -> bool:
        """Whether an all-reduce may still be to come."""
        call = value.call
        if self._batch:
            return value.is_gradient or value.tensors[0].size == 1
        if not value.tensors[0].element_type.inexact:
            return False
        if call is None:
            return True
        if call.role == "parameter":  # a weight that met all of its input has all of its gradient
            return call.name not in self._given_everything
        is_taken_by_a_layer = call.role == "input" and call.name in self._layers
        return call.is_gradient or not (call.is_result or is_taken_by_a_layer)

    def _elected(self, group: Sequence[Scattered], ways: Sequence[Way]) -> Way:
        if len(ways) == 1:
            return ways[0]
        votes = Counter(filter(None, (self._vote(value, ways) for value in group)))
        return max(ways, key=votes.__getitem__) if votes else self._likeliest(group[0], ways)

    def _vote(self, value: Scattered, ways: Sequence[Way]) -> Way | None:
        """None for a value that is far off in every way, as after a fault."""
        pieces = value.tensors
        if REPLICAS in ways and not self._batch and self._are_alike(pieces):
            return REPLICAS  # also if they add up: that is a mean in the place of a sum

        def distance(way: Way) -> float:
            tensors = pieces if way == REPLICAS else [self.applied(way, pieces)]
            return min(self._whole.nearest(value.key, t).distance for t in tensors if t)

        found = {way: distance(way) for way in ways}
        if self._batch and REPLICAS in ways and not self._are_alike(pieces):
            found[REPLICAS] = RELATED
        best = min(ways, key=found.__getitem__)
        return best if found[best] < RELATED else None

    def _likeliest(self, value: Scattered, ways: Sequence[Way]) -> Way:
        """Where content tells nothing, as when the two runs have other tokens in each step."""
        pieces, joins = value.tensors, [way for way in ways if way.kind == "axis"]
        joins = [way for way in joins if len(way.blocks) == 1] or joins
        if self._batch:
            size = self._batch.sizes.get(next(iter(value.items)))
            has_a_batch = pieces[0].shape[:1] == (size,) or not self._are_alike(pieces)
            return joins[0] if joins and has_a_batch else ways[0]
        whole = self._whole.tensors.get(split_key(value.key).rest)
        for way in reversed(joins):
            if self._adds_up(pieces, way.axis, whole):
                return way
        return SUM if SUM in ways else ways[0]

    def _adds_up(self, pieces: Sequence[Tensor], axis: int, whole: Tensor | None) -> bool:
        extent, rank = sum(piece.shape[axis] for piece in pieces), len(pieces[0].shape)
        if whole is None:
            return axis == rank - 1 and extent in self._whole.widths
        is_comparable = len(whole.shape) == rank or (axis == rank - 1 and bool(whole.shape))
        return is_comparable and whole.shape[axis - rank] == extent

"""Makes one item of each value's pieces, and says what could not be joined."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache

from tensordiff._base.phrases import counted, some
from tensordiff._model.calls import GRADIENT, split_key
from tensordiff._model.dump import Fault, Item, Leaf
from tensordiff._options.config import Rule
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._tensor.tensor import Tensor

from . import batches
from .choice import Batch, Chooser
from .evidence import Whole
from .origins import Origin, agree_with_each_other
from .parts import Scattered, names_of
from .ways import REPLICAS, Way, farthest, weighted


class Joining:
    def __init__(
        self,
        values: Sequence[Scattered],
        whole: Whole,
        rules: Sequence[Rule],
        noun: str,
        batch: Batch | None = None,
        factor: float = 1.0,
        beside: Sequence[Scattered] = (),
    ) -> None:
        """`noun` is the plural for the parts. `factor` is on each gradient of a shared batch.

        The values `beside` are consulted, and not joined.
        """
        self._whole, self._noun = whole, noun
        self._batch, self._factor = batch, factor
        self._chooser = Chooser(values, whole, rules, batch)
        self._ways = self._chooser.ways()
        self._farthest, self._weighted = cache(farthest), cache(weighted)
        self._agree = cache(agree_with_each_other)
        self._all = {value.key: value for value in (*values, *beside)}
        self._causes: list[Notice | None] = []
        self._means: dict[str, str] = {}  # how the scalars under a key add up, in every step
        self._misfits, self._unequal = list[str](), list[str]()
        self._counts: Counter[str] = Counter()
        self.origins: dict[str, Origin] = {}
        self.weights: list[Scattered] = []  # the gradients of losses, which went into those
        self.items = {value.key: self._item(value) for value in values}
        for gradient in self.weights:
            del self.items[gradient.key]

    def _item(self, value: Scattered) -> Item:
        leaves = [item.leaf for item in value.items.values()]
        if faults := [item for item in value.items.values() if isinstance(item.leaf, Fault)]:
            return value.as_item(faults[0].leaf, f"as {faults[0].key}")
        if not any(isinstance(leaf, Tensor) for leaf in leaves):
            wanted = self._whole.leaves.get(value.key, leaves[0])
            leaf: Leaf = next((leaf for leaf in leaves if leaf != wanted), leaves[0])
            return value.as_item(leaf, self._described(value, REPLICAS.text))
        if self._batch and batches.is_a_scalar(value, self._whole):
            return self._scalar(value, self._batch)
        if (way := self._ways.get(value.key)) is None:
            self._misfits.append(value.key)
            return value.as_item(leaves[0], f"only that of {names_of(list(value.items))[0]}")
        self._counts[way.kind] += 1
        tensor, how = self._joined(value, way), way.text
        if self._scales(value):
            how = "averaged" if way.kind == "sum" else f"{how} and divided by {1 / self._factor:g}"
        return value.as_item(tensor, self._described(value, how))

    def _described(self, value: Scattered, how: str) -> str:
        return f"{len(value.items)} {self._noun} {how}" if len(value.items) > 1 else "of one part"

    def _scales(self, value: Scattered) -> bool:
        return self._factor != 1 and value.is_gradient and value.tensors[0].element_type.inexact

    def _joined(self, value: Scattered, way: Way) -> Tensor:
        pieces = value.tensors
        tensor = self._chooser.applied(way, pieces)
        assert tensor
        if self._scales(value):
            terms = pieces if way.kind == "sum" else (tensor,)
            tensor = self._weighted(terms, (self._factor,) * len(terms))
        partner = self._whole.namesake(value.key, tensor)
        if way == REPLICAS and pieces[1:]:
            if partner is None and not self._agree(pieces):
                self._unequal.append(value.key)
                found = (self._whole.nearest(value.key, piece) for piece in pieces)
                partner = min(found, key=lambda each: each.distance).tensor
            tensor = self._farthest(pieces, partner) if partner else tensor
        names = names_of(list(value.items))
        self.origins[value.key] = Origin(self._noun, names, pieces, way, tensor, partner)
        return tensor

    def _scalar(self, value: Scattered, batch: Batch) -> Item:
        pieces, how = value.tensors, "weighted as in their backward passes"
        gradient = self._all.get(value.key + GRADIENT)
        weights = gradient and batches.weights_by_gradient(
            value, gradient, self._whole, self._factor
        )
        usual = batches.usual_weights(value, self._all, batch)

        def error(weights: Sequence[float]) -> float:
            return self._whole.nearest(value.key, weighted(pieces, weights)).distance

        if gradient and weights:
            self.weights.append(gradient)
            self._causes.append(batches.cause_in_a_loss(error, weights, usual, self._noun))
            return value.as_item(weighted(pieces, weights), self._described(value, how))
        best = min(usual, key=lambda how: error(usual[how]))
        how = self._means.setdefault(split_key(value.key).rest, best)
        how = how if how in usual else best
        return value.as_item(weighted(pieces, usual[how]), self._described(value, how))

    @property
    def summary(self) -> str:
        told = {"axis": "joined", "sum": "summed", "replicas": "checked as replicas"}
        if self._factor != 1:
            told["sum"] = "averaged"
        return ", ".join(
            f"{self._counts[kind]:,} {told[kind]}" for kind in told if self._counts[kind]
        )

    def notices(self) -> Iterator[Notice]:
        if keys := tuple(self._misfits):
            text = (
                f"the {self._noun} hold {some(keys)} in shapes or dtypes that do not join;"
                " record them alike, or exclude those keys"
            )
            label = f"{counted(len(keys), 'value')} not joined"
            yield Notice(Code.PARTS_DO_NOT_JOIN, text, keys=keys, label=label)
        if keys := tuple(self._unequal):
            text = (
                f"the {self._noun} differ in {some(keys)}, and the other run has no value of that"
                " name and shape to compare them with. If they are not meant to be replicas, give"
                " them a rule with shard_axis or shard_sum"
            )
            yield Notice(Code.PARTS_DO_NOT_JOIN, text, keys=keys, label="replicas differ")
        causes = [self._cause_in_the_first_gradient(), *self._causes] if self._batch else []
        yield from itertools.islice(filter(None, causes), 1)

    def _cause_in_the_first_gradient(self) -> Notice | None:
        for key, origin in self.origins.items():
            if key.endswith(GRADIENT) and origin.way.kind == "axis":
                partner = origin.partner or self._whole.nearest(key, origin.joined).tensor
                forward = self.origins.get(name := key.removesuffix(GRADIENT))
                if not (partner and forward):
                    return None
                error = self._whole.nearest(name, forward.joined).distance
                return batches.cause_in_a_gradient(origin, partner, error)
        return None

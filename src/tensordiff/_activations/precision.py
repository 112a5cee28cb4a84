"""The coarsest arithmetic that may have gone into each value of a run."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tensordiff._model.dump import Dump, Item
from tensordiff._model.pair import Pair
from tensordiff._tensor import dtypes
from tensordiff._tensor.dtypes import DType
from tensordiff._tensor.tensor import Tensor

_FLOAT32 = dtypes.named("float32")


def _coarsest(so_far: DType, items: Iterable[Item]) -> DType:
    """8-bit floats only store, so their rounding is not handed on."""
    for item in items:
        if isinstance(item.leaf, Tensor):
            kind = item.leaf.element_type
            if kind.inexact and kind.bits >= 16 and kind.eps > so_far.eps:
                so_far = kind
    return so_far


class Precisions:
    """Noise that is made in one dtype is carried on by later tensors of any other."""

    def __init__(self, pairs: Sequence[Pair], ordered: bool, actual: Dump) -> None:
        # Actual has an order of its own, and may have values that pair with nothing.
        in_actual, so_far = dict[str, DType](), _FLOAT32
        for key, item in actual.items.items() if actual.ordered else ():
            in_actual[key] = so_far = _coarsest(so_far, [item])
        self._by_key: dict[str, DType] = {}
        self.of_the_run = _FLOAT32
        for pair in pairs:
            items = [item for copy in pair.copies for item in copy.items]
            own = _coarsest(self.of_the_run if ordered else _FLOAT32, items)
            origins = pair.actual.origins if pair.actual else ()
            upstream = (in_actual.get(key, _FLOAT32) for key in origins)
            self._by_key[pair.key] = own = max([own, *upstream], key=lambda kind: kind.eps)
            if own.eps > self.of_the_run.eps:
                self.of_the_run = own

    def of(self, pair: Pair) -> DType:
        """Where the order is unknown, that is the pair's own."""
        return self._by_key[pair.key]

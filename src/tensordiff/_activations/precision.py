"""The coarsest arithmetic that may have gone into each value of a run.

It is known from a dtype, from what a recording says, from values that are all exact in a half
type, or from --precision. Noise that is made in one is carried on by later values of any other.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tensordiff._base.precisions import FLOAT32, PRECISIONS, Precision, coarsest
from tensordiff._model.dump import Dump, Item
from tensordiff._model.pair import Pair
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._scan.jobs import attempt
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import Tensor

_BFLOAT16, _FLOAT16 = PRECISIONS["bfloat16"], PRECISIONS["float16"]
_SAMPLED = 256  # elements at the start, in the middle and at the end
_FEWEST_DISTINCT = 24  # values, among which none is exact by chance


def _of_dtypes(items: Iterable[Item]) -> Iterator[Precision]:
    """8-bit floats only store, so their rounding is not handed on."""
    for item in items:
        if isinstance(item.leaf, Tensor) and item.leaf.element_type.inexact:
            if (kind := item.leaf.element_type).bits >= 16 and kind.eps > FLOAT32.eps:
                yield _BFLOAT16 if kind.eps > _FLOAT16.eps else _FLOAT16


def _in_the_order_of(dump: Dump) -> dict[str, Precision]:
    """A side has an order of its own, and may have values that pair with nothing."""
    found, so_far = {}, FLOAT32
    for key, item in dump.items.items() if dump.ordered else ():
        stated = PRECISIONS.get(dump.precisions.get(key, ""), FLOAT32)
        found[key] = so_far = coarsest(so_far, stated, *_of_dtypes([item]))
    return found


def _sample(tensor: Tensor) -> Array:
    count = min(tensor.size, _SAMPLED)
    starts = dict.fromkeys((0, (tensor.size - count) // 2, tensor.size - count))
    return np.concatenate([tensor.values(start, start + count) for start in starts])


def _exact_in(values: Array) -> Precision:
    """The coarsest type that holds them all. Whole numbers, such as pixels, show nothing."""
    with np.errstate(all="ignore"):
        fractions = values[np.isfinite(values) & (values != np.round(values))]
        singles = fractions.astype(np.float32)
        if len(np.unique(fractions)) < _FEWEST_DISTINCT or (singles != fractions).any():
            return FLOAT32
        if not (singles.view(np.uint32) & 0xFFFF).any():
            return _BFLOAT16
        return _FLOAT16 if (singles.astype(np.float16) == singles).all() else FLOAT32


def _hidden_by_a_wider_dtype(tensors: tuple[Tensor, Tensor]) -> Precision:
    """Equal values show nothing: a float32 run starts from a half-precision checkpoint too."""
    expected, actual = map(_sample, tensors)
    if np.array_equal(expected, actual, equal_nan=True):
        return FLOAT32
    return coarsest(_exact_in(expected), _exact_in(actual))


class Precisions:
    def __init__(
        self, pairs: Sequence[Pair], ordered: bool, dumps: Sequence[Dump], stated: str | None
    ) -> None:
        """`stated` is the user's word for the whole run, after which nothing is inferred."""
        in_order = [_in_the_order_of(dump) for dump in dumps]
        least = self.of_the_run = PRECISIONS[stated or "float32"]
        self._by_key: dict[str, Precision] = {}
        self._inferred: tuple[str, Precision] | None = None
        for pair in pairs:
            items = [item for copy in pair.copies for item in copy.items]
            upstream = (
                known.get(key, FLOAT32)
                for known, item in zip(in_order, (pair.expected, pair.actual), strict=True)
                for key in (item.origins if item else ())
            )
            own = coarsest(self.of_the_run if ordered else least, *_of_dtypes(items), *upstream)
            if stated is None and own.eps < _BFLOAT16.eps:
                own = self._with_what_values_show(pair, own)
            self._by_key[pair.key], self.of_the_run = own, coarsest(self.of_the_run, own)

    def _with_what_values_show(self, pair: Pair, known: Precision) -> Precision:
        tensors = pair.tensors
        if pair.set_aside or not (tensors and tensors[0].shape == tensors[1].shape):
            return known
        if any(t.element_type.kind != "float" or t.element_type.bits < 32 for t in tensors):
            return known
        found = attempt(_hidden_by_a_wider_dtype, tensors) if tensors[0].size else known
        if not isinstance(found, Precision) or found.eps <= known.eps:
            return known
        self._inferred = self._inferred or (pair.key, found)
        return found

    def of(self, pair: Pair) -> Precision:
        """Where the order is unknown, that is the pair's own."""
        return self._by_key[pair.key]

    def notices(self) -> Iterator[Notice]:
        if self._inferred:
            key, found = self._inferred
            text = (
                f"all of {key} is exact in {found.name}, so from there on the run gets that type's"
                " tolerance"
            )
            yield Notice(Code.INFERRED, text)

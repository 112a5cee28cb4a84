"""A matching as the pairs of a plan, and what the report must say of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterator

import numpy as np

from tensordiff._base.phrases import counted, some
from tensordiff._model.dump import Item, Transform
from tensordiff._model.pair import Pair
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._pairing.request import Request
from tensordiff._tensor import views
from tensordiff._tensor.tensor import Tensor

from .proposal import BY_PLACE, Matching, Runs
from .samples import Likeness
from .settle import Alignment
from .values import Value


class Layouts:
    """Actual's values in the shapes of their partners.

    Each is made once, so that a pair that is judged again is known by its tensors.
    """

    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        self._made: dict[Likeness, Tensor] = {}

    def item(self, pair: Likeness, value: Value) -> Item:
        """`value` is the pair's value of actual, or a copy of it."""
        if pair not in self._made:
            self._made[pair] = self._rearranged(pair)
        tensor, texts = self._made[pair], []
        if pair.distance == BY_PLACE and not self._runs.has_same_name(pair):
            texts.append("paired by position")
        if pair.is_turned or tensor.shape != value.tensor.shape:
            how = "permuted" if pair.is_turned else "reshaped"
            texts.append(f"{how} from {list(value.tensor.shape)}")
        if not texts:
            return value.item._replace(leaf=tensor)
        step = Transform("permuted" if pair.is_turned else "inferred axes", ", ".join(texts))
        return value.item.after(step, tensor)

    def _rearranged(self, pair: Likeness) -> Tensor:
        tensor = self._runs.actual[pair.actual].tensor
        shape = self._runs.expected[pair.expected].tensor.shape
        if pair.actual_axes:
            tensor = views.permute(tensor, pair.actual_axes)
        elif pair.expected_axes:
            tensor = views.reshape(tensor, [shape[axis] for axis in pair.expected_axes])
            tensor = views.permute(tensor, np.argsort(pair.expected_axes).tolist())
        return tensor if tensor.shape == shape else views.reshape(tensor, shape)


def pairs_of_expected(
    matching: Matching, layouts: Layouts, required: Container[int] = ()
) -> Iterator[Pair]:
    """One for each value of the reference, in its order. Copies share their original's partner."""
    expected, actual = matching.runs.expected, matching.runs.actual
    uncounted_copies = Counter(actual.originals)
    named = {value.key: at for at, value in enumerate(actual.values)}
    for at, value in enumerate(expected.values):
        original = expected.originals[at]
        # A copy gets the very tensor of its original, so that the two are read once.
        item = value.item._replace(leaf=expected[original].tensor)
        pair = value.by_name._replace(key=value.key, expected=item, actual=None)
        if (likeness := matching.pairs.get(original)) is None:
            yield pair.as_required() if at in required else pair
            continue
        # Among the partner's copies, the report shows the one of the same name.
        shown = named.get(value.key, likeness.actual)
        if actual.originals[shown] != likeness.actual:
            shown = likeness.actual
        size, copies = value.tensor.size, uncounted_copies.pop(likeness.actual, 0)
        yield pair._replace(
            actual=layouts.item(likeness, actual[shown]), stands_for=(size, size * copies)
        )


def pairs_of_actual(matching: Matching) -> Iterator[Pair]:
    """One for each value that only actual has."""
    runs, taken = matching.runs, matching.taken
    names = {value.key for value in runs.expected.values}
    for at in runs.actual.samples:
        if at not in taken:
            value = runs.actual[at]
            key = f"{value.key} (actual)" if value.key in names else value.key
            yield value.by_name._replace(key=key, expected=None, actual=value.item)


def notices_of(alignment: Alignment, request: Request) -> Iterator[Notice]:
    runs, pairs = alignment.matching
    expected, actual = runs.expected, runs.actual
    if copied := {original for at, original in enumerate(actual.originals) if original != at}:
        groups = (
            value.item
            for value, first in zip(actual.values, actual.originals, strict=True)
            if first in copied
        )
        count = len(actual) - len(actual.samples)
        yield Notice(
            Code.COPY, "copies in actual", count=count, settles=request.actual.things_in(groups)
        )
    if turned := [expected[pair.expected].key for pair in pairs.values() if pair.is_turned]:
        text = f"--align reordered the axes of {counted(len(turned), 'value')}: {some(turned, 2)}"
        yield Notice(Code.PAIRED, text)
    if names := [expected[at].key for at in alignment.dismissed]:
        yield Notice(
            Code.INFERRED,
            "these differ from their partners in actual, but everything computed from them"
            f" agrees, so the port probably just splits its steps differently: {some(names, 2)}",
        )
    if names := _lone_just_before_the_failure(alignment):
        text = (
            "between the last pair that agrees and the first that differs, actual has"
            f" {some(names, 2)}"
        )
        yield Notice(Code.NOTE, text)


def _lone_just_before_the_failure(alignment: Alignment) -> list[str]:
    """The keys of actual's values in which the fault may have begun."""
    runs, pairs = alignment.matching
    first = pairs.get(alignment.first_failure or -1)
    if first is None or first.distance == BY_PLACE:
        return []
    gap = alignment.anchors.gap(first.expected)
    if first.actual not in gap:
        return []
    before = set(range(gap.start, first.actual)) & runs.actual.distinctive
    return [runs.actual[at].key for at in sorted(before - alignment.matching.taken)]

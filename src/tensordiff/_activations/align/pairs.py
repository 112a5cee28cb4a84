"""An alignment as the pairs of a plan, and what the report must say of it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from tensordiff._base.phrases import counted, some
from tensordiff._model.dump import Item, Transform
from tensordiff._model.pair import Pair
from tensordiff._outcome.notices import Caution, Discrepancy, LeftOut, Notice
from tensordiff._tensor import views
from tensordiff._tensor.boxes import Shape

from .alignment import Alignment
from .samples import Likeness
from .values import Value


def _laid_out(value: Value, likeness: Likeness, shape: Shape, is_namesake: bool) -> Item:
    """Actual's value in the shape of expected's."""
    tensor, axes = value.tensor, likeness.actual_axes or likeness.expected_axes
    if likeness.actual_axes:
        tensor = views.permute(tensor, axes)
    elif axes:
        tensor = views.reshape(tensor, [shape[axis] for axis in axes])
        tensor = views.permute(tensor, np.argsort(axes).tolist())
    texts = ["paired by its place"] if math.isinf(likeness.distance) and not is_namesake else []
    if axes or tensor.shape != shape:
        texts.append(f"{'permuted' if axes else 'reshaped'} from {list(value.tensor.shape)}")
    if not texts:
        return value.item
    tensor = tensor if tensor.shape == shape else views.reshape(tensor, shape)
    return value.item.after(Transform("inferred axes", ", ".join(texts)), tensor)


def expected_pairs(alignment: Alignment) -> Iterator[Pair]:
    """One for each value of the reference, in its order. Copies share their original's partner."""
    unclaimed = Counter(alignment.theirs.originals)
    named = {value.key: at for at, value in enumerate(alignment.actual)}
    for at, value in enumerate(alignment.expected):
        pair = value.by_name._replace(key=value.key, expected=value.item, actual=None)
        if likeness := alignment.pairs.get(alignment.ours.originals[at]):
            theirs = named.get(value.key, likeness.actual)
            if alignment.theirs.originals[theirs] != likeness.actual:
                theirs = likeness.actual
            size = value.tensor.size
            yield pair._replace(
                actual=_laid_out(
                    alignment.actual[theirs],
                    likeness,
                    value.tensor.shape,
                    likeness[1:3] in alignment.namesakes,
                ),
                stands_for=(size, size * unclaimed.pop(likeness.actual, 0)),
            )
        else:
            yield pair.as_required() if at in alignment.required else pair


def actual_pairs(alignment: Alignment) -> Iterator[Pair]:
    """One for each value that only actual has."""
    keys, taken = {value.key for value in alignment.expected}, alignment.taken
    for at in alignment.theirs.samples:
        if at not in taken:
            value = alignment.actual[at]
            key = f"{value.key} (actual)" if value.key in keys else value.key
            yield value.by_name._replace(key=key, expected=None, actual=value.item)


def notices(alignment: Alignment) -> Iterator[Notice]:
    expected, actual = alignment.expected, alignment.actual
    pairs = alignment.pairs.values()
    if repeated := len(actual) - len(alignment.theirs.samples):
        yield LeftOut("copies in actual", repeated)
    if turned := [expected[p.expected].key for p in pairs if p.is_turned]:
        yield Caution(
            f"--align reordered the axes of {counted(len(turned), 'value')}: {some(turned, 2)}"
        )
    if names := [expected[at].key for at in alignment.dismissed]:
        yield Caution(
            "taken for other quantities than the values of actual that look or are named alike,"
            f" since what follows agrees: {some(names, 2)}"
        )
    first = alignment.pairs.get(alignment.first_failure or -1)
    if (
        first
        and first.distance < math.inf
        and first.actual in (gap := alignment.anchors.gap(first.expected))
    ):
        before = sorted(
            set(range(gap.start, first.actual)) & alignment.theirs.telling - alignment.taken
        )
        if before:
            names = [actual[at].key for at in before]
            yield Caution(
                f"between the last good pair and the first bad one, actual has {some(names, 2)}"
            )
    for end in alignment.unreached:
        copies = zip(expected, alignment.ours.originals, strict=True)
        key = [value.key for value, original in copies if original == end][-1]
        text = f"all that actual returns agrees, but nothing in it stands for {key}"
        yield Discrepancy(text, label="a result of expected is not in actual")
    last = max(alignment.taken, default=len(actual))
    later = [actual[at].key for at in sorted(alignment.theirs.telling) if at > last]
    if later and not alignment.required:
        yield Caution(
            f"actual goes on past the last pair, and that is not judged: {some(later, 2)}"
        )

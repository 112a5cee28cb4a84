"""Tries values of the reference in place of a line's results, to see whether that ends the fault."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from .counterparts import error
from .frames import Line
from .log import Value
from .trail import Trail, lines_of

_MOST_TRIALS = 64  # for one line. In a copy of the reference's code, the first few succeed.
_MOST_AXES_PERMUTED = 5


class Patch(NamedTuple):
    partner: Value  # the reference's
    tensor: torch.Tensor  # the same, in the layout of the value that it replaces


Mend = dict[Value, Patch]


class Trails(NamedTuple):
    expected: Trail
    actual: Trail
    tolerance: float

    def gives(self, mend: Mend, value: Value, wanted: torch.Tensor) -> bool:
        found = self.actual.redone({old: new.tensor for old, new in mend.items()}, value)
        return found is not None and error(wanted, found) <= self.tolerance

    def is_mended_by(self, mend: Mend) -> bool:
        return self.gives(mend, self.actual.end, self.expected.end.tensor)


def mend_of(line: Line, trails: Trails) -> Mend | None:
    """The values that the line should have made, if the reference has them."""
    results = trails.actual.results_of(line)
    if not results:
        return None
    trials = itertools.chain(_from_one_line(results, trails), _from_anywhere(results, trails))
    return next(filter(trails.is_mended_by, itertools.islice(trials, _MOST_TRIALS)), None)


def _from_one_line(results: list[Value], trails: Trails) -> Iterator[Mend]:
    """For a line with many results, as in a loop: those of a line that has as many, in order."""
    in_expected = trails.actual.other_side
    for line in lines_of(trails.expected.steps) if len(results) > 1 else ():
        partners = trails.expected.results_of(line)
        if len(partners) == len(results):
            pairs = list(zip(results, partners, strict=True))
            # Results that all have counterparts can only be wrong in their layout.
            if not all(map(in_expected.has_content_of, results)) or all(
                partner in in_expected.relatives(result) for result, partner in pairs
            ):
                yield {result: Patch(partner, partner.tensor) for result, partner in pairs}


def _from_anywhere(results: list[Value], trails: Trails) -> Iterator[Mend]:
    in_expected = trails.actual.other_side
    if wrong := [value for value in results if not in_expected.has_content_of(value)]:
        # The trail comes first. What lies before it mends a line that is one too many.
        before = (value for step in reversed(trails.expected.steps) for value in step.reads)
        on_trail = [value for value in trails.expected.run.values if value in trails.expected.values]
        partners = list(dict.fromkeys((*on_trail, *before)))
        choices = [[*fitted(value, partners), *_broadcast(value, on_trail)] for value in wrong]
    else:
        wrong = results
        choices = [fitted(value, in_expected.relatives(value)) for value in wrong]
    for patches in itertools.product(*choices):
        yield dict(zip(wrong, patches, strict=True))


def fitted(value: Value, partners: Iterable[Value]) -> list[Patch]:
    """The partners that have the value's shape, then those that can be given it. Each once."""
    shape = value.tensor.shape
    alike = [p for p in partners if p.tensor.numel() == shape.numel() and _is_same_kind(p, value)]
    patches = [Patch(p, p.tensor) for p in alike if p.tensor.shape == shape]
    others = [p for p in alike if p.tensor.shape != shape]
    patches += [Patch(p, each) for p in others for each in _permuted(p.tensor, shape)]
    patches += [Patch(p, p.tensor.reshape(shape)) for p in others]
    distinct: list[Patch] = []
    for partner, tensor in patches[: 4 * _MOST_TRIALS]:
        tensor = tensor.to(value.tensor)
        if not any(torch.equal(tensor, earlier.tensor) for earlier in distinct):
            distinct.append(Patch(partner, tensor))
    return distinct


def _permuted(tensor: torch.Tensor, shape: torch.Size) -> Iterator[torch.Tensor]:
    tensor, lengths = tensor.squeeze(), [length for length in shape if length != 1]
    if tensor.ndim <= _MOST_AXES_PERMUTED and sorted(tensor.shape) == sorted(lengths):
        for order in itertools.permutations(range(tensor.ndim)):
            if [tensor.shape[axis] for axis in order] == lengths:
                yield tensor.permute(order).reshape(shape)


def _broadcast(value: Value, partners: Iterable[Value]) -> Iterator[Patch]:
    """A reduction over the wrong axis has another shape, which later steps take all the same."""
    for partner in partners:
        shape = partner.tensor.shape
        is_other = shape != value.tensor.shape and len(shape) == value.tensor.ndim
        if is_other and 1 in shape and _is_same_kind(partner, value):
            yield Patch(partner, partner.tensor.to(value.tensor))


def _is_same_kind(one: Value, other: Value) -> bool:
    dtypes = one.tensor.dtype, other.tensor.dtype
    return len({(dtype.is_floating_point, dtype.is_complex) for dtype in dtypes}) == 1

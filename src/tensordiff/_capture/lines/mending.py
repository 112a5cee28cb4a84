"""Tries values of the reference in place of a line's results, to see if that ends the fault."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from .counterparts import error
from .frames import Line
from .log import CALL, Value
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
    # Of a line that writes to a slice, the reference may have the slice or the whole tensor.
    ways = (tuple(trails.actual.results_of(line, as_whole)) for as_whole in (False, True))
    for results in map(list, filter(None, dict.fromkeys(ways))):
        trials = itertools.chain(_from_one_line(results, trails), _from_anywhere(results, trails))
        if mend := next(filter(trails.is_mended_by, itertools.islice(trials, _MOST_TRIALS)), None):
            return mend
    return None


def _from_one_line(results: list[Value], trails: Trails) -> Iterator[Mend]:
    """For a line with many results, as in a loop: those of a line that has as many, in order."""
    in_expected = trails.actual.other_side
    for line in lines_of(trails.expected.steps) if len(results) > 1 else ():
        partners = trails.expected.results_of(line)
        if len(partners) == len(results):
            pairs = list(zip(results, partners, strict=True))
            # As for a single result, a sound view must not take the blame for a later step.
            if not all(map(in_expected.has_content_of, results)) or all(
                partner in in_expected.relatives(result) or _made_alike(result, [partner])
                for result, partner in pairs
            ):
                yield {result: Patch(partner, partner.tensor) for result, partner in pairs}


def _from_anywhere(results: list[Value], trails: Trails) -> Iterator[Mend]:
    in_expected = trails.actual.other_side
    on_trail = [value for step in trails.expected.steps for value in step.results]
    if wrong := [value for value in results if not in_expected.has_content_of(value)]:
        # The trail comes first. What lies before it mends a line that is one too many.
        before = (value for step in reversed(trails.expected.steps) for value in step.reads)
        partners = list(dict.fromkeys((*on_trail, *before)))
        choices = [[*fitted(value, partners), *_broadcast(value, on_trail)] for value in wrong]
    else:
        # A sound view must not take the blame for a later step, so new content needs a like step.
        wrong = results
        choices = [
            fitted(value, [*in_expected.relatives(value), *_made_alike(value, on_trail)])
            for value in wrong
        ]
    for patches in itertools.product(*choices):
        yield dict(zip(wrong, patches, strict=True))


def _made_alike(value: Value, partners: Iterable[Value]) -> list[Value]:
    def kind(each: Value) -> object:
        """What a child was given and what it returned are both of a call."""
        return each.step and (each.step.name, each.step.function is None)

    return [partner for partner in partners if kind(partner) == kind(value)]


def fitted(value: Value, partners: Iterable[Value]) -> list[Patch]:
    """The partners that have the value's shape, then the others, as they are and in that shape."""
    shape = value.tensor.shape
    alike = [p for p in partners if p.tensor.numel() == shape.numel()]
    if value.step and value.step.name == CALL:  # of equal values, the one that is passed on too
        alike = [*_made_alike(value, alike), *alike]
    patches = [Patch(p, p.tensor) for p in alike if p.tensor.shape == shape]
    others = [p for p in alike if p.tensor.shape != shape]
    patches += [Patch(p, p.tensor) for p in others]
    patches += [Patch(p, each) for p in others for each in _permuted(p.tensor, shape)]
    patches += [Patch(p, p.tensor.reshape(shape)) for p in others]
    distinct: list[Patch] = []
    for partner, tensor in patches[: 4 * _MOST_TRIALS]:
        tensor = tensor.to(value.tensor.device)
        if not any(is_equal(tensor, earlier.tensor) for earlier in distinct):
            distinct.append(Patch(partner, tensor))
    return distinct


def is_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.dtype == other.dtype and torch.equal(one, other)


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
        if is_other and 1 in shape and partner.tensor.dtype == value.tensor.dtype:
            yield Patch(partner, partner.tensor.to(value.tensor.device))

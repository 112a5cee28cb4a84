"""Finds a value of one run among those of the other, by its content."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import cache

import torch

from .log import Value

# Masks are filled with -1e4, the dtype's least number or -inf, and all mean the same.
_FILL = -1e4
_NOT_FINITE = 1e30  # stands for infinity, and twice that for NaN
# Values whose mean sizes differ by this many tolerances are not compared element by element.
_SCREEN = 20


def _numbers(tensor: torch.Tensor) -> torch.Tensor:
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return tensor.flatten().float().nan_to_num(2 * _NOT_FINITE, _NOT_FINITE).clamp(min=_FILL)


def _mean_size(numbers: torch.Tensor) -> float:
    is_ordinary = (numbers > _FILL) & (numbers < _NOT_FINITE)
    return float(numbers.abs().where(is_ordinary, 0).sum() / is_ordinary.sum().clamp(min=1))


def error(expected: torch.Tensor, actual: torch.Tensor, in_any_order: bool = False) -> float:
    """The root mean square of the elements' errors, each against its own size plus the mean one."""
    is_comparable = in_any_order or expected.shape == actual.shape
    wanted, found = _numbers(expected), _numbers(actual).to(expected.device)
    if not is_comparable or wanted.shape != found.shape:
        return float("inf")
    if in_any_order:
        wanted, found = wanted.sort().values, found.sort().values
    sizes = (wanted.abs() + _mean_size(wanted)).clamp(min=torch.finfo(torch.float32).tiny)
    errors = ((found - wanted).abs() / sizes).clamp(max=1e6)
    return float(errors.square().mean().sqrt()) if errors.numel() else 0.0


class Counterparts:
    """The values of one run. A twin has the same shape and order; a relative, the same elements."""

    def __init__(self, values: Iterable[Value], tolerance: float) -> None:
        self._tolerance = tolerance
        self._by_count: dict[int, list[Value]] = defaultdict(list)
        for value in values:
            self._by_count[value.tensor.numel()].append(value)
        self._size = cache(lambda value: _mean_size(_numbers(value.tensor)))
        self.twins = cache(lambda value: self._like(value, in_any_order=False))
        self.relatives = cache(lambda value: self._like(value, in_any_order=True))

    def has_content_of(self, value: Value) -> bool:
        return bool(self.twins(value) or self.relatives(value))

    def _like(self, value: Value, in_any_order: bool) -> list[Value]:
        return [
            other
            for other in self._by_count[value.tensor.numel()]
            if (in_any_order or other.tensor.shape == value.tensor.shape)
            and abs(self._size(other) - self._size(value))
            <= _SCREEN * self._tolerance * self._size(value)
            and error(other.tensor, value.tensor, in_any_order) <= self._tolerance
            and not _is_by_chance(value, other)
        ]


def _is_by_chance(value: Value, other: Value) -> bool:
    """A wrong operand can give all zeros, and some unrelated tensor holds those too."""
    steps, numbers = (value.original.step, other.original.step), value.tensor.flatten()
    if not (steps[0] and steps[0].reads and steps[0].function) or len(numbers) < 2:
        return False
    return not (steps[1] and steps[1].name == steps[0].name) and bool((numbers == numbers[0]).all())

"""Follows a lazy tensor back through its views, and builds the same views over other tensors."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator

import numpy as np

from .boxes import Shape
from .dtypes import Array, encoded
from .tensor import ArrayTensor, Tensor
from .views import BoxedTensor, Mapped, Mosaic, Reordered, View


class ChannelScaled(BoxedTensor):
    """`(base + offset) * factors - offset`, with a factor for each index of some axes."""

    def __init__(self, base: Tensor, factors: dict[int, Array], offset: float = 0.0) -> None:
        super().__init__(base.shape, base.element_type)
        self.seek_cost, self.scattered, self.grid = base.seek_cost, base.scattered, base.grid
        self.base, self.factors, self._offset = base, factors, offset

    def read_box(self, first: Shape, extents: Shape) -> Array:
        stored = self.base.read_box(first, extents)
        values = self.base.element_type.decode(stored).astype(np.float64) + self._offset
        for axis, factors in self.factors.items():
            part = factors[first[axis] : first[axis] + extents[axis]]
            values *= part.reshape(-1, *[1] * (len(extents) - 1 - axis))
        with np.errstate(all="ignore"):
            return encoded(values - self._offset, self.element_type)


def inputs_of(tensor: Tensor) -> list[Tensor]:
    """What it rearranges, joins or maps element by element. Any other tensor has no inputs."""
    if isinstance(tensor, Mosaic):
        return [piece for _, piece in tensor.pieces]
    if isinstance(tensor, Mapped):
        return [tensor.base] if len(tensor._inputs) == 1 else []
    return [tensor.base] if isinstance(tensor, View | Reordered | ChannelScaled) else []


def changes_values(tensor: Tensor) -> bool:
    return isinstance(tensor, Mapped | ChannelScaled)


def sources_of(tensor: Tensor, gain: float = 1.0) -> Iterator[tuple[Tensor, float]]:
    """The tensors that it is made of, each with the most by which its values are multiplied."""
    if not (inputs := inputs_of(tensor)):
        yield tensor, gain
    for each in inputs:
        yield from sources_of(each, gain * _gain_of(tensor))


def _gain_of(tensor: Tensor) -> float:
    if isinstance(tensor, ChannelScaled):
        return float(np.prod([factors.max() for factors in tensor.factors.values()]))
    if isinstance(tensor, Mapped) and (element := tensor.base.element_type).kind == "float":
        ends = tensor.element_type.decode(tensor._function(encoded(np.array([0.0, 1.0]), element)))
        return abs(float(ends[1]) - float(ends[0]))
    return 1.0


def with_inputs(tensor: Tensor, inputs: list[Tensor]) -> Tensor:
    """The same step over other tensors of the same shapes. A map needs the same types too."""
    assert isinstance(tensor, View | Reordered | Mosaic | Mapped | ChannelScaled)
    twin = copy.copy(tensor)
    twin.base = inputs[0]
    if isinstance(twin, Mapped):
        twin._inputs = tuple(inputs)
        return twin
    twin.element_type = inputs[0].element_type
    if isinstance(twin, Mosaic):
        twin.pieces = [(at, new) for (at, _), new in zip(twin.pieces, inputs, strict=True)]
    return twin


def rebuilt(
    tensor: Tensor, stand_in: Callable[[Tensor], Tensor], only_moves: bool = False
) -> Tensor:
    """With each source replaced by its stand-in. `only_moves` skips steps that change values."""
    inputs = [rebuilt(each, stand_in, only_moves) for each in inputs_of(tensor)]
    if not inputs:
        return stand_in(tensor)
    return inputs[0] if only_moves and changes_values(tensor) else with_inputs(tensor, inputs)


def constant(shape: Shape, value: Array) -> Tensor:
    """`value` holds one element."""
    return View(ArrayTensor(value.reshape(1)), shape, (0,) * len(shape), 0)

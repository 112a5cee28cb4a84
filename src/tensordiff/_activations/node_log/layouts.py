"""The forms in which a node of llama.cpp may hold a value of the reference."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from tensordiff._activations.align.matrices import Places
from tensordiff._tensor import views
from tensordiff._tensor.boxes import Shape
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.logged import LoggedNode
from tensordiff._tensor.tensor import Tensor


class Layout(NamedTuple):
    shape: Shape  # of the node
    last_token_only: bool = False
    heads_swapped: bool = False  # torch has heads before tokens, and llama.cpp after them
    interleaved_heads: int = 0  # the size of a head whose two halves lie side by side

    @property
    def texts(self) -> list[str]:
        named = (
            ("its last token", self.last_token_only),
            ("heads after tokens", self.heads_swapped),
            ("interleaved", self.interleaved_heads),
        )
        return [text for text, holds in named if holds]

    def of(self, value: Tensor) -> Tensor:
        """The reference's value as the node would hold it."""
        if self.last_token_only:
            width = math.prod(self.shape)
            flat = views.reshape(value, (value.size,))
            value = views.narrow(flat, 0, value.size - width, value.size)
        if self.heads_swapped:
            value = views.permute(views.reshape(value, value.shape[-3:]), (1, 0, 2))
        value = views.reshape(value, self.shape)
        if size := self.interleaved_heads:
            order = np.arange(self.shape[-1]).reshape(-1, 2, size // 2).swapaxes(1, 2).ravel()
            value = views.Reordered(value, len(self.shape) - 1, order)
        return value

    def corners_in(self, shape: Shape, node: LoggedNode) -> Array:
        """Where the elements that the log prints lie in a value of that shape."""
        places = self.of(Places(shape, "int64"))
        shown = np.ix_(*map(node.shown_along, range(len(node.shape))))
        return places.take(np.ravel_multi_index(shown, node.shape).ravel())


def layouts_of(value: Shape, node: Shape, head_sizes: Collection[int]) -> Iterator[Layout]:
    """The plainest first."""
    size = math.prod(value)
    if size == math.prod(node):
        yield Layout(node)
        if len(value) == 4 and value[0] == 1 and (value[2], value[1], value[3]) == node:
            yield Layout(node, heads_swapped=True)
        fitting = (each for each in head_sizes if node[-1] % each == 0 and each % 2 == 0)
        yield from (Layout(node, interleaved_heads=each) for each in fitting)
    elif node == value[-1:] and math.prod(value[:-2]) == 1:
        yield Layout(node, last_token_only=True)

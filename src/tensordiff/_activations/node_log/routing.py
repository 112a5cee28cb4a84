"""A mixture of experts may send a token elsewhere after a near tie, which is no fault."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from tensordiff._conventions import llama_cpp

from .judging import Measured, Ruled
from .matching import Node

_NEAR = 4.0  # factor over the largest error that the router's printed scores show


def near_tie_before(failing: Node, ruled: Ruled, measured: Sequence[Measured]) -> Node | None:
    """The router that has one. It explains a few rows that are off, and no weight's own fault."""
    are_most_rows_off = ruled.drift.error > ruled.drift.limit and len(failing.tensor.shape) > 1
    if failing.has_weights or are_most_rows_off:
        return None
    for each in measured:
        if each.node.place < failing.place and each.node.is_a_product and each.reference:
            if (chosen := _experts_chosen_from(each.node)) and _has_a_near_tie(each, chosen):
                return each.node
    return None


def _experts_chosen_from(router: Node) -> int | None:
    """llama.cpp sorts the scores of all experts, and then takes a view of the first few."""
    following = itertools.takewhile(lambda node: not node.is_a_product, router.successors())
    for node in following:
        source = node.source
        if source and source.tensor.operation.operator == llama_cpp.SORTING:
            is_a_choice = node.tensor.shape[-1] < source.tensor.shape[-1] == router.tensor.shape[-1]
            return node.tensor.shape[-1] if is_a_choice else None
    return None


def _has_a_near_tie(router: Measured, chosen: int) -> bool:
    tensor = router.reference
    assert tensor
    scores = tensor.values(0, tensor.size).reshape(-1, tensor.shape[-1])
    ranked = -np.sort(-scores, axis=1)
    noise = router.errors.worst_row * np.sqrt(np.square(scores).mean(axis=1))
    return bool((ranked[:, chosen - 1] - ranked[:, chosen] <= _NEAR * noise).any())

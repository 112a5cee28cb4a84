"""Tensors that know more than their values: their training steps, tokens, or place in a graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .dtypes import Array
from .printed import Digits, Gap, PrintedTensor
from .tensor import ArrayTensor


class Series(PrintedTensor):
    """One metric of a training run. The steps rise, and one may repeat after a restart."""

    def __init__(self, steps: Array, values: Array, digits: Digits, unit: str) -> None:
        super().__init__(values, digits)
        self.steps, self.unit = steps, unit


class Steps(ArrayTensor):
    """The steps of series once more, for whatever sees only values, as a fingerprint does."""


class Token(NamedTuple):
    spelling: bytes
    id: int | None = None

    @property
    def text(self) -> str:
        return self.spelling.decode(errors="backslashreplace")


class Position(NamedTuple):
    """What a server says of one token that it gave."""

    token: Token
    logprob: float | None  # None for the first token of a prompt
    top: Sequence[tuple[Token, float]] = ()


class Completion(PrintedTensor):
    """Its values are the log-probabilities of the tokens that were given."""

    def __init__(self, positions: Sequence[Position], prompt_tokens: object = None) -> None:
        super().__init__(np.array([each.logprob or 0.0 for each in positions], np.float64))
        self.positions, self.prompt_tokens = positions, prompt_tokens


class Operation(NamedTuple):
    """The line with which llama.cpp introduces a node of its graph."""

    name: str
    operator: str
    sources: tuple[str, ...]


class LoggedNode(PrintedTensor):
    """The corners of a node. `total` is the sum of all its elements, if the log has that."""

    def __init__(
        self, corners: Array, gaps: dict[int, Gap], operation: Operation, total: float | None
    ) -> None:
        super().__init__(corners, Digits(decimals=4), gaps=gaps)
        self.operation, self.total = operation, total

"""The gradient of a bias is a sum over the tokens, and its terms may cancel, even to exactly 0."""

from __future__ import annotations

import math

from tensordiff._model.pair import Pair

from .rows import RowErrors


class GradientSums:
    """Such a sum carries the rounding of its terms, however small it is itself."""

    def __init__(self) -> None:
        self._root_of_squares: dict[str, float] = {}  # of each module's output gradient

    def note(self, pair: Pair, root_mean_square: float) -> None:
        call = pair.call
        if pair.tensors and call and call.is_gradient and call.role == "output":
            self._root_of_squares[call.name] = root_mean_square * math.sqrt(pair.tensors[0].size)

    def against_its_terms(self, pair: Pair, errors: RowErrors) -> RowErrors:
        """A bias gradient's errors, relative to what its terms would add up to by chance."""
        call = pair.call
        if not (
            pair.tensors and call and call.role == "parameter" and pair.key.endswith("bias.grad")
        ):
            return errors
        by_chance = self._root_of_squares.get(call.name, 0.0) / math.sqrt(pair.tensors[0].size)
        if not 0 < errors.size < by_chance:
            return errors
        share = errors.size / by_chance
        gain = 1 + share * (errors.gain - 1)
        return errors._replace(median=share * errors.median, worst=share * errors.worst, gain=gain)

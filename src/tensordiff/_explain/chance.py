"""Whether a claim that fits could have fitted by luck.

Few, repeated or nearly equal values fit many claims: any two masks are alike somewhere, and any
two normal vectors are alike once sorted. So a fit is weighed in bits, as -log2 of the chance that
an unrelated tensor of such values would fit too. benchmarks/causes.py measures the outcome.
"""

from __future__ import annotations

import math

import numpy as np

from tensordiff._base.records import NamedTuple
from tensordiff._pairing.infer.content import sample
from tensordiff._tensor import dtypes
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import Tensor

# One in 65,000 for each claim. A pair is held against some dozens, and may get one in a thousand.
ENOUGH_BITS = 16.0
# The median error over the median deviation. Unrelated values have 1.4, and 2-bit codes 0.4.
_MOST_TYPICAL_ERROR = 0.6
_FEWEST_FOR_A_MEDIAN = 16
# A value that fills this share of a tensor is padding or a mask's, and agrees by design.
_SHARE_OF_A_FILLER = 1 / 8
_LEAST_CHANCE = 2.0**-24  # that one value matches


class Samples(NamedTuple):
    """Values from the same few places of two tensors of one shape."""

    expected: Array
    actual: Array
    eps: float  # of the coarser type

    @classmethod
    def of(cls, expected: Tensor, actual: Tensor) -> Samples:
        of_expected, of_actual = sample(expected), sample(actual)
        if of_expected is None or of_actual is None:
            of_expected = of_actual = np.zeros(1)
        eps = dtypes.coarser(expected.element_type, actual.element_type).eps
        return cls(of_expected, of_actual, eps)

    @property
    def errors(self) -> Array:
        return np.asarray(np.abs(self.actual - self.expected))

    @property
    def is_constant(self) -> bool:
        return bool(self.expected.min() == self.expected.max())

    @property
    def is_filler(self) -> Array:
        """For each value, whether it is a zero or is repeated all over the tensor."""
        _, inverse, counts = np.unique(self.expected, return_inverse=True, return_counts=True)
        if len(counts) < 3:  # a mask
            return np.ones(len(inverse), bool)
        is_common = counts > max(1, _SHARE_OF_A_FILLER * len(self.expected))
        return np.asarray(is_common[inverse] | (self.expected == 0))

    @property
    def resolutions(self) -> Array:
        """How closely the values were matched; never closer than its type can tell."""
        are_whole = (self.expected == self.expected.round()).all()
        steps = np.maximum(self.eps * np.abs(self.expected), 0.5 if are_whole else 0.0)
        return np.asarray(np.maximum(self.errors.max(), steps))

    def chances(self) -> Array:
        """For each value, the chance that another of the tensor's would match it as closely."""
        values, resolutions = self.expected, self.resolutions
        distinct = np.unique(values)
        if len(distinct) < 3:  # a mask, whatever its two values are
            return np.maximum((values[:, None] == values).mean(axis=1), 0.5)
        neighbours = (np.abs(values[:, None] - values) <= resolutions[:, None]).sum(axis=1) - 1
        # Where no other value is so near, their spread tells how near one would come.
        centre = np.median(distinct)
        spreads = np.abs(values - centre) + np.median(np.abs(distinct - centre))
        by_spread = resolutions / (resolutions + spreads)
        return np.asarray(np.maximum(neighbours / len(values), by_spread).clip(_LEAST_CHANCE))

    def bits_of_any_value(self) -> float:
        return float(-np.log2(self.chances()).mean())

    def bits_of_a_changed_value(self) -> float:
        """A common value, such as a sparse tensor's zero, is seldom among those that differed."""
        chances = self.chances()
        weights = 1 - chances
        if not weights.any():
            return 1.0
        return max(float(np.average(-np.log2(chances), weights=weights)), 1.0)

    def bits_between_neighbours(self) -> float:
        """Of a value that matches far more closely than the next in size would; at least 1."""
        spacings, resolution = np.diff(np.unique(self.expected)), np.median(self.resolutions)
        are_repeated = len(spacings) < max(2, len(self.expected) / 2)
        if are_repeated or not resolution:
            return 1.0
        return math.log2(max(np.median(spacings) / (2 * resolution), 2.0))

    def typical_error(self) -> float:
        """The median over the values that are no filler; infinity if those are too few."""
        return _typical(self.errors[self._is_telling()])

    def most_values_match(self) -> bool:
        """A norm is small once the mean, the mask or the outliers match. A median is not."""
        is_telling = self._is_telling()
        if (error := _typical(self.errors[is_telling])) == math.inf:
            return False
        in_order = np.sort(self.expected[is_telling])
        deviation = (_quantile(in_order, 0.75) - _quantile(in_order, 0.25)) / 2
        return error <= _MOST_TYPICAL_ERROR * deviation

    def _is_telling(self) -> Array:
        """All but the commonest value. Low-bit codes have several that are common."""
        in_order = np.sort(self.expected)
        counts = in_order.searchsorted(in_order, "right") - np.arange(len(in_order))
        return np.asarray(self.expected != in_order[counts.argmax()])


def _typical(errors: Array) -> float:
    return _quantile(np.sort(errors), 0.5) if len(errors) >= _FEWEST_FOR_A_MEDIAN else math.inf


def _quantile(in_order: Array, share: float) -> float:
    """As NumPy's, whose preparations take ten times as long as a sample's sort."""
    place = share * (len(in_order) - 1)
    below, above = float(in_order[math.floor(place)]), float(in_order[math.ceil(place)])
    return below + (above - below) * (place % 1)


def bits_to_choose_an_order(count: int) -> float:
    return math.lgamma(count + 1) / math.log(2)

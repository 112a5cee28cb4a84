"""What a fingerprint keeps of one tensor."""

from __future__ import annotations

from collections.abc import Sequence

from tensordiff._base.errors import FormatError
from tensordiff._base.records import NamedTuple

from .dtypes import AnyType, Array
from .tensor import Tensor

# A sketch has every pair of FREQUENCIES, the first of which is zero. Then it has the SMOOTH ones
# across the columns, and then those down the rows, each with zero on the other axis.
FREQUENCIES, SMOOTH = 9, 12
SIGNS = 9  # a sketch by random signs has so many sums, squared


class Marks(NamedTuple):
    digest: str | None  # None once pieces are joined
    checks: tuple[int, int]  # exact sums of its bits, which do join
    sketch: Array  # complex, and flat
    spread: tuple[float, ...]  # the fields of a Spread
    signed: Array | None = None  # the sketch by random signs, which neither joins nor turns
    bands: tuple[Band, ...] = ()  # of a fused tensor, which can be cut between any two


class Band(NamedTuple):
    """A run of a tensor's rows, marked as a tensor of its own. It begins where the last ended."""

    stop: int
    marks: Marks


def band_axis(shape: Sequence[int]) -> int:
    """That of a weight's rows, also in a stack of experts; or a bias's only one."""
    return max(len(shape) - 2, 0)


class Fingerprinted(Tensor):
    is_fingerprint = True

    def __init__(self, shape: Sequence[int], dtype: AnyType, marks: Marks) -> None:
        super().__init__(shape, dtype)
        self.marks = marks

    def read(self, start: int, stop: int) -> Array:
        raise FormatError("this needs the values, and a fingerprint does not hold them")

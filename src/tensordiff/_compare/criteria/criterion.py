"""What a criterion is given, and what it returns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tensordiff._base.precisions import Precision
from tensordiff._base.records import NamedTuple
from tensordiff._kernel.scale import ScaledBounds
from tensordiff._kernel.tally import Bounds, Tally
from tensordiff._model.pair import Pair
from tensordiff._model.partings import Candidates, Curve
from tensordiff._model.results import Basis, Drift, Finding, NormLimits, Quantization, Tolerance
from tensordiff._options.options import Options
from tensordiff._outcome.notices import Notice
from tensordiff._scan.chunk import Maker, Measured
from tensordiff._tensor.boxes import Shape
from tensordiff._tensor.dtypes import Array, DType
from tensordiff._tensor.tensor import Tensor

from .budget import Budget

if TYPE_CHECKING:
    from tensordiff._activations.padding import Padding
    from tensordiff._activations.precision import Precisions
    from tensordiff._scan.masks import RowMask

    from .printed_pair import PrintedPair


class Treatment(NamedTuple):
    """What a pair's values stand for, beyond being numbers."""

    as_logits: bool = False
    as_log_probs: bool = False  # one for each token
    is_gated: bool = False  # --max-kl or --min-top1 takes the place of the tolerance


class Subject(NamedTuple):
    """Two tensors whose values are to be judged."""

    pair: Pair
    expected: Tensor
    actual: Tensor
    budget: Budget
    bounds: Bounds  # the element tolerance, at its widest
    treatment: Treatment
    padding: RowMask | None = None
    precision: Precision | None = (
        None  # of an activation: the coarsest arithmetic that went into it
    )
    printed: PrintedPair | None = None  # `expected` and `actual` are then its `judged` tensors

    @property
    def types(self) -> tuple[DType, DType]:
        """Those that set the tolerance."""
        if self.printed:
            return self.printed.types
        return self.expected.element_type, self.actual.element_type

    @property
    def has_fingerprint(self) -> bool:
        return self.expected.is_fingerprint or self.actual.is_fingerprint

    def unpadded_share(self, tally: Tally) -> float:
        """Padding is left out only where the tensors differ."""
        return 1.0 if tally.equal or not self.padding else float(self.padding.aligned.mean())


class Setting(NamedTuple):
    """What holds for the whole run."""

    options: Options
    padding: Padding | None = None
    precisions: Precisions | None = None


class Ruling(NamedTuple):
    """On a pair's values alone; shape and dtype are judged apart."""

    passes: bool
    basis: Basis = "elements"
    tolerance: Tolerance | None = None
    drift: Drift | None = None
    quantization: Quantization | None = None
    norm_limits: NormLimits | None = None
    findings: tuple[Finding, ...] = ()
    last_resort: Finding | None = None  # its cause, unless a diagnosis finds a more exact one
    share: float = 1.0  # of the elements that had a say; a mask leaves out the rest
    can_diverge: bool = True  # whether a failure marks a place where a trace goes wrong
    # How closely a cause must explain the difference, if not to the element tolerance.
    cause_bounds: Bounds | None = None
    is_gross: bool = False  # it is so unlike that it may be another quantity
    unit: float = 0.0  # of an activation's rounding
    by_token: Array | None = None  # two rows: positions, and the error from each to the next
    parting: Curve | Candidates | None = None


class Criterion(ABC):
    """One is made for each run. It gets its subjects in the order of the report."""

    def __init__(self, setting: Setting) -> None:
        self.setting = setting

    @abstractmethod
    def takes(self, subject: Subject) -> bool:
        """Decided before any value is read."""

    def prepare(self, subjects: Sequence[Subject]) -> None:
        """Shown all that it took, before the scan."""
        return

    def axes(self, subject: Subject) -> Shape | None:
        """The order of axes in which its measurements want the tensors, if not their own."""
        return None

    def scaled_bounds(self, subject: Subject) -> ScaledBounds | None:
        """Those by which the tally must count, if not by the subject's."""
        return None

    def needs(self, subject: Subject) -> tuple[Maker, ...]:
        """The measurements that it needs beside the tally."""
        return ()

    @abstractmethod
    def rule_on(self, subject: Subject, measured: Measured) -> Ruling: ...

    def notices(self) -> Sequence[Notice]:
        """Asked for after the last ruling."""
        return ()

"""--trace: floats are judged against the rounding noise of the run."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from .._core import dtypes
from .._core.dtypes import DType
from .._core.notices import Caution, Notice
from .._core.phrases import counted
from .._core.results import Trace
from .._scan.chunk import Maker, Measured
from .._trace.noise import NoiseLevel, within_noise
from .._trace.rows import RowErrors, Rows, have_rows
from .criterion import Criterion, Setting, Subject, Verdict
from .elements import by_elements

_SQUARES_VANISH = 1e-140  # a tensor this small keeps its element tolerance


def _coarser(subject: Subject) -> DType:
    return dtypes.coarser(subject.expected.element_type, subject.actual.element_type)


class Noise(Criterion):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._level = NoiseLevel(setting.options.trace_threshold, setting.ordered)
        self._precision = dtypes.named("float32")
        self._has_diverged = False
        self._unequal: list[RowErrors] = []

    def takes(self, subject: Subject) -> bool:
        return self.setting.options.trace and have_rows(subject.expected, subject.actual)

    def prepare(self, subjects: Sequence[Subject]) -> None:
        # Noise made in one dtype is carried on by tensors of any other. 8-bit floats only store.
        types = [kind for kind in map(_coarser, subjects) if kind.bits >= 16]
        self._precision = max(types, key=lambda kind: kind.eps, default=self._precision)

    def needs(self, subject: Subject) -> tuple[Maker, ...]:
        return (partial(Rows, subject.expected.shape, self.setting.mask_of(subject)),)

    def verdict(self, subject: Subject, measured: Measured) -> Verdict:
        tally, errors, known = measured.tally, RowErrors(), None
        if 0 < tally.peak < _SQUARES_VANISH:
            return by_elements(tally, subject.bounds)
        if not tally.equal:
            errors = measured.needed(Rows).result()
            self._unequal.append(errors)
            if self.setting.baseline:
                known = self.setting.baseline.errors_of(subject.pair.key)
        eps = _coarser(subject).eps
        drift = self._level.drift(errors, max(self._precision.eps, eps), known)
        passes = within_noise(drift) and not errors.nonfinite
        self._has_diverged |= not passes
        if not self._has_diverged and eps <= self._precision.eps:
            self._level.accept(drift)
        cause_bounds = None
        if tally.moments:
            # A cause has to hold only to within the rounding noise.
            noise = 2 * min(drift.limit, 0.05)
            atol = noise * tally.moments.expected_rms
            cause_bounds = subject.bounds._replace(rtol=noise, atol=atol)
        share = self.setting.unmasked_share(subject, tally)
        return Verdict(passes, drift=drift, share=share, cause_bounds=cause_bounds)

    def notices(self) -> list[Notice]:
        notices: list[Notice] = (
            list(self.setting.baseline.cautions()) if self.setting.baseline else []
        )
        if self.setting.mask is not None and self._unequal:
            masked = sum(errors.masked for errors in self._unequal)
            unequal = counted(len(self._unequal), "unequal tensor")
            notices.append(Caution(f"--mask left padding out of {masked:,} of {unequal}"))
        if filled := sum(bool(errors.fills) for errors in self._unequal):
            fills = "the huge negative values that fill an attention mask"
            notices.append(Caution(f"in {counted(filled, 'tensor')}, {fills} are taken as equal"))
        return notices

    @property
    def trace(self) -> Trace | None:
        if not self.setting.options.trace:
            return None
        return Trace(self._precision.name, self.setting.ordered)

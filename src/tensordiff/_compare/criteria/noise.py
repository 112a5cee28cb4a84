"""--trace: floats are judged against the rounding noise of the run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tensordiff._activations.attention import Attention, are_weights
from tensordiff._activations.noise import NoiseLevel, excess, unit_of
from tensordiff._activations.routing import Routing, could_be_choices
from tensordiff._activations.rows import RowErrors, have_rows, row_errors
from tensordiff._base.phrases import counted
from tensordiff._model.results import Drift, Trace
from tensordiff._outcome.notices import Caution, Discrepancy, Notice
from tensordiff._scan.chunk import Maker, Measured
from tensordiff._scan.masks import is_of_a_parameter
from tensordiff._scan.rows import Rows
from tensordiff._tensor import dtypes
from tensordiff._tensor.dtypes import Array, DType

from .criterion import Criterion, Setting, Subject, Verdict
from .elements import by_elements

_SQUARES_VANISH = 1e-140  # a tensor this small keeps its element tolerance
_NEARBY = 8  # entries on either side of a choice among which its scores are sought
_NEAR_THE_LIMIT = 1.25
_PROFILE = 96
_REPLAY = "tensordiff.compare_models replays each module alone, also in float32"


def _coarser(subject: Subject) -> DType:
    return dtypes.coarser(subject.expected.element_type, subject.actual.element_type)


class Noise(Criterion):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._level = NoiseLevel(setting.options.trace_threshold, setting.ordered)
        self.routing, self._attention = Routing(), Attention()
        self._precision = dtypes.named("float32")
        self._subjects: Sequence[Subject] = ()
        self._place = -1
        self._has_diverged = False
        self._unequal = self._masked = self._filled = 0
        self._swamped: list[str] = []
        self._near_the_limit: list[str] = []

    def takes(self, subject: Subject) -> bool:
        return self.could_take(subject)

    def could_take(self, subject: Subject) -> bool:
        tensors = subject.expected, subject.actual
        return self.setting.options.trace and (have_rows(*tensors) or could_be_choices(*tensors))

    def prepare(self, subjects: Sequence[Subject]) -> None:
        self._subjects = subjects
        # Noise made in one dtype is carried on by tensors of any other. 8-bit floats only store.
        types = [kind for kind in map(_coarser, subjects) if kind.inexact and kind.bits >= 16]
        self._precision = max(types, key=lambda kind: kind.eps, default=self._precision)

    def needs(self, subject: Subject) -> tuple[Maker, ...]:
        if not subject.expected.element_type.inexact:
            return ()
        return (partial(Rows, subject.expected.shape, self.setting.mask_of(subject)),)

    def verdict(self, subject: Subject, measured: Measured) -> Verdict:
        tally = measured.tally
        self._place += 1
        while self._subjects[self._place] is not subject:  # an unreadable one gets no verdict
            self._place += 1
        if self.routing.has_shuffled(subject.pair):
            return Verdict(passes=True, share=0.0)
        if not subject.expected.element_type.inexact:
            return self._of_choices(subject, measured)
        if 0 < tally.peak < _SQUARES_VANISH:
            return by_elements(tally, subject.bounds)
        if tally.equal:  # equal queries and keys still tell how unstable their softmax is
            errors = RowErrors(size=tally.moments.expected_rms if tally.moments else 0.0)
        else:
            errors = self._errors(subject, measured)
        drift = self._drift(subject, errors, max(self._precision.eps, _coarser(subject).eps))
        passes = excess(drift) <= 1 and not errors.nonfinite
        self._has_diverged |= not (passes or self.setting.is_trial)
        if not passes:
            drift = replace(drift, from_token=_first_token_off(errors.by_position, drift))
        cause_bounds = None
        if tally.moments:
            # A cause has to hold only to within the rounding noise.
            noise = 2 * min(drift.limit, 0.05)
            atol = noise * tally.moments.expected_rms
            cause_bounds = subject.bounds._replace(rtol=noise, atol=atol)
        return Verdict(
            passes,
            drift=drift,
            share=self.setting.unmasked_share(subject, tally) * errors.share,
            cause_bounds=cause_bounds,
            by_token=_profile(errors.by_position),
        )

    def _errors(self, subject: Subject, measured: Measured) -> RowErrors:
        tokens = None if is_of_a_parameter(subject.pair.key) else self.setting.tokens
        errors = row_errors(
            measured.needed(Rows).table(), tokens, self.routing.left_out(subject.pair)
        )
        self._unequal += 1
        self._masked += errors.masked
        self._filled += bool(errors.fills)
        return errors

    def _drift(self, subject: Subject, errors: RowErrors, eps: float) -> Drift:
        """Its limits; and if it is within them, the later entries' limits learn from it."""
        pair, baseline, own_eps = subject.pair, self.setting.baseline, _coarser(subject).eps
        known = baseline.errors_of(pair.key) if baseline and errors.worst else None

        drift = self._level.drift(errors, eps, known)
        if not (known or self.setting.options.trace_threshold) and are_weights(
            pair.call, subject.expected.shape
        ):
            drift = replace(drift, limit=2 * drift.limit, worst_row_limit=2 * drift.worst_row_limit)
        if self._has_diverged or errors.nonfinite:
            return drift
        if not errors.worst:
            self._attention.note(pair.call, errors.size)
            return drift
        wider = None
        if excess(drift) > 1 and not known:
            wider = self._level.swamped(drift, self._attention.amplification(pair.call) * eps)
        if wider:
            self._swamped.append(pair.key)
        elif 1 / _NEAR_THE_LIMIT < excess(drift) < _NEAR_THE_LIMIT:
            if excess(drift) > 1 or drift.error > drift.limit / _NEAR_THE_LIMIT:
                self._near_the_limit.append(pair.key)
        if (wider or excess(drift) <= 1) and own_eps <= self._precision.eps:
            self._level.accept(errors, is_swamped=wider is not None)
            self._attention.note(pair.call, errors.size)
        return wider or drift

    def _of_choices(self, subject: Subject, measured: Measured) -> Verdict:
        verdict = by_elements(measured.tally, subject.bounds)
        if verdict.passes:
            return verdict
        places = range(
            max(self._place - _NEARBY, 0), min(self._place + _NEARBY, len(self._subjects))
        )
        nearby = (self._subjects[at] for at in sorted(places, key=lambda at: abs(at - self._place)))
        eps = self._precision.eps
        scores = ((each.expected, each.actual) for each in nearby)
        return (
            Verdict(True)
            if self.routing.explains(subject.pair, scores, eps, 16 * unit_of(eps))
            else verdict
        )

    def notices(self) -> list[Notice]:
        baseline = self.setting.baseline
        notices: list[Notice] = [
            *(baseline.cautions() if baseline and self._subjects else ()),
            *self.routing.cautions(),
        ]
        if self._swamped:
            text = (
                f"too noisy to decide: large attention scores amplify the rounding at"
                f" {self._swamped[0]}, and {counted(len(self._swamped), 'value')} passed on wider"
                f" limits; {_REPLAY}"
            )
            notices.append(Discrepancy(text, label="partly too noisy to decide"))
        if self._near_the_limit:
            text = f"{self._near_the_limit[-1]} is too near its limit to be sure; {_REPLAY}"
            notices.append(Caution(text))
        if self.setting.mask is not None and self._unequal:
            unequal = counted(self._unequal, "unequal tensor")
            notices.append(Caution(f"the mask left padding out of {self._masked:,} of {unequal}"))
        if self._filled:
            fills = "the huge negative values that fill an attention mask"
            notices.append(
                Caution(f"in {counted(self._filled, 'tensor')}, {fills} are taken as equal")
            )
        return notices

    @property
    def trace(self) -> Trace | None:
        options, replayed = self.setting.options, self.setting.replay is not None
        if not options.trace:
            return None
        return Trace(
            self._precision.name, self.setting.ordered, options.align or replayed, replayed
        )


def _first_token_off(by_position: Array | None, drift: Drift) -> int | None:
    if by_position is None or len(by_position) < 2:
        return None
    level = max(min(drift.limit, drift.later_tokens_limit or drift.limit), by_position.max() / 16)
    off = by_position >= level
    return int(off.argmax()) if off.any() else None


def _profile(by_position: Array | None) -> Array | None:
    """For a picture: pairs of a position and the largest error from there to the next."""
    if by_position is None or len(by_position) < 2:
        return None
    starts = np.arange(0, len(by_position), -(-len(by_position) // _PROFILE))
    return np.stack([starts, np.maximum.reduceat(by_position, starts)]).astype(np.float32)

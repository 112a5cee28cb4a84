"""--trace on a replay: no error has travelled, so each value may hold one module's rounding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tensordiff._activations.attention import are_weights, is_attention
from tensordiff._activations.noise import drift_within, excess, unit_of
from tensordiff._activations.rows import RowErrors
from tensordiff._base import keys
from tensordiff._model.results import Drift, Finding
from tensordiff._scan.chunk import Maker, Measured
from tensordiff._scan.misrounded import Misrounded

from .criterion import Setting, Subject, Verdict
from .noise import Noise

# In units of the run's eps, for the median row, the worst row and the gain.
_MEDIAN, _WORST, _GAIN, _NEVER_NOISE = 1.5, 6.0, 1.0, 0.25
_WIDE_UNIT_IN_TORCH = 2.0**-20  # the same kernels on both sides; otherwise that of a trace
_IN_ATTENTION, _PER_SCORE, _WORST_IN_ATTENTION = 2.0, 0.5, 3.0
_OF_WEIGHTS = 3.0  # what they do to the values is judged too
_PER_UNFED, _MOST_FOR_UNFED = 2.0, 10.0
# Shares of wrongly rounded elements.
_ROUNDS_ONCE, _ROUNDS_WRONGLY, _FEWEST = 0.005, 0.05, 500


class Replayed(Noise):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._rounds_once: dict[str, list[bool]] = {}  # for the like modules of earlier layers
        self._has_overflowed = False

    def takes(self, subject: Subject) -> bool:
        return self.setting.replay is not None and self.could_take(subject)

    def prepare(self, subjects: Sequence[Subject]) -> None:
        super().prepare(subjects)
        self.routing.is_overwritten = True

    def needs(self, subject: Subject) -> tuple[Maker, ...]:
        kinds = subject.expected.element_type, subject.actual.element_type
        is_rounded = (
            kinds[0].kind == kinds[1].kind == "float" and kinds[1].bits == 16 < kinds[0].bits
        )
        return (*super().needs(subject), *([Misrounded] if is_rounded else []))

    def verdict(self, subject: Subject, measured: Measured) -> Verdict:
        verdict, nonfinite = super().verdict(subject, measured), measured.tally.nonfinite
        if self._has_overflowed and any(nonfinite):  # it was fed what an earlier module ruined
            return verdict._replace(can_diverge=False)
        self._has_overflowed |= nonfinite.mismatched > 0 and not verdict.passes
        rounding = measured.of(Misrounded)
        if verdict.passes and rounding and rounding.count >= _FEWEST:
            if finding := self._misrounded(subject, rounding.wrong / rounding.count):
                return verdict._replace(passes=False, findings=(finding,))
        return verdict

    def _misrounded(self, subject: Subject, share: float) -> Finding | None:
        """One native operation rounds once, so nearly every element is the nearest there is."""
        pair, call = subject.pair, subject.pair.call
        if not (
            call and call.role == "output" and pair.key == call.key and pair.actual
        ) or self._unfed(subject):
            return None
        earlier = self._rounds_once.setdefault(keys.DIGITS.sub("#", call.key, count=1), [])
        is_native = pair.actual.call is not None and pair.actual.call.is_native
        if share > _ROUNDS_WRONGLY and (is_native or (len(earlier) >= 2 and all(earlier))):
            text = f"{share:.0%} of its elements are not the nearest {subject.actual.dtype}"
            return Finding("misrounded", text)
        # Modules that are known by a number alone may be of any kind.
        earlier.append(share < _ROUNDS_ONCE and not call.module.rpartition(".")[2].isdigit())
        return None

    def _unfed(self, subject: Subject) -> int:
        link = self.setting.replay and self.setting.replay.links.get(subject.pair.key)
        return link.unfed if link else 0

    def _drift(self, subject: Subject, errors: RowErrors, eps: float) -> Drift:
        if (fixed := self.setting.options.trace_threshold) is not None:
            return drift_within(errors, fixed, _WORST * fixed, fixed, tail=None)
        call, theirs = subject.pair.call, subject.pair.actual and subject.pair.actual.call
        unit = unit_of(eps)
        if eps < _WIDE_UNIT_IN_TORCH and self.setting.actual_is_torch and theirs:
            unit = _WIDE_UNIT_IN_TORCH
        unit = min(unit, _NEVER_NOISE / _MEDIAN)
        if unfed := self._unfed(subject):  # rounding has gathered over unexposed modules
            unit *= min(_PER_UNFED * math.sqrt(1 + unfed), _MOST_FOR_UNFED)
        drift = drift_within(errors, _MEDIAN * unit, _WORST * unit, _GAIN * unit, tail=None)
        scores = self._attention.amplification(call)
        if scores or is_attention(call):
            factor = _IN_ATTENTION + _PER_SCORE * scores
            factor *= _OF_WEIGHTS if are_weights(call, subject.expected.shape) else 1
            worst = _WORST_IN_ATTENTION * factor * drift.worst_row_limit
            gain = max(drift.gain_limit, factor * _GAIN * unit / 2)
            drift = replace(
                drift, limit=factor * drift.limit, worst_row_limit=worst, gain_limit=gain
            )
            if drift.limit > _NEVER_NOISE and excess(drift) <= 1:
                self._swamped.append(subject.pair.key)
        self._attention.note(call, errors.size)
        return drift

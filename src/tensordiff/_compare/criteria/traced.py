"""The limits of a trace, in which each value carries the noise of all before it."""

from __future__ import annotations

from dataclasses import replace

from tensordiff._activations.attention import are_weights
from tensordiff._activations.baseline import Baseline
from tensordiff._activations.noise import NoiseLevel, excess
from tensordiff._activations.rows import RowErrors
from tensordiff._activations.tokens import Tokens
from tensordiff._model.results import Drift
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice

from .criterion import Setting, Subject
from .noise import TO_REPLAY, Noise, coarser_type

_OF_ATTENTION_WEIGHTS = 2.0  # factor on the limits
_NEAR_THE_LIMIT = 1.25  # factor, either way, within which a note says that the ruling is unsure


class Traced(Noise):
    def __init__(
        self,
        setting: Setting,
        tokens: Tokens,
        ordered: bool,
        baseline: Baseline | None,
        is_trial: bool,
    ) -> None:
        """In a trial a pair may only be two different quantities, so its failure ends nothing."""
        super().__init__(setting, tokens, errors_travel=True)
        self._level = NoiseLevel(setting.options.trace_threshold, ordered)
        self._baseline, self._is_trial = baseline, is_trial
        self._has_diverged = False
        self._near_the_limit: str | None = None

    def drift(self, subject: Subject, errors: RowErrors, eps: float) -> Drift:
        pair = subject.pair
        known = self._baseline.errors_of(pair.key) if self._baseline and errors.worst else None
        drift = self._level.limits(errors, eps, known).against(errors)
        is_learned = not (known or self.setting.options.trace_threshold)
        if is_learned and are_weights(pair.call, subject.expected.shape):
            drift = replace(
                drift,
                limit=_OF_ATTENTION_WEIGHTS * drift.limit,
                worst_row_limit=_OF_ATTENTION_WEIGHTS * drift.worst_row_limit,
            )
        if not (self._has_diverged or errors.nonfinite):
            drift = self._before_any_divergence(subject, errors, drift, eps, may_widen=not known)
        if not self._is_trial and (excess(drift) > 1 or errors.nonfinite):
            self._has_diverged = True
        return drift

    def _before_any_divergence(
        self, subject: Subject, errors: RowErrors, drift: Drift, eps: float, may_widen: bool
    ) -> Drift:
        """Widens the limits where large scores call for it. Later limits learn from a pass."""
        pair = subject.pair
        if not errors.worst:
            self._scores.note(pair.call, errors.size)
            return drift
        share, wider = excess(drift), None
        if share > 1 and may_widen:
            wider = self._level.amplified(drift, self._scores.amplification(pair.call) * eps)
        if wider:
            self._too_noisy.append(pair.key)
        elif 1 < share < _NEAR_THE_LIMIT or (
            share <= 1 and drift.error > drift.limit / _NEAR_THE_LIMIT
        ):
            self._near_the_limit = pair.key
        # The rounding of an 8-bit copy says nothing of the run's noise.
        if (wider or share <= 1) and coarser_type(subject).eps <= self.precision.eps:
            self._level.learn(errors, was_amplified=wider is not None)
            self._scores.note(pair.call, errors.size)
        return wider or drift

    def notices(self) -> list[Notice]:
        notices = [*(self._baseline.notices() if self._baseline and self._subjects else ())]
        if self._near_the_limit:
            text = f"{self._near_the_limit} is too near its limit to be sure; {TO_REPLAY}"
            notices.append(Notice(Code.NOTE, text))
        return notices + super().notices()

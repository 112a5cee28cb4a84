"""The limits of a trace, in which each value carries the noise of all before it."""

from __future__ import annotations

from tensordiff._activations.baseline import Baseline
from tensordiff._activations.doubts import Doubt
from tensordiff._activations.limits import UNRELATED, Limits, Zones, usual_worst_row
from tensordiff._activations.noise import NoiseLevel, by_baseline, in_any_order
from tensordiff._activations.outline import Outline
from tensordiff._activations.quantized_noise import QuantizedNoise
from tensordiff._activations.rows import RowErrors
from tensordiff._model.calls import pattern_of
from tensordiff._outcome.notices import Notice

from .criterion import Setting, Subject
from .noise import Noise, Standing, coarser_type, eps_of, is_quantized

_SPREAD_OF_TIES = 0.25  # the median error that rerouted tokens may give those that attend to them


def _is_compiled(subject: Subject) -> bool:
    return any(item.call and item.call.is_compiled for item in subject.pair.items)


class Traced(Noise):
    def __init__(
        self, setting: Setting, outline: Outline, baseline: Baseline | None, is_trial: bool
    ) -> None:
        """In a trial a pair may only be two different quantities, so its failure ends nothing."""
        super().__init__(setting, outline, errors_travel=True)
        self._level, self._baseline, self._is_trial = NoiseLevel(), baseline, is_trial
        self._quantized = QuantizedNoise()
        self._has_diverged = False

    @property
    def has_diverged(self) -> bool:
        return self._has_diverged

    def noise_before(self, subject: Subject) -> float:
        return self._level.largest_median if self._outline.ordered else eps_of(subject)

    def _known(self, subject: Subject) -> RowErrors | None:
        return self._baseline.errors_of(subject.pair.key) if self._baseline else None

    def zones(self, subject: Subject, errors: RowErrors) -> Zones:
        if (fixed := self.setting.options.trace_threshold) is not None:
            return Zones.sharp(Limits(fixed, usual_worst_row(fixed), gain=fixed, column=4 * fixed))
        eps, is_result = eps_of(subject), self._outline.is_a_result(subject.pair)
        if errors.worst and (known := self._known(subject)):
            zones = by_baseline(errors, eps, known, is_result and not is_quantized(subject))
        elif is_quantized(subject):
            has_weights = not self._scores.is_made_of_what_was_seen(subject.pair.call)
            pattern = pattern_of(subject.pair.key)
            zones = self._quantized.zones(errors, eps, pattern, has_weights, is_result)
        else:
            if self._outline.ordered:
                zones = self._level.zones(errors, eps, is_result)
            else:
                assert self.setting.precisions
                zones = in_any_order(errors, eps, max(eps, self.setting.precisions.of_the_run.eps))
            if _is_compiled(subject):  # the noise that it has gathered was nowhere to be seen
                gathered = in_any_order(errors, eps, eps).perhaps
                zones = zones._replace(perhaps=zones.perhaps.or_wider(gathered))
            call = subject.pair.call
            noise = zones.noise.allowing(self._scores.harmless_error(call, eps))
            perhaps = zones.perhaps.allowing(self._scores.amplification(call) * eps)
            zones = Zones(noise, perhaps.or_wider(noise))
        if self._has_diverged:
            return Zones.sharp(zones.noise)
        if self.ties.have_fallen:
            zones = zones._replace(perhaps=self._after_ties(subject, errors, zones.perhaps))
        return zones

    def _after_ties(self, subject: Subject, errors: RowErrors, limits: Limits) -> Limits:
        """Rerouted tokens can be left out only where the rows are still those tokens."""
        call = subject.pair.call
        if errors.share == 1:
            is_result = self._outline.is_a_result(subject.pair)
            wide = limits.allowing(UNRELATED)
            return wide._replace(worst_row=2 * UNRELATED) if is_result else wide
        is_attention = call is not None and not call.is_operation and not call.is_module_output
        may_mix_tokens = call is None or is_attention or errors.are_probabilities
        wider = limits.allowing(_SPREAD_OF_TIES)
        return wider._replace(gain=limits.gain) if may_mix_tokens else limits

    def why_undecided(self, subject: Subject) -> Doubt:
        if self._known(subject):
            return Doubt.ROUGH_BASELINE
        if is_quantized(subject) and self._outline.ordered:
            return Doubt.QUANTIZED
        return super().why_undecided(subject) if self._outline.ordered else Doubt.NO_ORDER

    def learn(self, subject: Subject, errors: RowErrors, standing: Standing) -> None:
        if self._has_diverged:
            return
        super().learn(subject, errors, standing)
        assert subject.precision
        if standing is Standing.FAULT:
            self._has_diverged = self._outline.ordered and not self._is_trial
        # The rounding of an 8-bit copy says nothing of the run's noise.
        elif errors.worst and coarser_type(subject).eps <= subject.precision.eps:
            is_undecided = standing is Standing.UNDECIDED
            self._level.learn(errors, was_amplified=is_undecided)
            self._quantized.learn(errors, pattern_of(subject.pair.key), is_undecided)

    def notices(self) -> list[Notice]:
        of_baseline = self._baseline.notices() if self._baseline and self._subjects else ()
        return [*of_baseline, *super().notices()]

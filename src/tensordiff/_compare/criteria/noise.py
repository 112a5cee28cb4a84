"""Activations are judged against rounding noise. A mode supplies the rule that sets the limits."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import partial

from tensordiff._activations.attention import AttentionScores
from tensordiff._activations.choices import could_be_choices
from tensordiff._activations.distributions import fault_of_distributions
from tensordiff._activations.doubts import Doubt, Doubts
from tensordiff._activations.gradient_sums import GradientSums
from tensordiff._activations.limits import NEVER_NOISE, Zones, unit_of
from tensordiff._activations.outline import Outline
from tensordiff._activations.positions import Positions
from tensordiff._activations.rows import RowErrors, errors_of, have_rows, measurements
from tensordiff._activations.ties import Tie, Ties
from tensordiff._activations.tokens import is_a_cache, is_of_a_parameter
from tensordiff._base.phrases import counted
from tensordiff._kernel.rows import ANY_FILL
from tensordiff._model.results import Finding
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._scan.chunk import Maker, Measured
from tensordiff._scan.logits import LogitSums
from tensordiff._scan.masks import KeptMismatches
from tensordiff._scan.rows import Rows
from tensordiff._tensor import dtypes
from tensordiff._tensor.dtypes import Array, DType

from .criterion import Criterion, Ruling, Setting, Subject
from .elements import by_elements

_SQUARES_VANISH = 1e-140  # a tensor this small has no row errors, and is held to rtol as a whole
_NEARBY = 8  # entries on either side of a choice among which its scores are sought
_MOST_LEFT_BY_A_CAUSE = 0.05  # relative error
_MOST_WHEN_REROUTED = 3.0  # a token's error in a result; another path gives another of its size
_STANDS_OUT = 8.0  # a token's error over the median
_GROSS_FOR_INTEGERS = 0.9  # share of the elements


class Standing(Enum):
    NOISE = auto()
    UNDECIDED = auto()
    FAULT = auto()


def coarser_type(subject: Subject) -> DType:
    return dtypes.coarser(*subject.types)


def is_quantized(subject: Subject) -> bool:
    return subject.precision is not None and subject.precision.is_quantized


def eps_of(subject: Subject) -> float:
    assert subject.precision
    return max(subject.precision.eps, coarser_type(subject).eps)


class Noise(Criterion):
    """Measures each value's row errors, and holds them to the limits that a subclass gives."""

    def __init__(self, setting: Setting, outline: Outline, errors_travel: bool) -> None:
        super().__init__(setting)
        self.ties, self._outline = Ties(errors_travel, outline), outline
        self._scores, self._doubts, self._positions = AttentionScores(), Doubts(), Positions()
        self._sums = GradientSums()
        self._last_errors: tuple[object, RowErrors] | None = None
        self._subjects: Sequence[Subject] = ()
        self._places: dict[str, int] = {}
        self._unequal = self._masked = 0

    @abstractmethod
    def zones(self, subject: Subject, errors: RowErrors) -> Zones:
        """The limits for a value with these errors."""

    @abstractmethod
    def noise_before(self, subject: Subject) -> float:
        """The relative error that what it was computed from may have."""

    def learn(self, subject: Subject, errors: RowErrors, standing: Standing) -> None:
        if standing is not Standing.FAULT:
            self._scores.note(subject.pair.call, errors.size)

    @property
    def has_diverged(self) -> bool:
        """Whether all that is still to come only echoes a fault."""
        return False

    def takes(self, subject: Subject) -> bool:
        expected, actual = subject.expected, subject.actual
        are_whole = all(t.element_type.kind in ("int", "bool") for t in (expected, actual))
        return have_rows(expected, actual) or (are_whole and not subject.pair.policy.int_atol)

    def prepare(self, subjects: Sequence[Subject]) -> None:
        self._subjects = subjects
        self._places = {subject.pair.key: at for at, subject in enumerate(subjects)}

    def needs(self, subject: Subject) -> tuple[Maker, ...]:
        padding = subject.padding
        if not subject.expected.element_type.inexact:
            return (partial(KeptMismatches, padding),) if padding else ()
        if subject.treatment.as_log_probs:
            padding = None  # it has no last axis
        return measurements(subject.pair, padding, unit_of(eps_of(subject)))

    def rule_on(self, subject: Subject, measured: Measured) -> Ruling:
        tally = measured.tally
        if self.ties.is_within_experts(subject.pair):
            return Ruling(passes=True, share=0.0)
        if not subject.expected.element_type.inexact:
            return self._of_integers(subject, measured)
        if 0 < tally.peak < _SQUARES_VANISH:
            distance = measured.distance
            return Ruling(distance.nonfinite_agree and distance.rel_l2 <= subject.bounds.rtol)
        if measured.needed(Rows).has_nan and self._outline.may_be_a_result(subject.pair):
            self._doubts.of_nan(subject.pair.key, is_whole=tally.moments is None)
        errors, zones, standing = self._standing(subject, measured)
        findings: tuple[Finding, ...] = ()
        if standing is not Standing.FAULT and (logits := measured.of(LogitSums)):
            findings = self._of_distributions(subject, logits, errors)
            standing = Standing.FAULT if findings else standing
        self.learn(subject, errors, standing)
        is_undecided, passes = standing is Standing.UNDECIDED, standing is not Standing.FAULT
        drift = (zones.perhaps if is_undecided else zones.noise).against(errors)
        if is_undecided and not self.has_diverged:
            self._doubts.of_noise(subject.pair.key, self.why_undecided(subject))
        if passes:
            self.ties.note_scores(subject.pair)
            self._positions.learn(errors)
            self._sums.note(subject.pair, tally.moments.expected_rms if tally.moments else 0.0)
        else:
            drift = replace(drift, from_token=self._positions.first_off(errors, drift))
        cause_bounds = None
        if tally.moments:  # a cause has to hold only to within the rounding noise
            noise = 2 * min(drift.limit, _MOST_LEFT_BY_A_CAUSE)
            cause_bounds = subject.bounds._replace(
                rtol=noise, atol=noise * tally.moments.expected_rms
            )
        is_a_mask = tally.peak >= -ANY_FILL or any(tally.nonfinite) or not errors.size
        return Ruling(
            passes,
            "noise",
            drift=drift,
            findings=findings,
            share=subject.unpadded_share(tally) * errors.share,
            cause_bounds=cause_bounds,
            is_gross=errors.median > NEVER_NOISE and not is_a_mask,
            unit=unit_of(eps_of(subject)),
            by_token=Positions.profile(errors),
        )

    def why_undecided(self, subject: Subject) -> Doubt:
        if self._scores.amplification(subject.pair.call) > 1:
            return Doubt.LARGE_SCORES
        return Doubt.AFTER_TIES if self.ties.have_fallen else Doubt.PAST_THE_CAP

    def _standing(self, subject: Subject, measured: Measured) -> tuple[RowErrors, Zones, Standing]:
        pair, rerouted = subject.pair, self.ties.rerouted(subject.pair)
        if rerouted is not None and self._outline.is_a_result(pair):
            is_ruined = self._errors(subject, measured, None).worst > _MOST_WHEN_REROUTED
            rerouted = None if is_ruined else rerouted
        errors = self._errors(subject, measured, rerouted)
        self._unequal += not measured.tally.equal
        self._masked += errors.masked
        zones = self.zones(subject, errors)
        if errors.nonfinite:
            return errors, zones, Standing.FAULT
        if zones.noise.admit(errors):
            return errors, zones, Standing.NOISE
        may_be_ties = not self.has_diverged and errors.worst <= _MOST_WHEN_REROUTED
        if may_be_ties and (off := _few_tokens_off(errors, zones)) is not None:
            fits = rerouted is not None and len(rerouted) == len(off)
            rest = self._errors(subject, measured, off | rerouted if fits else off)
            if (for_the_rest := self.zones(subject, rest)).noise.admit(rest):
                maker = pair.call and self._outline.callers.maker(pair.call)
                unit, noise = unit_of(eps_of(subject)), self.noise_before(subject)
                if self.ties.of_tokens(pair, maker, off, rest, unit, noise) is not Tie.NONE:
                    return rest, for_the_rest, Standing.NOISE
        return errors, zones, Standing.UNDECIDED if zones.perhaps.admit(errors) else Standing.FAULT

    def _errors(self, subject: Subject, measured: Measured, left_out: Array | None) -> RowErrors:
        tally = measured.tally
        if tally.equal:  # equal queries and keys still tell how unstable their softmax is
            return RowErrors(size=tally.moments.expected_rms if tally.moments else 0.0)
        tokens = None if is_of_a_parameter(subject.pair.key) else self._outline.tokens
        # One module's output is the next one's input, and need not be worked out again.
        same = subject.expected, subject.actual, subject.padding, subject.precision, tokens is None
        if left_out is not None or is_a_cache(subject.pair.key, subject.expected.shape):
            errors = errors_of(measured, tokens, left_out)
        elif self._last_errors is not None and self._last_errors[0] == same:
            errors = self._last_errors[1]
        else:
            errors = errors_of(measured, tokens)
            self._last_errors = same, errors
        return self._sums.against_its_terms(subject.pair, errors)

    def _of_distributions(
        self, subject: Subject, logits: LogitSums, errors: RowErrors
    ) -> tuple[Finding, ...]:
        """Rows that agree as vectors may still predict other tokens."""
        is_rough = self.ties.have_fallen or is_quantized(subject)
        if self.setting.options.trace_threshold is None and not is_rough:
            if finding := fault_of_distributions(logits.figures, errors, eps_of(subject)):
                return (finding,)
        if not self.has_diverged:
            self._doubts.of_predictions(subject.pair.key, logits.figures, is_rough)
        return ()

    def _of_integers(self, subject: Subject, measured: Measured) -> Ruling:
        """They must be equal, unless they are choices that near ties have changed."""
        tally, pair, call = measured.tally, subject.pair, subject.pair.call
        kept, share = measured.of(KeptMismatches), subject.unpadded_share(tally)
        if not tally.mismatched:
            return by_elements(tally, subject.bounds)
        if not (mismatched := kept.count if kept else tally.mismatched):
            self.ties.of_padding(pair)
            return Ruling(passes=True, share=share)
        is_given = (
            call is not None
            and call.role == "input"
            and (not call.module or subject.expected.dtype == "bool")
        )
        if not (is_given or self.has_diverged) and could_be_choices(
            subject.expected, subject.actual
        ):
            place = self._places[pair.key]
            around = range(max(place - _NEARBY, 0), min(place + _NEARBY, len(self._subjects)))
            nearest_first = (
                self._subjects[at] for at in sorted(around, key=lambda at: abs(at - place))
            )
            nearby = [
                (each.expected, each.actual)
                for each in nearest_first
                if each.expected.element_type.inexact
            ]
            unit, noise = unit_of(eps_of(subject)), self.noise_before(subject)
            if self.ties.of_choices(pair, nearby, subject.padding, unit, noise) is not Tie.NONE:
                return Ruling(passes=True)
        is_gross = mismatched >= _GROSS_FOR_INTEGERS * share * tally.pairs
        return by_elements(tally, subject.bounds)._replace(is_gross=is_gross)

    def notices(self) -> list[Notice]:
        assert self.setting.precisions
        notices = [
            *self.ties.notices(),
            *self._doubts.notices(),
            *self.setting.precisions.notices(),
        ]
        if self._masked or (self.setting.options.mask and self._unequal):
            unequal = counted(self._unequal, "unequal tensor")
            text = f"the mask left padding out of {self._masked:,} of {unequal}"
            notices.append(Notice(Code.NOTE, text))
        return notices


def _few_tokens_off(errors: RowErrors, zones: Zones) -> Array | None:
    """A flag for each token, if under half of them stand far out from the others."""
    if errors.by_token is None or errors.median > zones.noise.median:
        return None
    off: Array = errors.by_token > max(_STANDS_OUT * errors.median, 2 * zones.noise.median)
    are_zeros = (errors.by_token[off] == 1).all()
    return None if are_zeros or 2 * off.sum() >= len(off) else off

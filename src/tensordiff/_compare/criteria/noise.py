"""Activations are judged against rounding noise. A mode supplies the rule that sets the limits."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tensordiff._activations.attention import AttentionScores
from tensordiff._activations.noise import excess, unit_of
from tensordiff._activations.routing import Routing, could_be_choices
from tensordiff._activations.rows import RowErrors, have_rows, row_errors
from tensordiff._activations.tokens import Tokens, is_of_a_parameter
from tensordiff._base.phrases import counted
from tensordiff._model.results import Drift
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._scan.chunk import Maker, Measured
from tensordiff._scan.rows import Rows
from tensordiff._tensor import dtypes
from tensordiff._tensor.dtypes import Array, DType

from .criterion import Criterion, Ruling, Setting, Subject
from .elements import by_elements

_SQUARES_VANISH = 1e-140  # a tensor this small has no row errors, and is held to rtol as a whole
_NEARBY = 8  # entries on either side of a choice among which its scores are sought
_NOISE_OF_SCORES = 16  # units of rounding, at most
_MOST_LEFT_BY_A_CAUSE = 0.05  # relative error
_PROFILE = 96  # points of the error along the tokens, for a picture
TO_REPLAY = "tensordiff.compare_models replays each module alone, also in float32"


def coarser_type(subject: Subject) -> DType:
    return dtypes.coarser(subject.expected.element_type, subject.actual.element_type)


class Noise(Criterion):
    """Measures each value's row errors, and holds them to the limits that a subclass gives."""

    def __init__(self, setting: Setting, tokens: Tokens, errors_travel: bool) -> None:
        super().__init__(setting)
        self.routing, self.precision = Routing(errors_travel), dtypes.named("float32")
        self._tokens, self._scores = tokens, AttentionScores()
        self._subjects: Sequence[Subject] = ()
        self._places: dict[str, int] = {}
        self._unequal = self._masked = self._filled = 0
        self._too_noisy: list[str] = []

    @abstractmethod
    def drift(self, subject: Subject, errors: RowErrors, eps: float) -> Drift:
        """The value's figures beside their limits."""

    def takes(self, subject: Subject) -> bool:
        tensors = subject.expected, subject.actual
        return have_rows(*tensors) or could_be_choices(*tensors)

    def prepare(self, subjects: Sequence[Subject]) -> None:
        self._subjects = subjects
        self._places = {subject.pair.key: at for at, subject in enumerate(subjects)}
        # Noise made in one dtype is carried on by tensors of any other. 8-bit floats only store.
        types = [kind for kind in map(coarser_type, subjects) if kind.inexact and kind.bits >= 16]
        self.precision = max(types, key=lambda kind: kind.eps, default=self.precision)

    def needs(self, subject: Subject) -> tuple[Maker, ...]:
        if not subject.expected.element_type.inexact:
            return ()
        return (partial(Rows, subject.expected.shape, self.setting.mask_of(subject)),)

    def rule_on(self, subject: Subject, measured: Measured) -> Ruling:
        tally = measured.tally
        if self.routing.has_shuffled(subject.pair):
            return Ruling(passes=True, share=0.0)
        if not subject.expected.element_type.inexact:
            return self._of_choices(subject, measured)
        if 0 < tally.peak < _SQUARES_VANISH:
            distance = measured.distance
            return Ruling(distance.nonfinite_agree and distance.rel_l2 <= subject.bounds.rtol)
        errors = self._errors(subject, measured)
        drift = self.drift(subject, errors, max(self.precision.eps, coarser_type(subject).eps))
        passes = excess(drift) <= 1 and not errors.nonfinite
        if not passes:
            drift = replace(drift, from_token=_first_token_off(errors.by_position, drift))
        cause_bounds = None
        if tally.moments:  # a cause has to hold only to within the rounding noise
            noise = 2 * min(drift.limit, _MOST_LEFT_BY_A_CAUSE)
            cause_bounds = subject.bounds._replace(
                rtol=noise, atol=noise * tally.moments.expected_rms
            )
        return Ruling(
            passes,
            "noise",
            drift=drift,
            share=self.setting.unmasked_share(subject, tally) * errors.share,
            cause_bounds=cause_bounds,
            by_token=_profile(errors.by_position),
        )

    def _errors(self, subject: Subject, measured: Measured) -> RowErrors:
        tally = measured.tally
        if tally.equal:  # equal queries and keys still tell how unstable their softmax is
            return RowErrors(size=tally.moments.expected_rms if tally.moments else 0.0)
        tokens = None if is_of_a_parameter(subject.pair.key) else self._tokens
        errors = row_errors(
            measured.needed(Rows).table(), tokens, self.routing.rerouted(subject.pair)
        )
        self._unequal += 1
        self._masked += errors.masked
        self._filled += bool(errors.fills)
        return errors

    def _of_choices(self, subject: Subject, measured: Measured) -> Ruling:
        """Integers must be equal, unless they are experts chosen by a near tie."""
        ruling = by_elements(measured.tally, subject.bounds)
        if ruling.passes:
            return ruling
        place, eps = self._places[subject.pair.key], self.precision.eps
        around = range(max(place - _NEARBY, 0), min(place + _NEARBY, len(self._subjects)))
        nearest_first = (
            self._subjects[at] for at in sorted(around, key=lambda at: abs(at - place))
        )
        scores = ((each.expected, each.actual) for each in nearest_first)
        if self.routing.explains(subject.pair, scores, eps, _NOISE_OF_SCORES * unit_of(eps)):
            return Ruling(passes=True)
        return ruling

    def notices(self) -> list[Notice]:
        notices = self.routing.notices()
        if self._too_noisy:
            text = (
                f"too noisy to decide: large attention scores amplify the rounding at"
                f" {self._too_noisy[0]}, and {counted(len(self._too_noisy), 'value')} passed"
                f" on wider limits; {TO_REPLAY}"
            )
            notices.append(Notice(Code.TOO_NOISY, text, label="partly too noisy to decide"))
        if self.setting.mask is not None and self._unequal:
            unequal = counted(self._unequal, "unequal tensor")
            notices.append(
                Notice(Code.NOTE, f"the mask left padding out of {self._masked:,} of {unequal}")
            )
        if self._filled:
            fills = "the huge negative values that fill an attention mask"
            text = f"in {counted(self._filled, 'tensor')}, {fills} are taken as equal"
            notices.append(Notice(Code.NOTE, text))
        return notices


def _first_token_off(by_position: Array | None, drift: Drift) -> int | None:
    if by_position is None or len(by_position) < 2:
        return None
    limit = min(drift.limit, drift.later_tokens_limit or drift.limit)
    off = by_position >= max(limit, by_position.max() / 16)
    return int(off.argmax()) if off.any() else None


def _profile(by_position: Array | None) -> Array | None:
    """For a picture: pairs of a position and the largest error from there to the next."""
    if by_position is None or len(by_position) < 2:
        return None
    starts = np.arange(0, len(by_position), -(-len(by_position) // _PROFILE))
    return np.stack([starts, np.maximum.reduceat(by_position, starts)]).astype(np.float32)

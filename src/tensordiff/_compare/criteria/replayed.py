"""The limits of a replay. No error has travelled, so each value may hold one module's rounding.

The constants were set on the sound runs of `benchmarks/planted_bugs.py --methods replay`.
"""

from __future__ import annotations

import math

from tensordiff._activations.doubts import Doubt
from tensordiff._activations.limits import NEVER_NOISE, Limits, Zones, unit_of
from tensordiff._activations.outline import Outline
from tensordiff._activations.rows import RowErrors
from tensordiff._base import keys
from tensordiff._model.dump import Replay
from tensordiff._model.results import Finding
from tensordiff._scan.chunk import Maker, Measured
from tensordiff._scan.misrounded import Misrounded

from .criterion import Ruling, Setting, Subject
from .noise import Noise, eps_of

# In units of rounding.
_MEDIAN = 1.5
_WORST_ROW = 6.0
_GAIN = 1.0
_FLOAT32_UNIT_IN_TORCH = 2.0**-20  # 8 eps, since both sides run the same kernels

# Factors on those limits.
_OF_SEVERAL_STEPS = 2.0  # for what a module's own code computes from its children's results
_WORST_ROW_OF_SEVERAL_STEPS = 3.0  # on top of that
_OF_PROBABILITIES = 3.0  # a softmax turns the scores' absolute error into a relative one
_PER_SCORE = 0.5  # undecided: for each unit of the product of the sizes of queries and keys
_PER_UNEXPOSED = 2.0  # times the root of the number of modules whose rounding has gathered
_MOST_FOR_UNEXPOSED = 10.0
_UNEXPOSED_IF_COMPILED = 8  # what was fed came from an eager run; this gives about a trace's limit

# Caps, as relative errors.
_MOST_MEDIAN = 0.125
_MOST_WORST_ROW = 0.9

# Shares of the elements that are not the nearest number to the true one.
_ROUNDS_ONCE = 0.005
_ROUNDS_WRONGLY = 0.05
_FEWEST_FOR_A_SHARE = 500  # elements


class Replayed(Noise):
    def __init__(
        self, setting: Setting, outline: Outline, replay: Replay, actual_is_torch: bool
    ) -> None:
        super().__init__(setting, outline, errors_travel=False)
        self._links, self._actual_is_torch = replay.links, actual_is_torch
        self._rounds_once: dict[str, list[bool]] = {}  # for the like modules of earlier layers
        self._has_overflowed = False

    def needs(self, subject: Subject) -> tuple[Maker, ...]:
        expected, actual = subject.expected.element_type, subject.actual.element_type
        is_rounded = expected.kind == actual.kind == "float" and actual.bits == 16 < expected.bits
        return (*super().needs(subject), *([Misrounded] if is_rounded else []))

    def rule_on(self, subject: Subject, measured: Measured) -> Ruling:
        ruling, nonfinite = super().rule_on(subject, measured), measured.tally.nonfinite
        if self._has_overflowed and any(nonfinite):  # it was fed what an earlier module ruined
            return ruling._replace(can_diverge=False)
        self._has_overflowed |= nonfinite.mismatched > 0 and not ruling.passes
        rounding = measured.of(Misrounded)
        if ruling.passes and rounding and rounding.count >= _FEWEST_FOR_A_SHARE:
            if finding := self._misrounded(subject, rounding.wrong / rounding.count):
                return ruling._replace(passes=False, findings=(finding,))
        return ruling

    def _misrounded(self, subject: Subject, share: float) -> Finding | None:
        """One native operation rounds once, so nearly every element is the nearest there is."""
        pair, call = subject.pair, subject.pair.call
        is_sole_result = call is not None and call.role == "output" and pair.key == call.key
        if not (call and is_sole_result and pair.actual) or self._unexposed(subject):
            return None
        earlier = self._rounds_once.setdefault(keys.DIGITS.sub("#", call.key, count=1), [])
        is_native = pair.actual.call is not None and pair.actual.call.is_native
        if share > _ROUNDS_WRONGLY and (is_native or (len(earlier) >= 2 and all(earlier))):
            text = f"{share:.0%} of its elements are not the nearest {subject.actual.dtype}"
            return Finding("misrounded", text)
        # Modules that are known by a number alone may be of any kind.
        earlier.append(share < _ROUNDS_ONCE and not call.module.rpartition(".")[2].isdigit())
        return None

    def _unexposed(self, subject: Subject) -> int:
        link, actual = self._links.get(subject.pair.key), subject.pair.actual
        is_compiled = actual is not None and actual.call is not None and actual.call.is_compiled
        return max(link.unexposed if link else 0, _UNEXPOSED_IF_COMPILED if is_compiled else 0)

    def _unit(self, subject: Subject, eps: float) -> float:
        unit, actual = unit_of(eps), subject.pair.actual
        if eps < _FLOAT32_UNIT_IN_TORCH and self._actual_is_torch and actual and actual.call:
            unit = _FLOAT32_UNIT_IN_TORCH
        unit = min(unit, NEVER_NOISE / _MEDIAN)
        if unexposed := self._unexposed(subject):
            unit *= min(_PER_UNEXPOSED * math.sqrt(1 + unexposed), _MOST_FOR_UNEXPOSED)
        return unit

    def noise_before(self, subject: Subject) -> float:
        return eps_of(subject)

    def why_undecided(self, subject: Subject) -> Doubt:
        return Doubt.IN_A_REPLAY

    def zones(self, subject: Subject, errors: RowErrors) -> Zones:
        if (fixed := self.setting.options.trace_threshold) is not None:
            return Zones.sharp(Limits(fixed, _WORST_ROW * fixed, gain=fixed, column=4 * fixed))
        call, unit = subject.pair.call, self._unit(subject, eps_of(subject))
        limits = Limits(_MEDIAN * unit, _WORST_ROW * unit, _GAIN * unit)
        if call and self._outline.callers.takes_several_steps(call):
            limits = limits.times(_OF_SEVERAL_STEPS)
            limits = limits._replace(worst_row=_WORST_ROW_OF_SEVERAL_STEPS * limits.worst_row)
        if errors.are_probabilities:
            limits = limits.times(_OF_PROBABILITIES)
        factor = 1 + _PER_SCORE * self._scores.amplification(call) / _OF_SEVERAL_STEPS
        amplified = limits.times(factor).or_wider(limits.allowing(factor * limits.median))
        noise = limits.capped(max(_MOST_MEDIAN, _MEDIAN * unit), _MOST_WORST_ROW)
        return Zones(noise.allowing(self._scores.harmless_error(call, unit / 2)), amplified)
